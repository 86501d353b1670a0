import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.load_tests import load_test, warnings
from support.scripted_server import scripted_server
from tokenmill.bench.workload.files import FilePrompts, fingerprint, read_prompts
from tokenmill.bench.workload.lengths import Lengths
from tokenmill.errors import SettingsError

MESSAGES = [{"role": "user", "content": "Is it raining?"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def batch(tmp_path, url="/v1/chat/completions", **body):
    (path := tmp_path / "batch.jsonl").write_text(json.dumps({"custom_id": "a", "url": url, "body": body}))
    return path


def test_the_whole_body_is_sent_but_for_what_a_load_test_must_set(tmp_path):
    kept = {"messages": MESSAGES, "tools": TOOLS, "response_format": {"type": "json_object"}, "top_p": 0.5}
    path = batch(tmp_path, **kept, model="other", stream=False, n=3, max_completion_tokens=6, temperature=1)
    with scripted_server() as server:
        run = load_test(server.url, prompts=path, requests=1, extra_body={"temperature": 0})
    ours = {"model": "scripted", "stream": True, "stream_options": {"include_usage": True}}
    assert server.load[0].body == kept | ours | {"max_tokens": 6, "temperature": 0}
    assert "several choices" in warnings(run)["batch"]


def test_the_files_route_is_used_unless_another_is_named(tmp_path):
    path = batch(tmp_path, "/v1/completions", prompt="Once upon", stop=["."])
    with scripted_server() as server:
        own, named = (load_test(server.url, prompts=path, requests=1, protocol=name) for name in (None, "chat"))
    assert (own.workload.protocol, own.warnings, server.load[0].body["stop"]) == ("completions", [], ["."])
    assert "stop" not in server.load[1].body
    assert "written for --protocol completions" in warnings(named)["batch"]


@pytest.mark.parametrize("is_batch", [True, False], ids=["batch", "fine-tuning"])
def test_tools_stay_through_a_conversation(tmp_path, is_batch):
    path = batch(tmp_path, messages=MESSAGES, tools=TOOLS)
    if not is_batch:
        path.write_text(json.dumps({"messages": MESSAGES, "tools": TOOLS}))
    with scripted_server() as server:
        load_test(server.url, prompts=path, turns=2)
    assert [(len(served.body["messages"]), served.body["tools"]) for served in server.load] == [(1, TOOLS), (3, TOOLS)]


def test_only_fields_that_change_the_work_change_the_fingerprint(tmp_path):
    assert fingerprint(read_prompts(batch(tmp_path, messages=MESSAGES, model="m"))) == fingerprint([MESSAGES])
    assert fingerprint(read_prompts(batch(tmp_path, messages=MESSAGES, tools=TOOLS))) != fingerprint([MESSAGES])


VALUES = st.sampled_from(
    [None, 0, 7, "", "Why?", [], {}, [1], [{}], MESSAGES, TOOLS, [{"role": "user", "content": [7]}]]
)
NAMES = st.sampled_from(["messages", "prompt", "input", "instructions", "system", "tools", "max_tokens", "n"])


@settings(max_examples=200)
@given(st.sampled_from(["/v1/chat/completions", "/v1/responses", "/v1/embeddings", 7]), st.dictionaries(NAMES, VALUES))
def test_any_body_gives_a_question_or_a_message(tmp_path_factory, url, body):
    try:
        prompts = read_prompts(batch(tmp_path_factory.getbasetemp(), url, **body))
    except SettingsError as error:
        assert "line 1" in str(error) or "no prompts" in str(error)  # noqa: PT017
        return
    opening = next(FilePrompts(prompts, Lengths("exact", 8), 0, "chat").next_script())
    assert (opening.content[-1]["content"], opening.output_tokens in (7, 8)) in (
        ("Why?", True),
        ("Is it raining?", True),
    )
