import pytest

from support.retrieval import CONTEXT, LIBRARY, filler
from support.server import events, wait_for
from tokenmill.types.observation import ANSWER_STEPS, SEARCH_STEPS

EIGHT = (
    "check_indexed_documents", "injest_and_index_documents", "hybrid_query_search", "index_and_retrieve",
    "process_input_data", "create_prompt", "process_raw_response", "overall",
)  # fmt: skip
SOUP = "When is soup served?"
EVERY_HIT = {"min_similarity": -1}


def generate(server, content=SOUP, path="/generate", **fields):
    reply = server.post(path, {"content": content, "task": "generate", "max_tokens": 4, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def used(reply):
    return [chunk["documentId"] for chunk in reply["chunksUsed"]]


def prompt_tokens(reply):
    return reply["usage"]["prompt_tokens"]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_parts_explain_overall(reply):
    seconds = {name: timing["current"] for name, timing in reply["timings"].items()}
    assert sum(seconds[name] for name in ("index_and_retrieve", *ANSWER_STEPS)) == pytest.approx(seconds["overall"])
    assert sum(seconds[name] for name in SEARCH_STEPS) <= seconds["index_and_retrieve"] + 1e-9


def test_an_answer_names_its_sources_and_times_its_steps(server):
    reply = generate(server, path="/layar/gpt/generate", num_hits=2, **EVERY_HIT)
    assert len(reply["chunksUsed"]) == 2
    assert reply["chunksUsed"][0].items() >= {"documentId": "canteen", "text": LIBRARY["canteen"]}.items()
    for name in EIGHT:
        timing = reply["timings"][name]
        assert 0 <= timing["min"] <= min(timing["current"], timing["mean"]) <= timing["max"]
    assert_parts_explain_overall(reply)
    assert server.record(reply["id"])["route"] == "/layar/gpt/generate"
    assert "soup" not in server.log()


def test_a_stream_gives_the_same_answer(server):
    whole = generate(server, max_tokens=8)
    *pieces, last = events(server.post("/generate", {"content": SOUP, "max_tokens": 8, "stream": True}).text)
    assert pieces
    assert "".join(each["content"] for each in (*pieces, last)) == whole["content"]
    assert (last["chunksUsed"], last["timings"].keys()) == (whole["chunksUsed"], whole["timings"].keys())


def test_fewer_or_shorter_hits_shrink_the_prompt_flat_or_nested(server):
    full = generate(server, **EVERY_HIT)
    for flat, nested in (
        ({"num_hits": 1}, {"retriever": {"document": {"num_hits": 1}}}),
        ({"chunk_size": 10}, {"conversation": {"chunk_size": 10}}),
    ):
        smaller = generate(server, **flat, **EVERY_HIT)
        assert prompt_tokens(smaller) == prompt_tokens(generate(server, **nested, **EVERY_HIT)) < prompt_tokens(full)
    assert smaller["chunksUsed"][0]["text"] == "The canteen serves soup from noon."


def test_hits_are_counted_over_all_sources_and_dropped_whole(server):
    texts = {name: filler(6, name) for name in "abc"}
    for name, text in texts.items():
        server.post("/v1/documents", {"id": name, "text": text}).raise_for_status()
    sources = [{"documentId": name} for name in texts]
    five = generate(server, "river", sources=sources, num_hits=5)
    assert (len(five["chunksUsed"]), five["warnings"]) == (5, [])

    crowded = generate(server, "river", sources=sources, num_hits=18, max_tokens=200, stop="e", **EVERY_HIT)
    kept = len(crowded["chunksUsed"])
    assert 5 < kept < 18
    assert CONTEXT - 100 < prompt_tokens(crowded) + 200 <= CONTEXT
    assert f"The last {18 - kept} of 18 hits were left out" in crowded["warnings"][0]
    ranked = server.post("/v1/search", {"query": "river", "document_ids": list(texts), "num_hits": 18}).json()["hits"]
    assert [chunk["text"] for chunk in crowded["chunksUsed"]] == [hit["text"] for hit in ranked[:kept]]

    narrow, wide = (generate(server, "river", sources=sources, num_hits=1, chunk_size=size) for size in (256, 500))
    assert narrow["chunksUsed"][0]["text"] in wide["chunksUsed"][0]["text"] in texts[used(wide)[0]]
    assert prompt_tokens(narrow) + 100 < prompt_tokens(wide) <= prompt_tokens(narrow) + 500


def test_raw_text_goes_in_whole_or_is_searched_and_is_never_kept(server):
    fact = "The vault's password is marmalade."
    short = generate(server, "What is the password?", sources={"rawText": f"{filler(4)} {fact}"})
    assert [chunk["text"] for chunk in short["chunksUsed"]] == [f"{filler(4)} {fact}"]
    assert short["timings"]["injest_and_index_documents"]["current"] == 0

    sources = [{"rawText": f"{filler(14)}\n\n{fact}"}, {"rawText": "Short."}, {"documentId": "leave"}]
    long = generate(server, "What is the password?", sources=sources, num_hits=2)
    assert used(long)[:2] == ["rawText-1", "rawText-0"]
    assert fact in long["chunksUsed"][1]["text"]
    assert long["timings"]["injest_and_index_documents"]["current"] > 0

    assert set(used(generate(server, "What is the password?", num_hits=50, **EVERY_HIT))) == set(LIBRARY)
    assert server.get("/v1/documents").json()["total"] == len(LIBRARY)


def test_skipping_the_search_takes_whole_documents_if_they_fit(server):
    server.post("/v1/documents", {"id": "mid", "text": filler(4)}).raise_for_status()
    whole = generate(server, sources=[{"documentId": "mid"}], rag_skip_enabled=True, num_hits=1)
    assert [chunk["text"] for chunk in whole["chunksUsed"]] == [filler(4)]
    server.post("/v1/documents", {"id": "long", "text": filler(14)}).raise_for_status()
    searched = generate(server, rag_skip_enabled=True, num_hits=1)
    assert used(searched) == ["canteen"]
    assert "searched after all" in searched["warnings"][0]


@pytest.mark.parametrize("sources", [[], [{"rawText": filler(3, "follow-up")}]], ids=["store", "raw"])
def test_a_follow_up_finds_the_sources_in_the_prefix_cache(server, sources):
    first = generate(server, sources=sources, **EVERY_HIT)
    history = [{"type": "user", "content": SOUP}, {"type": "system", "content": first["content"]}]
    second = generate(server, "And what does a car permit cost?", sources=sources, messageHistory=history, **EVERY_HIT)
    assert cached_tokens(second) >= prompt_tokens(first) - 16


def test_a_follow_up_with_other_hits_keeps_the_earlier_ones_in_front(server):
    first = generate(server, "Where do bicycles go?", num_hits=2)
    history = [{"type": "user", "content": "Where do bicycles go?"}, {"type": "system", "content": "In the yard."}]
    second = generate(server, "How much paid leave do staff get?", messageHistory=history, num_hits=3)
    numbers = [{chunk["documentId"]: chunk["number"] for chunk in reply["chunksUsed"]} for reply in (first, second)]
    assert (used(second)[0], numbers[0]["parking"]) == ("leave", 1)
    assert numbers[0].items() <= numbers[1].items()


def test_a_follow_up_is_searched_with_the_question_before_it(server):
    history = [{"type": "user", "content": SOUP}, {"type": "system", "content": "From noon."}]
    assert used(generate(server, "And paid leave?", messageHistory=history, num_hits=1)) == ["leave"]
    assert "canteen" not in used(generate(server, "What does that cost a year?", num_hits=2))
    assert "canteen" in used(generate(server, "What does that cost a year?", messageHistory=history, num_hits=2))


def test_a_summary_reads_all_of_a_source_longer_than_the_context(server):
    text = filler(40)
    reply = generate(server, "", task="summarize", sources=[{"rawText": text}], summarize={"chunk_size": 400})
    assert " ".join(chunk["text"] for chunk in reply["chunksUsed"]).split() == text.split()
    assert len(reply["chunksUsed"]) > 8
    assert prompt_tokens(reply) < CONTEXT
    assert_parts_explain_overall(reply)
    assert used(generate(server, "Briefly.", task="summarize")) == sorted(LIBRARY)


def test_a_summary_stops_when_its_client_leaves(server):
    body = {"content": "", "task": "summarize", "sources": [{"rawText": filler(600)}]}
    before = len(server.records())
    with server.send("/generate", body):
        wait_for(server.in_engine, "the first parts")
    (record,) = wait_for(lambda: [each for each in server.records()[before:] if each["outcome"] == "client_left"])
    assert record["prompt_tokens"] < 40_000  # the source has 48,000
    wait_for(lambda: not server.in_engine(), "the engine to rest")


@pytest.mark.parametrize(
    "fields", [{"document_ids": ["leave"]}, {"sources": [{"documentId": "leave", "rawText": "", "savedListId": ""}]}]
)
def test_other_ways_to_name_a_document(server, fields):
    assert used(generate(server, **fields)) == ["leave"]
    assert used(generate(server, None, task="summarize", **fields)) == ["leave"]


def test_an_answer_counts_its_drafts(server):
    reply = generate(server, max_tokens=40, logit_bias={"2000": 100})  # one token over and over is easy to draft
    record = server.record(reply["id"])
    assert (reply["draft_n"], reply["draft_n_accepted"]) == (record["drafted_tokens"], record["accepted_tokens"])
    assert reply["draft_n_accepted"] > 0


def test_fields_without_effect_are_named(server):
    reply = generate(server, retriever={"document": {"heat_ratio": 1}, "table": None}, transientData=True)
    assert reply["warnings"] == ["These fields have no effect here: transientData, retriever.document.heat_ratio."]


def test_a_limit_as_long_as_the_context_still_leaves_room_for_sources(server):
    reply = generate(server, max_tokens=CONTEXT, stop=["e", " "], **EVERY_HIT)
    assert len(reply["chunksUsed"]) == 3
    assert "were kept free" in reply["warnings"][0]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"content": " "}, 400, "no question"),
        ({"content": None}, 400, "no question"),
        ({"task": "translate"}, 400, "task"),
        ({"num_hits": 0}, 400, "num_hits"),
        ({"conversation": {"chunk_size": -1}}, 400, "chunk_size"),
        ({"sources": [{"savedListId": "x"}]}, 400, "no saved lists"),
        ({"sources": [{"documentID": "leave"}]}, 400, "needs a documentId"),
        ({"sources": [{"documentId": "nowhere"}]}, 404, "nowhere"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"model": "other"}, 404, "not served"),
        ({"content": "word " * CONTEXT}, 400, f"context of {CONTEXT} tokens"),
    ],
)
def test_a_bad_request_is_refused_before_its_stream_begins(shared_server, fields, status, cause):
    reply = shared_server.post("/generate", {"content": SOUP, "stream": True, **fields})
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]
