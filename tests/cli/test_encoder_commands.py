"""The commands, with a model that has an encoder or a spec of the user's own."""

import json
from pathlib import Path

import pytest

import tokenmill.spec
from support.encoders import BERT, FLAN, MINILM
from support.inferflow import write_ini
from support.models import write_tiny_llama
from support.server import run_tokenmill
from tokenmill import LLM, ModelError
from tokenmill.checkpoint import open_checkpoint


def test_a_users_spec_loads_a_model_of_an_unknown_architecture(tiny_model, tmp_path):
    folder = write_tiny_llama(tmp_path / "model", model_type="ours")
    spec = tmp_path / "ours.toml"
    spec.write_bytes((Path(tokenmill.spec.__file__).parent / "families" / "llama.toml").read_bytes())
    with pytest.raises(ModelError, match="--spec"):
        LLM(folder)
    with LLM(tiny_model) as known, LLM(folder, spec=spec) as described:
        expected = known.generate("Hi", max_tokens=4, seed=1).token_ids
        assert described.generate("Hi", max_tokens=4, seed=1).token_ids == expected
    result = run_tokenmill("generate", folder, "Hi", "--spec", spec, "--max-tokens", 4, "--seed", 1, "--json")
    assert json.loads(result.stdout)["token_ids"] == expected


def test_chat_answers_with_an_encoder_decoder_model():
    result = run_tokenmill("chat", FLAN, "--temperature", 0, stdin="translate English to German: The house is old.\n")
    assert result.stdout.startswith("Das Haus")


@pytest.mark.parametrize(
    ("model", "template", "query", "answer"),
    [
        (BERT, "{[CLS]}{query}{[SEP]}", "Paris is the [MASK] of France.", "1\tcapital\t"),
        (FLAN, "translate English to German: {query}{</s>}", "The house is wonderful.", "Das Haus"),
    ],
)
def test_an_ini_files_queries_go_through_its_encoder_template(tmp_path, model, template, query, answer):
    folder = open_checkpoint(model).tokenizer_files["tokenizer.json"].parent
    engine = {
        "transformer_engine": {"models": "m"},
        "model.m": {"model_dir": folder, "encoder_input_template": template, "decoding_strategy": "greedy"},
    }
    main = {"inference_engine_config": write_ini(tmp_path / "engine.ini", engine), "query_list": "list"}
    path = write_ini(tmp_path / "llm_inference.ini", {"main": main, "list": {"query_count": 1, "query1": query}})
    result = run_tokenmill("generate", path)
    assert result.stdout.startswith(answer), result.stderr


def test_plan_and_generate_know_an_encoder():
    assert "keeps no KV cache" in run_tokenmill("plan", MINILM).stdout
    refusal = run_tokenmill("generate", MINILM, "Hi")
    assert (refusal.returncode != 0, "cannot generate text" in refusal.stderr) == (True, True)
