import json

from support.retrieval import CONTEXT, LIBRARY, filler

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


def chat(server, **fields):
    reply = server.post("/v1/chat/completions", {"messages": QUESTION, **OPTIONS, **fields})
    assert reply.status_code == 200, server.log()[-3000:]
    return reply.json()


def test_hits_are_sized_flat_or_nested(server):
    flat = chat(server, num_hits=1, chunk_size=10, retrieval={"num_hits": 3})
    nested = chat(server, retrieval={"num_hits": 1, "chunk_size": 10, "filter": None, "mode": None})
    assert [chunk["text"] for chunk in flat["chunksUsed"]] == ["The canteen serves soup from noon."]
    assert nested["chunksUsed"] == flat["chunksUsed"]


def test_a_flat_min_similarity_makes_the_model_answer_an_unrelated_question(server):
    unrelated = [{"role": "user", "content": "Which planet has rings?"}]
    assert chat(server, messages=unrelated)["chunksUsed"] == []
    assert chat(server, messages=unrelated, min_similarity=-1)["chunksUsed"]


def test_tools_and_earlier_calls_leave_less_room_for_passages(server):
    server.post("/v1/documents", {"id": "long", "text": filler(14)}).raise_for_status()
    tools = [{"type": "function", "function": {"name": "clock", "description": filler(3)}}]
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": json.dumps({"a": filler(2)})}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Noon."}]
    every_hit = {"num_hits": 17, "min_similarity": -1}
    replies = [
        chat(server, retrieval=every_hit, **more) for more in ({}, {"messages": QUESTION + turns}, {"tools": tools})
    ]
    plain, with_calls, with_tools = (len(reply["chunksUsed"]) for reply in replies)
    assert plain > with_calls > with_tools > 0
    for reply in replies:
        assert CONTEXT - 100 < reply["usage"]["prompt_tokens"] + OPTIONS["max_tokens"] <= CONTEXT


def test_the_plain_model_sees_no_documents(server):
    reply = server.post("/v1/chat/completions", {"messages": QUESTION, **OPTIONS, "model": "tiny"}).json()
    assert "citations" not in reply
    assert reply["usage"]["prompt_tokens"] < 30
