"""What lets a person check an answer: places, excerpts, and no sources or answer where nothing is relevant."""

import pytest

from support.server import events
from tokenmill.rag.answering.grounding import NOTHING_FOUND

HANDBOOK = (
    "# Rules\n\n## Pets\n\n"
    + "The building was opened long ago, and has been painted several times since. " * 5
    + "Dogs may visit on Mondays.\n\n## Keys <b>[x](y)\n\nA lost key costs ninety euros."
)
OFF_TOPIC = "Who painted the ceiling of the Sistine Chapel?"


def generate(server, content, **fields):
    return server.post("/generate", {"content": content, "max_tokens": 1, **fields}).raise_for_status().json()


def chat(server, content, **fields):
    messages = [{"role": "user", "content": content}]
    return server.openai().chat.completions.create(model="tiny+documents", messages=messages, max_tokens=1, **fields)


def used(reply):
    return [chunk["documentId"] for chunk in reply["chunksUsed"]]


def test_every_route_gives_the_name_and_the_place(server):
    document_id = "/home/ann/handbook.md"
    server.request(
        "POST", "/v1/documents", files={"file": ("a.md", HANDBOOK)}, data={"id": document_id}
    ).raise_for_status()
    question, place = "When may dogs visit?", {"name": "handbook.md", "heading": "Rules > Pets", "pages": []}
    hit = server.post("/v1/search", {"query": question}).json()["hits"][0]
    assert hit.items() >= (place | {"document_id": document_id}).items()
    talked = chat(server, question)
    for (chunk,) in (generate(server, question)["chunksUsed"], talked.chunksUsed):
        assert chunk.items() >= (place | {"documentId": document_id}).items()
        assert chunk["excerpt"].startswith("… ")
        assert chunk["excerpt"].endswith("Dogs may visit on Mondays.")
    assert talked.citations == [document_id]
    assert talked.choices[0].message.content.endswith('Sources:\n- [1] handbook.md, under "Rules > Pets"')
    footer = chat(server, "What does a lost key cost?", extra_body={"num_hits": 1}).choices[0].message.content
    assert "<b>[x]" not in footer.partition("Sources:")[2]
    (whole,) = generate(server, "Briefly.", task="summarize", document_ids=[document_id])["chunksUsed"]
    assert whole["citation"] == "handbook.md"


def test_irrelevant_passages_are_no_sources(server):
    reply = generate(server, "When is soup served?")
    assert (used(reply), reply["foundNothing"], reply["warnings"]) == (["canteen"], False, [])


def test_without_a_relevant_passage_the_answer_says_so_and_the_model_is_not_run(server):
    reply = generate(server, OFF_TOPIC)
    assert (reply["content"], reply["foundNothing"], reply["finish_reason"]) == (NOTHING_FOUND, True, "stop")
    assert (reply["chunksUsed"], reply["usage"]["total_tokens"]) == ([], 0)
    assert server.record(reply["id"])["outcome"] == server.record(generate(server, "Soup?")["id"])["outcome"]
    streamed = events(server.post("/generate", {"content": OFF_TOPIC, "stream": True}).text)
    assert "".join(each["content"] for each in streamed) == NOTHING_FOUND
    assert [choice.message.content for choice in chat(server, OFF_TOPIC, n=2).choices] == [NOTHING_FOUND] * 2
    assert (
        "".join(each.choices[0].delta.content or "" for each in chat(server, OFF_TOPIC, stream=True)) == NOTHING_FOUND
    )
    assert generate(server, "When is soup served?", collection="misspelt")["foundNothing"]


def test_a_model_with_tools_is_still_asked(server):
    reply = chat(server, OFF_TOPIC, tools=[{"type": "function", "function": {"name": "search_the_web"}}])
    assert (reply.citations, reply.usage.completion_tokens) == ([], 1)


def test_one_named_document_is_read_with_a_warning(server):
    reply = generate(server, "What is this about?", document_ids=["leave"])
    assert used(reply) == ["leave"]
    assert "only weakly" in reply["warnings"][0]
    assert generate(server, OFF_TOPIC, document_ids=["leave", "parking"])["foundNothing"]


@pytest.mark.parametrize(("question", "expected"), [("Say that again.", ["canteen"]), (OFF_TOPIC, [])])
def test_only_a_follow_up_inherits_the_sources(server, question, expected):
    history = [{"type": "user", "content": "When is soup served?"}, {"type": "system", "content": "From noon."}]
    assert used(generate(server, question, messageHistory=history)) == expected


def test_an_identifier_that_no_source_has_is_named(server):
    server.post("/v1/documents", {"id": "router", "text": "Host 10.0.2.1 is the router."}).raise_for_status()
    assert generate(server, "Which host is 10.0.2.1?")["warnings"] == []
    assert "No source mentions 10.0.1.2," in generate(server, "Which host is 10.0.1.2?")["warnings"][0]
