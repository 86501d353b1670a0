import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.bench.client.protocols import PROTOCOLS, RequestFailedError, failure_from
from tokenmill.bench.client.session import Stream
from tokenmill.bench.client.target import Target
from tokenmill.bench.results import Record
from tokenmill.bench.workload.prompt import Prompt
from tokenmill.errors import SettingsError

DONE = b"data: [DONE]\n\n"


def delta(finish_reason=None, **fields):
    event = {"choices": [{"delta": fields, "finish_reason": finish_reason}]}
    return f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


def read(pieces, protocol="chat"):
    """Piece n arrives at n seconds."""
    stream = Stream(PROTOCOLS[protocol], Record(due_s=0, sent_s=0), origin=0)
    for second, piece in enumerate(pieces):
        stream.feed(piece, second)
    stream.finish(len(pieces))
    return stream.record


@pytest.mark.parametrize(
    "first",
    [
        {"content": "Hi"},
        {"content": None, "reasoning_content": "Hm"},
        {"reasoning": "Hm"},
        {"tool_calls": [{"function": {"name": "f"}}]},
    ],
)
def test_the_first_token_is_the_first_generated_text_not_the_role(first):
    pieces = [delta(role="assistant", content=""), b": keep-alive\n\n", delta(**first), delta("stop"), DONE]
    assert read(pieces).chunks_s == [2]


@given(st.sets(st.integers(0, 300)), st.sampled_from([b"\n", b"\r\n"]))
def test_the_network_may_cut_a_stream_anywhere(cuts, line_end):
    usage = (
        b'event: x\ndata:{"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":8},"timings":{"cache_n":2}}\n\n'
    )
    body = (delta(content="ž🙂") + delta("length", content="\u2028b") + usage + DONE.strip()).replace(b"\n", line_end)
    got = read([body[start:end] for start, end in pairwise([0, *sorted(cuts), None])])
    assert (len(got.chunks_s), got.output_chars, got.finish_reason) == (2, 4, "length")
    assert (got.input_tokens, got.output_tokens, got.cached_tokens) == (3, 8, 2)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["choices", "delta", "content", "usage", "error", "text", "code"]), inner)
    ),
    max_leaves=6,
)


@given(JSON, st.sampled_from(list(PROTOCOLS)))
def test_any_event_fails_the_request_at_worst(event, protocol):
    with pytest.raises(RequestFailedError):  # at the latest because the stream has no end
        read([b"data: " * (protocol not in ("inferflow", "ollama")) + json.dumps(event).encode() + b"\n\n"], protocol)


def test_half_a_character_is_still_a_token():
    pieces = [b'data: {"choices":[{"text":"%s"}]}\n\n' % half for half in (b"\xc5", b"\\ud83d")]
    assert read([*pieces, DONE], "completions").chunks_s == [0, 1]


@pytest.mark.parametrize(
    ("ending", "error_class", "words"),
    [
        (b'data: {"error":{"message":"no room","code":503}}\n\n', "overload", "no room"),
        (b'data: {"error":{"message":"slow","type":"timeout_error"}}\n\n', "timeout", "slow"),
        (b'data: {"object":"error","message":"bad","type":"BadRequestError"}\n\n', "validation", "bad"),
        (b'error: {"code":500,"message":"oops"}\n\n', "internal", "oops"),
        (b'event: error\ndata: {"error":"plain"}\n\n', "internal", "plain"),
        (delta("error"), "internal", "finish_reason error"),
        (b"<html>Welcome</html>\n", "internal", "not an event stream"),
    ],
)
def test_an_error_behind_a_200_is_a_failure_of_its_class(ending, error_class, words):
    with pytest.raises(RequestFailedError, match=words) as caught:
        read([delta(content="Hi"), ending, DONE])
    assert caught.value.error_class == error_class


@pytest.mark.parametrize(
    ("status", "error_class"),
    [
        (400, "validation"),
        (413, "validation"),
        (429, "overload"),
        (503, "overload"),
        (504, "timeout"),
        (502, "internal"),
    ],
)
def test_statuses_have_classes(status, error_class):
    assert failure_from(b"<h1>no</h1>", "HTTP", status).error_class == error_class


@pytest.mark.parametrize(
    ("url", "root", "api"),
    [
        ("localhost:8080", "http://localhost:8080", "/v1"),
        (" http://localhost:8080/v1/ ", "http://localhost:8080", "/v1"),
        ("https://a.example/llm/v1/chat/completions", "https://a.example/llm", "/v1"),
        ("[::1]:80/v1/completions", "http://[::1]:80", "/v1"),
        ("https://a.example/v1beta/openai", "https://a.example/v1beta/openai", ""),
    ],
)
def test_urls_as_people_paste_them(url, root, api):
    assert (Target(url).root, Target(url).api) == (root, root + api)


@pytest.mark.parametrize("url", ["", "ftp://a", "a:port", "http://[", "http://me:hunter2@a", "a/?key=hunter2", "a b"])
def test_a_bad_url_is_refused_without_showing_a_secret(url):
    with pytest.raises(SettingsError) as caught:
        Target(url)
    assert "hunter2" not in str(caught.value)


def test_outside_text_loses_the_key_and_control_codes():
    assert Target("a", "sk-12345678").clean("bad\x1b[2J\nkey:sk-12345678x") == "bad [2J key:[API key]x"
    assert Target("a", "x").clean("max x") == "max [API key]"


def test_an_answer_from_documents_gives_its_stages():
    timings = {"prefill": {"current": 0.5, "mean": 9}, "overall": {"current": 2}, "=unknown": {"current": 1}}
    last = {"content": "", "finish_reason": "stop", "usage": {"completion_tokens": 2}, "timings": timings}
    events = [f"data: {json.dumps(event)}\n\n".encode() for event in ({"content": "A"}, {"content": "bc"}, last)]
    record = read([*events, DONE], "generate")
    assert (record.chunks_s, record.output_tokens, record.finish_reason) == ([0, 1], 2, "stop")
    assert record.stages_s == {"prefill": 0.5, "overall": 2}
    with pytest.raises(RequestFailedError, match="it broke"):
        read([events[0], b'data: {"error": {"message": "it broke"}}\n\n'], "generate")


def test_a_chat_becomes_a_question_with_its_history():
    turns = [("system", "Be brief."), ("user", "Who?"), ("assistant", "She."), ("user", "When?")]
    body = PROTOCOLS["generate"].body("m", Prompt([{"role": role, "content": text} for role, text in turns], 8))
    assert (body["content"], body["prompts"]) == ("When?", {"system": "Be brief."})
    assert body["messageHistory"] == [{"type": "user", "content": "Who?"}, {"type": "system", "content": "She."}]


def test_drafted_tokens_are_read_from_the_top_of_an_answer_from_documents():
    last = b'data: {"content": "a", "timings": {}, "draft_n": 9, "draft_n_accepted": 4}\n\n'
    record = read([last, DONE], "generate")
    assert (record.drafted_tokens, record.accepted_tokens) == (9, 4)


def test_drafted_tokens_are_read_from_llama_cpps_keys():
    record = read([delta("stop", content="a"), b'data: {"timings": {"draft_n": 9, "draft_n_accepted": 4}}\n\n', DONE])
    assert (record.drafted_tokens, record.accepted_tokens) == (9, 4)
