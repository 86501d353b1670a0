from support.retrieval import LIBRARY

QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When is soup served?"}]
OPTIONS = {"model": "tiny+documents", "max_tokens": 4, "temperature": 0}


def test_front_ends_find_the_model_after_the_plain_one(server):
    client = server.openai()
    assert [model.id for model in client.models.list()] == ["tiny", "tiny+documents"]
    assert client.models.retrieve("tiny+documents").id == "tiny+documents"


def test_an_answer_cites_its_sources_streamed_or_not(server):
    chat = server.openai().chat.completions
    options = {"messages": QUESTION, "extra_body": {"retrieval": {"num_hits": 1}}, **OPTIONS}
    reply = chat.create(**options)
    assert reply.model == "tiny+documents"
    assert reply.choices[0].message.content.endswith("\n\nSources:\n- [1] canteen")
    assert (reply.citations, reply.chunksUsed[0]["text"]) == (["canteen"], LIBRARY["canteen"])
    assert reply.timings["overall"]["current"] > 0

    chunks = list(chat.create(**options, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
    assert chunks[-1].citations == ["canteen"]
    assert chunks[0].model == "tiny+documents"


def test_the_list_of_sources_is_not_shown_to_the_model_again(server):
    def prompt_tokens(earlier_answer):
        turns = [{"role": "assistant", "content": earlier_answer}, {"role": "user", "content": "Why?"}]
        return server.post("/v1/chat/completions", {"messages": QUESTION + turns, **OPTIONS}).json()["usage"]

    cited = prompt_tokens("At noon.\n\nSources:\n- [1][3] canteen\n- [2] leave")
    assert cited["prompt_tokens"] == prompt_tokens("At noon.")["prompt_tokens"]


def test_the_plain_model_sees_no_documents(server):
    reply = server.post("/v1/chat/completions", {"messages": QUESTION, **OPTIONS, "model": "tiny"}).json()
    assert "citations" not in reply
    assert reply["usage"]["prompt_tokens"] < 30
