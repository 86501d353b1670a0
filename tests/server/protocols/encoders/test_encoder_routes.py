"""One real server with a model of each kind."""

import base64
import json
import re

import numpy as np
import pytest

from support.encoders import BERT, FLAN, MINILM, RERANKER
from support.server import run_tokenmill, running_server
from tokenmill import LLM

LONG_TEXT = "Rivers carry silt to the sea. " * 100
GERMAN = "translate English to German: The house is wonderful."
GREEDY = {"temperature": 0, "max_tokens": 20}


@pytest.fixture(scope="module")
def server():
    models = (f"embed={MINILM}", f"t5={FLAN}", f"rank={RERANKER}", f"bert={BERT}")
    with running_server(*models, "--log-format", "json", "--threads", "1") as running:
        yield running


def test_the_openai_client_gets_what_python_gets(server):
    texts = ["hello", "Über 3 Brücken"]
    with LLM(MINILM, threads=1) as llm:
        expected = llm.embed(texts)
    create = server.openai().embeddings.create
    for options in ({}, {"encoding_format": "float"}):  # the client asks for base64 unless told otherwise
        reply = create(model="embed", input=texts, **options)
        assert np.array_equal(np.float32([each.embedding for each in reply.data]), expected)
        assert ([each.index for each in reply.data], reply.model, reply.usage.total_tokens) == ([0, 1], "embed", 10)
    for ids in ([101, 7592, 102], [[101, 7592, 102]]):
        (only,) = create(model="embed", input=ids, encoding_format="base64").data
        assert base64.b64decode(only.embedding) == expected[0].tobytes()
    assert len(create(model="embed", input="hello", dimensions=10).data[0].embedding) == 10


@pytest.mark.parametrize(
    ("option", "tokens"),
    [({"truncate": True}, 256), ({"truncate_prompt_tokens": -1}, 256), ({"truncate_prompt_tokens": 9}, 9)],
)
def test_truncation_is_there_for_the_asking(server, option, tokens):
    reply = server.post("/v1/embeddings", {"input": LONG_TEXT * 100, **option}).json()
    assert reply["usage"]["prompt_tokens"] == tokens


def test_a_prompt_name_must_be_one_of_the_models(server):
    known, unknown = (server.post("/v1/embeddings", {"input": "a", "prompt_name": name}) for name in ("query", "title"))
    assert (known.status_code, unknown.status_code, unknown.json()["error"]["param"]) == (200, 400, "prompt_name")


def test_rerank(server):
    documents = ["Cats purr.", {"text": "Berlin has 3.5 million inhabitants."}, "Berlin is a city."]
    body = {"query": "How many people live in Berlin?", "documents": documents}
    reply = server.post("/v1/rerank", {**body, "top_n": 2}).json()
    best, second = reply["results"]
    assert (reply["model"], best["index"], best["document"], second["index"]) == ("rank", 1, documents[1], 2)
    assert 1 > best["relevance_score"] > 0.9 > second["relevance_score"] > 0
    bare = server.post("/v2/rerank", {**body, "return_documents": False}).json()["results"]
    assert (len(bare), bare[0]) == (3, {key: best[key] for key in ("index", "relevance_score", "logit")})


def test_max_tokens_per_doc_cuts_only_the_documents(server):
    long = server.post("/v2/rerank", {"query": "a b c d", "documents": ["seal " * 900], "max_tokens_per_doc": 3}).json()
    short = server.post("/v2/rerank", {"query": "a b c d", "documents": ["seal " * 3]}).json()
    assert (long["usage"], long["results"][0]["logit"]) == (short["usage"], short["results"][0]["logit"])


def test_an_error_shows_a_models_name_whole(server):
    name = "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:UD-Q4_K_XL"
    assert name in server.post("/v1/embeddings", {"model": name, "input": "a"}).json()["error"]["message"]


def test_fill_mask_on_its_route_and_on_inferflows(server):
    text = "Paris is the [MASK] of France, und Berlin liegt in [MASK]."
    first, second = server.post("/v1/fill-mask", {"input": text}).json()["data"]
    assert (first["candidates"][0]["text"], second["index"], len(second["candidates"])) == ("capital", 1, 8)
    for extra in ({}, {"is_streaming_mode": False, "encoder_input_template": "{[CLS]}{query}{[SEP]}"}):
        native = server.post("/", {"model": "bert", "text": text, **extra}).json()
        assert (native["text"], native["candidates"]) == ("capital", first["candidates"])


def test_generate_prints_the_candidates():
    table = run_tokenmill("generate", BERT, "Paris is the [MASK] of France.", "--top-k", "2").stdout
    assert re.fullmatch(r"1\tcapital\t12185\t0\.\d{4}\n2\t\S+\t\d+\t0\.\d{4}\n", table)


def test_an_encoder_decoder_model_answers_on_every_completion_route(server):
    client = server.openai()
    expected = client.completions.create(model="t5", prompt=GERMAN, **GREEDY).choices[0].text
    assert expected.startswith("Das Haus")
    chunks = client.chat.completions.create(
        model="t5", messages=[{"role": "user", "content": GERMAN}], stream=True, **GREEDY
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert server.post("/", {"text": GERMAN, "stream": False, **GREEDY}).json()["text"] == expected


def test_both_input_templates(server):
    whole = server.post("/v1/completions", {"prompt": GERMAN, **GREEDY}).json()["choices"][0]["text"]
    text, rest = "The house is wonderful.", whole.removeprefix("Das Haus")
    body = {"encoder_input_template": "translate English to German: {query}{eos}", "stream": False, **GREEDY}
    for decoder in ("{#0}Das Haus", "Das Haus"):
        reply = server.post("/v1/completions", {"prompt": text, "decoder_input_template": decoder, **body})
        assert reply.json()["choices"][0]["text"] == rest
    assert server.post("/", {"text": text, "res_prefix": "Das Haus", **body}).json()["text"] == rest


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"model": "t5", "input": "a"}, "t5 cannot make embeddings. It can generate text"),
        ("/v1/rerank", {"model": "embed", "query": "a", "documents": ["b"]}, "cannot rank"),
        ("/v1/fill-mask", {"model": "rank", "input": "[MASK]"}, "cannot fill in masks"),
        ("/v1/completions", {"model": "embed", "prompt": "a"}, "/v1/embeddings"),
        ("/v1/chat/completions", {"model": "bert", "messages": [{"role": "user", "content": "a"}]}, "/v1/fill-mask"),
        ("/v1/embeddings", {"input": ["a", LONG_TEXT]}, "at most 256"),
        ("/v1/embeddings", {"input": "a" * 200_000}, "200000 characters"),
        ("/v1/embeddings", {"input": []}, "1 to 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "1 to 2048"),
        ("/v1/embeddings", {"input": [[1], []]}, "must be a string"),
        ("/v1/embeddings", {"input": [10**30]}, "outside the vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "between 1 and 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0]"),
        ("/v1/rerank", {"query": "a", "documents": ["b", LONG_TEXT]}, "documents[1]"),
        ("/v1/fill-mask", {"input": "none here"}, "Write [MASK]"),
        ("/v1/fill-mask", {"input": "[MASK]", "top_k": 0}, "top_k"),
        ("/v1/completions", {"prompt": LONG_TEXT}, "at most 512"),
        ("/v1/completions", {"prompt": "a", "decoder_input_template": "{#99999}"}, "99999"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_refusals_say_why(server, path, body, message):
    reply = server.post(path, body)
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True), reply.text


def test_an_embedding_request_is_recorded_like_any_other(server):
    reply = server.post("/v1/embeddings", {"input": ["hello", "there"]}).json()
    record = server.record(reply["id"])
    expected = {"route": "/v1/embeddings", "outcome": "ok", "prompt_tokens": 6, "output_tokens": 0, "concurrency": 1}
    assert {key: record[key] for key in expected} == expected
    assert record["prefill_ms"] > 0 == record["decode_ms"]
    metrics = server.get("/metrics").text
    engine, requests = (
        re.search(rf'^vllm:{name}{{[^}}]*"embed"[^}}]*}} (\S+)', metrics, re.MULTILINE)[1]
        for name in ("prompt_tokens_total", "request_prompt_tokens_sum")
    )
    assert float(engine) == float(requests) > 0
    assert server.get("/stats", params={"model_name": "embed"}).status_code == 200
    assert [each["task"] for each in server.get("/v1/models").json()["data"]] == [
        "embed",
        "generate",
        "rerank",
        "fill-mask",
    ]
