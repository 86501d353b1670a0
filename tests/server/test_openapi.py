"""The document describes the routes that there are, and the bodies that they take."""

import subprocess

import pytest
from jsonschema import Draft202012Validator

from support.encoders import BERT, MINILM, RERANKER
from support.programs import require
from support.scripted import app_routes, scripted_server
from support.server import PATIENCE_S, running_server

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def document():
    with scripted_server() as server:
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


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_schemathesis_finds_no_server_error(tiny_model, tmp_path):
    checks = "not_a_server_error,response_schema_conformance"
    options = f"--checks {checks} --phases coverage,fuzzing --max-examples 40 --seed 1 --no-shrink --no-color"
    patience = f"--request-timeout {PATIENCE_S} --suppress-health-check all"
    command = [require("schemathesis"), "run", *options.split(), *patience.split()]
    with running_server(tiny_model, MINILM, RERANKER, BERT, "--max-context", 256, "--threads", 1) as server:
        subprocess.run([*command, f"{server.url}/openapi.json"], cwd=tmp_path, check=True)
        assert "Traceback" not in server.log()
        assert server.get("/health").status_code == 200
