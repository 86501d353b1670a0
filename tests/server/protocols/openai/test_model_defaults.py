"""What a server takes from a model's own files, and what it says about them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from support.models import write_tiny_llama
from support.server import run_tokenmill, running_server
from tokenmill import LLM
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.sampling_defaults import read_sampling_defaults

QWEN3 = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("defaults") / "tiny")
    (folder / "generation_config.json").write_text(json.dumps(QWEN3))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with running_server(folder, "--kv-cache-tokens", 512) as running:
        yield running


def completion(server, **fields):
    return server.post("/v1/completions", {"prompt": "Hi", "seed": 1, **fields}).json()["choices"][0]["text"]


def test_the_publishers_settings_serve_only_a_request_that_sets_none(server, folder):
    with LLM(folder, ignore_generation_config=True) as llm:
        plain, published, cooler = (
            llm.generate("Hi", seed=1, max_tokens=16, **options).text
            for options in ({}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}, {"temperature": 0.6})
        )
    assert len({plain, published, cooler}) == 3
    assert completion(server) == completion(server, temperature=None) == published
    assert completion(server, temperature=0.6) == cooler
    assert completion(server, presence_penalty=0) == completion(server, min_p=0) == plain
    assert server.post("/v1/responses", {"input": "Hi", "max_output_tokens": 1}).json()["temperature"] == 0.6
    assert "sampling defaults: temperature 0.6, top_k 20, top_p 0.95" in server.log()
    assert run_tokenmill("generate", folder, "Hi", "--seed", 1, "--max-tokens", 16).stdout == published + "\n"


def test_an_operators_strategy_overrules_them(folder, tiny_model):
    with LLM(folder, strategy="top_k") as configured, LLM(tiny_model, strategy="top_k") as without_file:
        first, second = (llm.generate("Hi", seed=1, max_tokens=16).token_ids for llm in (configured, without_file))
    assert first == second


def test_min_p_and_repeat_penalty_are_plain_fields(server):
    greedy = completion(server, temperature=0)
    assert completion(server, min_p=1) == greedy != completion(server, min_p=0.01)
    penalised = completion(server, temperature=0, repetition_penalty=0.1)
    assert completion(server, temperature=0, repeat_penalty=0.1, repetition_penalty=1) == penalised != greedy
    both = server.post("/v1/completions", {"prompt": "Hi", "repeat_penalty": 2, "repetition_penalty": 3})
    assert both.json()["error"]["param"] == "repeat_penalty"


def test_the_reported_context_is_what_a_request_can_use(server):
    assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 512
    assert server.get("/tokenizer_info").json()["model_max_length"] == 512
    assert server.post("/tokenize", {"prompt": "Hi"}).json()["max_model_len"] == 512
    statuses = [server.post("/v1/completions", {"prompt": [5] * length}).status_code for length in (511, 512)]
    assert statuses == [200, 400]


@pytest.mark.parametrize(
    ("files", "expected", "warning"),
    [
        ({"generation_config": {"do_sample": False, "top_k": 5}}, {"temperature": 0}, ""),
        ({"generation_config": {"temperature": 1.0, "repetition_penalty": 1.05}}, {"repetition_penalty": 1.05}, ""),
        ({"generation_config": {"temperature": "hot", "top_k": 5}}, {"top_k": 5}, "temperature must be a number"),
        (
            {"config": {"general.sampling.temp": float(np.float32(0.6)), "general.sampling.mirostat": 2}},
            {"temperature": 0.6},
            "mirostat",
        ),
        ({"config": {"general.sampling.penalty_repeat": 1.5}}, {"repetition_penalty": 1.5}, ""),
    ],
)
def test_settings_as_the_files_spell_them(tiny_model, caplog, files, expected, warning):
    assert read_sampling_defaults(replace(open_checkpoint(str(tiny_model)), **files)) == expected
    assert warning in caplog.text if warning else not caplog.text
