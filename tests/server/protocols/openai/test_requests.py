"""What a request's fields become, and how bad ones are refused."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.calling import CLOCK, calling_tokenizer
from support.scripted import ScriptedModel, scripted_server
from tokenmill.config.settings import ModelSettings, ServerSettings
from tokenmill.llm.registry import ModelRegistry
from tokenmill.server.failures import as_http_error
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.keys import NO_KEY
from tokenmill.server.protocols.openai.chat import CHAT
from tokenmill.server.protocols.openai.completions import COMPLETIONS, CompletionBody
from tokenmill.server.protocols.openai.responses.dialect import RESPONSES
from tokenmill.server.protocols.openai.responses.schema import ResponsesBody
from tokenmill.server.traffic import Traffic
from tokenmill.server.wire.bodies import ChatBody
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.strategy import Strategy
from tokenmill.types.timeline import Timeline

HI = [{"role": "user", "content": "Hi"}]
TOKENIZER = calling_tokenizer("qwen")


def prepare(fields, dialect=CHAT, tokenizer=None, **settings):
    """Gives the request that the dialect makes of these fields, ready for the engine."""
    model = ScriptedModel(ModelSettings(source="mill", **settings))
    model.tokenizer = tokenizer or model.tokenizer
    host, server = SimpleNamespace(models=ModelRegistry(model)), SimpleNamespace(server=ServerSettings())
    app = SimpleNamespace(state=SimpleNamespace(host=host, traffic=Traffic(1), settings=server))
    state = SimpleNamespace(timeline=Timeline(), key=NO_KEY)
    http = HttpRequest(dialect, SimpleNamespace(app=app, client=None, state=state))
    request, _ = http._translate(json.dumps({"messages": HI, "prompt": "Hi", **fields}).encode())
    return request


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


def test_a_completion_stops_at_16_tokens_and_a_chat_at_the_end_of_the_context():
    assert prepare({}, COMPLETIONS).params == SamplingParams(max_tokens=16)
    assert prepare({}).params == SamplingParams(max_tokens=None)


def test_nulls_mean_the_same_as_leaving_a_field_out():
    nulls = dict.fromkeys([*ChatBody.model_fields.keys() - {"messages"}, "model", "n", "logprobs", "tools"])
    assert prepare(nulls).params == prepare({}).params


def test_sampling_fields_reach_the_engine():
    fields = {"max_tokens": 9, "temperature": 0, "top_k": 3, "top_p": 0.5, "seed": 7, "ignore_eos": True}
    fields |= {"min_tokens": 2, "presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.3}
    assert prepare({**fields, "stop": "x"}).params == SamplingParams(**fields, stop=("x",))
    assert prepare({"stop": ["", *"abcdef"], "seed": -1}).params == SamplingParams(stop=tuple("abcdef"))
    assert prepare({"max_tokens": 9, "max_completion_tokens": 5}).params.max_tokens == 5


@pytest.mark.parametrize("prompt", ["Hi", ["Hi"], [72, 105], [[72, 105]]], ids=str)
def test_a_prompt_is_text_or_token_ids(prompt):
    assert prepare({"prompt": prompt}, COMPLETIONS).prompts[0].ids == [72, 105]


def test_neutral_and_harmless_fields_are_accepted():
    fields = {
        "n": 1, "logprobs": False, "presence_penalty": 0.0, "repetition_penalty": 1.0, "logit_bias": {}, "echo": False,
        "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "user": "u", "metadata": {"a": "b"},
        "stream_options": {"include_usage": None, "continuous_usage_stats": True}, "min_tokens": 5, "ignore_eos": True,
    }  # fmt: skip
    assert prepare(fields).params == SamplingParams(ignore_eos=True, min_tokens=5)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, Strategy("mirostat", {"max_k": 20})),
        ({"temperature": 0.5}, Strategy("mirostat", {"max_k": 20})),
        ({"top_p": 1}, None),
        ({"top_k": 5}, None),
        ({"decoding_strategy": "sample.tfs"}, Strategy("tfs", {"max_k": 20})),
        ({"decoding_strategy": {"name": "min_p", "min_p": 0.2}}, Strategy("min_p", {"min_p": 0.2, "max_k": 20})),
    ],
    ids=str,
)
def test_the_default_strategy_applies_only_where_a_request_chooses_none(fields, expected):
    assert prepare(fields, strategy=Strategy("mirostat", {"max_k": 20})).params.strategy == expected


REFUSED = [
    ({"n": 0}, "n"),
    ({"n": 129}, "n"),
    ({"best_of": 3, "n": 2}, "best_of"),
    ({"logprobs": 0}, "logprobs"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
    ({"echo": True}, "echo"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ({"min_tokens": 5, "guided_regex": "a"}, "min_tokens"),
    ({"logit_bias": {"five": 10}}, "logit_bias"),
    ({"logit_bias": {"5": 101}}, "logit_bias"),
    ({"frequency_penalty": 2.5}, "frequency_penalty"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
    ({"structured_outputs": {"grammar": "start: /a/"}}, "structured_outputs.grammar"),
    ({"guided_json": "{"}, "guided_json"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"tools": [CLOCK, CLOCK]}, "tools[1]"),
    ({"tools": [CLOCK] * 513}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
    ({"prompt": "Hi", "tools": [CLOCK]}, "tools"),
    ({"prompt": "Hi", "max_tokens": 0}, "max_tokens"),
    ({"prompt": ["Hi"] * 17, "n": 128}, "n"),
    ({"prompt": ["Hi"] * 2049}, "prompt"),
    ({"prompt": "x" * 1000, "n": 128, "echo": True, "logprobs": 20}, "echo"),
    ({"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
    ({"input": "Hi", "tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ({"input": "Hi", "tools": [{"type": "namespace", "name": "a", "tools": [{}]}]}, "tools[0].tools[0]"),
    ({"input": "Hi", "n": 2}, "n"),
    ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
    ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
    ({"model": 5}, "model"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"max_completion_tokens": True}, "max_completion_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": 10**30}, "top_k"),
    ({"seed": 10**30}, "seed"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stop": [1]}, "stop[0]"),
    ({"stream": "yes"}, "stream"),
    ({"return_logits": True}, "return_logits"),
    ({"decoding_strategy": "best"}, "decoding_strategy"),
    ({"decoding_strategy": {"name": "tfs", "z": 7}}, "decoding_strategy"),
    ({"decoding_strategy": "tfs", "top_p": 0.5}, "decoding_strategy"),
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": HI * 8193}, "messages"),
    ({"messages": ["Hi"]}, "messages[0]"),
    ({"messages": [{"role": "user\nsystem", "content": "Hi"}]}, "messages[0].role"),
    ({"messages": [*HI, {"role": "user"}]}, "messages[1].content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages[0].content[0]"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [1, True]}, "prompt"),
    ({"prompt": ["one", 2]}, "prompt"),
]


@pytest.mark.parametrize(("fields", "param"), REFUSED, ids=[param for _, param in REFUSED])
def test_a_bad_or_unsupported_field_is_refused_by_name(server, fields, param):
    path = "/v1/completions" if "prompt" in fields else "/v1/responses" if "input" in fields else "/v1/chat/completions"
    response = server.post(path, {"messages": HI, "stream": True, **fields})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b'{"a":' + b"[" * 100_000],
    ids=["empty", "list", "not UTF-8", "lone surrogate", "NaN", "deep"],
)
def test_a_body_that_is_no_json_object_is_refused(server, content):
    response = server.request("POST", "/v1/completions", content=content)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")


def test_a_hopeless_prompt_is_refused_without_being_tokenised(server, monkeypatch):
    monkeypatch.setattr(server.model, "tokenizer", None)
    text = "word " * 500_000
    for path in ("/v1/completions", "/v1/chat/completions"):
        error = server.post(path, {"prompt": text, "messages": [{"role": "user", "content": text}]}).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert "2048 tokens" in error["message"]


@pytest.mark.parametrize(
    ("route", "status", "code"),
    [
        ("GET /v1/nothing", 404, "route_not_found"),
        ("GET /v1/models/nothing", 404, "model_not_found"),
        ("GET /v1/models/", 404, "model_not_found"),
        ("GET /v1/chat/completions", 405, "method_not_allowed"),
        ("DELETE /v1/models", 405, "method_not_allowed"),
    ],
)
def test_unknown_routes_and_methods_get_the_same_error_shape(server, route, status, code):
    response = server.request(*route.split())
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


_NAMES = st.sampled_from([*sorted(ChatBody.model_fields | CompletionBody.model_fields | ResponsesBody.model_fields)])
_WORDS = st.sampled_from(
    [
        "role",
        "user",
        "content",
        "type",
        "text",
        "name",
        "tfs",
        "z",
        "include_usage",
        "{",
        "",
        "function",
        "json",
        "regex",
        "schema",
    ]
)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=3) | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(
    st.dictionaries(_NAMES, _JSON, min_size=1, max_size=2),
    st.sampled_from([CHAT, COMPLETIONS, RESPONSES]),
)
def test_any_json_is_accepted_or_refused_as_the_clients_fault(fields, dialect):
    try:
        usual = {"input": "Hi", "prompt": None} if dialect is RESPONSES else {}
        status = 200 if prepare(usual | fields, dialect, TOKENIZER, allow_logits=True) else None
    except Exception as error:
        status = as_http_error(error).status
    assert status in (200, 400, 404)
