"""The document describes the routes that there are, and the bodies that they take and give."""

import copy
import subprocess

import pytest
from jsonschema import Draft202012Validator

from support.calling import CLOCK
from support.encoders import BERT, MINILM, RERANKER
from support.models import write_tiny_coder
from support.programs import require
from support.scripted import app_routes
from support.server import PATIENCE_S, running_server

HELLO = [{"role": "user", "content": "Hi"}]
CHAT = {"messages": HELLO, "max_tokens": 2}
MUST_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
BRIEFLY = {"stream": False, "options": {"num_predict": 2}}
POSTS = [
    ("/v1/chat/completions", {**CHAT, "logprobs": True, "top_logprobs": 1, "return_logits": True}),
    ("/v1/chat/completions", {"messages": HELLO, "tools": [CLOCK], **MUST_CALL}),
    ("/v1/chat/completions", {**CHAT, "model": "tiny+documents"}),
    ("/chat/completions", {**CHAT, "stream": False}),
    ("/v1/completions", {"prompt": "Hi you", "max_tokens": 2, "echo": True, "logprobs": 1}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 2, "top_logprobs": 1}),
    ("/v1/responses", {"input": "Hi", "tools": [{"type": "function", "name": "get"}], **MUST_CALL}),
    (
        "/v1/responses",
        {"input": "Hi", "tools": [{"type": "custom", "name": "get"}], "max_output_tokens": 30, **MUST_CALL},
    ),
    ("/v1/messages", CHAT),
    ("/v1/messages", {"messages": HELLO, "tools": [{"name": "get"}], "tool_choice": {"type": "tool", "name": "get"}}),
    ("/v1/messages/count_tokens", CHAT),
    ("/api/chat", {"messages": HELLO, **BRIEFLY, "logprobs": True}),
    ("/api/generate", {"prompt": "Hi", **BRIEFLY}),
    ("/api/embed", {"input": "Hi"}),
    ("/api/embeddings", {"prompt": "Hi"}),
    ("/api/show", {"model": "tiny"}),
    ("/infill", {"model": "coder", "input_prefix": "a", "input_suffix": "b", "n_predict": 2}),
    ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    ("/detokenize", {"tokens": [5]}),
    ("/v1/embeddings", {"input": "Hi"}),
    ("/v1/embeddings", {"input": "Hi", "encoding_format": "base64"}),
    ("/v1/rerank", {"query": "Hi", "documents": ["a"]}),
    ("/v1/fill-mask", {"input": "Hi [MASK]."}),
    ("/v1/search", {"query": "Hi"}),
    ("/generate", {"content": "Hi", "max_tokens": 2}),
]
GETS = [
    "/v1/models",
    "/v1/models/{name}",
    "/tokenizer_info",
    "/v1/collections",
    "/v1/documents",
    "/v1/documents/{id}",
    "/api/tags",
    "/api/version",
    "/get_stat",
    "/health",
]
CALLS = [
    ("PUT", "/v1/documents/{id}", {"json": {"text": "Hi, take some leave."}}),
    ("POST", "/v1/documents", {"files": [("file", ("a.txt", b"Hi there.")), ("file", ("a.txt", b"Again."))]}),
    *(("POST", path, {"json": body}) for path, body in POSTS),
    *(("GET", path, {}) for path in GETS),
    ("DELETE", "/v1/documents/{id}", {}),
    ("POST", "/admin/reload", {}),
]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    coder = write_tiny_coder(tmp_path_factory.mktemp("coder"))
    options = ("--max-context", 512, "--threads", 1, "--allow-logits")
    with running_server(f"tiny={tiny_model}", f"coder={coder}", MINILM, RERANKER, BERT, *options) as running:
        yield running


@pytest.fixture(scope="module")
def document(server):
    return server.get("/openapi.json").json()


def test_it_lists_every_route_and_no_other(document):
    assert {f"{method.upper()} {path}" for path, item in document["paths"].items() for method in item} == app_routes()


@pytest.mark.parametrize(
    ("path", "valid", "invalid"),
    [
        ("/v1/chat/completions", {"model": "m", "messages": HELLO}, {"messages": [{"role": "king"}]}),
        ("/v1/chat/completions", {"messages": HELLO, "stop": "."}, {"model": 1, "messages": HELLO}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, {}),
        ("/v1/completions", {"prompt": [[1], [2]]}, {"prompt": 1}),
        ("/v1/responses", {"input": "Hi"}, {"input": 1}),
        ("/tokenize", {"messages": HELLO}, {"text": "Hi"}),
        ("/v1/embeddings", {"input": "Hi"}, {"input": 1}),
        ("/v1/rerank", {"query": "Hi", "documents": ["a", {"text": "b"}]}, {"query": "Hi", "documents": []}),
        ("/v1/search", {"query": "Hi", "filter": {"year": 1}}, {"query": "Hi", "mode": "best"}),
        ("/generate", {"content": "Hi", "sources": [{"rawText": "a"}]}, {"content": "Hi", "sources": [{"rawText": 1}]}),
    ],
)
def test_it_tells_a_good_body_from_a_bad_one(document, path, valid, invalid):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator({**schema, "components": document["components"]})
    validator.validate(valid)
    assert not validator.is_valid(invalid)


def test_real_replies_have_the_described_fields_and_no_others(server, document):
    components = copy.deepcopy(document["components"])
    for model in components["schemas"].values():
        model.setdefault("additionalProperties", False)  # the published ones stay open, so that replies may grow
    schemas = {
        (method.upper(), path): schema
        for path, item in document["paths"].items()
        for method, operation in item.items()
        if (schema := operation["responses"]["200"]["content"].get("application/json", {}).get("schema"))
    }
    for method, path, options in CALLS:
        reply = server.request(method, path.format(id="leave", name="tiny"), **options)
        assert reply.status_code == 200, reply.text
        Draft202012Validator({**schemas[method, path], "components": components}).validate(reply.json())
    tried = [schemas[method, path] for method, path, _ in CALLS]
    assert [route for route, schema in schemas.items() if schema not in tried] == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_schemathesis_finds_no_server_error(server, tmp_path):
    checks = "not_a_server_error,response_schema_conformance"
    options = f"--checks {checks} --phases coverage,fuzzing --max-examples 40 --seed 1 --no-shrink --no-color"
    patience = f"--request-timeout {PATIENCE_S} --suppress-health-check all"
    command = [require("schemathesis"), "run", *options.split(), *patience.split()]
    subprocess.run([*command, f"{server.url}/openapi.json"], cwd=tmp_path, check=True)
    assert "Traceback" not in server.log()
    assert server.get("/health").status_code == 200
