"""The openai package in Python and Node, and LangChain, unchanged, against real models."""

import json
import os
import subprocess
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

from support.encoders import MINILM
from support.models import SMOL
from support.programs import require
from support.server import PATIENCE_S, running_server

QUESTION = "What is the capital of France?"
NODE = Path(__file__).with_name("node")


class Capital(BaseModel):
    """Names a capital."""

    city: Literal["Rome", "Paris"]


@pytest.fixture(scope="module")
def server():
    with running_server(SMOL, MINILM, "--max-context", 512, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def embedding(server):
    return server.post("/v1/embeddings", {"input": QUESTION}).json()["data"][0]["embedding"]


def test_openai_parses_structured_answers_from_both_of_its_routes(server):
    question = f"{QUESTION} Answer in JSON."
    with server.openai() as client:
        messages = [{"role": "user", "content": question}]
        chat = client.chat.completions.parse(model=SMOL, messages=messages, response_format=Capital, temperature=0)
        response = client.responses.parse(
            model=SMOL, input=question, text_format=Capital, temperature=0, top_logprobs=1
        )
    assert chat.choices[0].message.parsed == response.output_parsed == Capital(city="Paris")
    assert "".join(each.token for each in response.output[0].content[0].logprobs) == response.output_text


def test_openai_in_node(server, embedding):
    node = require("node")
    if not (NODE / "node_modules").exists() and os.environ.get("CI") != "true":
        pytest.skip(f"run npm ci --prefix {NODE}")
    command = [node, NODE / "client.mjs", f"{server.url}/v1", SMOL, MINILM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert "Paris" in seen["chat"]
    assert (seen["response"], seen["arguments"], seen["refusal"]) == (seen["chat"], [{"city": "Paris"}], [400, "n"])
    np.testing.assert_allclose(seen["embedding"], embedding, atol=1e-6)


def test_langchain(server, embedding, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    connection = {"base_url": f"{server.url}/v1", "api_key": "none", "max_retries": 0}
    chat = ChatOpenAI(model=SMOL, temperature=0, max_tokens=60, stream_usage=True, **connection)
    first, *rest = chat.stream(QUESTION)
    answer = sum(rest, first)
    assert "Paris" in answer.content
    assert answer.usage_metadata["output_tokens"] > 1
    for method in ("json_schema", "function_calling"):
        structured = chat.with_structured_output(Capital, method=method)
        assert isinstance(structured.invoke(f"{QUESTION} Answer in JSON."), Capital)
    responses = ChatOpenAI(model=SMOL, temperature=0, max_tokens=60, use_responses_api=True, **connection)
    assert "".join(chunk.text for chunk in responses.stream(QUESTION)) == answer.content

    embedder = OpenAIEmbeddings(model=MINILM, check_embedding_ctx_length=False, **connection)
    np.testing.assert_allclose(embedder.embed_query(QUESTION), embedding, atol=1e-6)


def test_the_model_list_tells_open_webui_to_hide_encoders(server):
    cards = server.get("/v1/models").json()["data"]
    assert {card["id"]: card["info"]["meta"]["hidden"] for card in cards} == {SMOL: False, MINILM: True}
