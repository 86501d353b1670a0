"""`tokenmill perplexity`, against the same sums taken with transformers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.models import SMOL
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import SettingsError
from tokenmill.llm.perplexity import Method, measure_perplexity

TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()


def measure(source, method, against=None, text=TEXT, **settings):
    return measure_perplexity(
        Settings(models=(ModelSettings(source=str(source), **settings),)), text, method, against, iter
    )


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tokenmill", "perplexity", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.mark.parametrize(("stride", "last_half"), [(64, False), (50, False), (64, True)])
def test_windows_are_scored_as_inferflow_or_llama_cpp_scores_them(tiny_model, stride, last_half):
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    ids = PreTrainedTokenizerFast.from_pretrained(tiny_model).encode(TEXT.removesuffix("\n"))
    ids = ids if last_half else [1, *ids]
    model, losses = AutoModelForCausalLM.from_pretrained(tiny_model), []
    for start in range(0, len(ids) - (63 if last_half else 1), stride):
        window = torch.tensor(ids[start : start + 64])
        with torch.no_grad():
            loss = torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")
        losses += loss[32 if last_half else 0 :].tolist()

    report = measure(tiny_model, Method(context=64, stride=stride, last_half=last_half), weights="F32", kv_cache="F32")
    expected = np.exp(np.mean(losses))
    assert report.scored_tokens == len(losses)
    assert report.perplexity == pytest.approx(expected, rel=1e-4)
    assert report.standard_error == pytest.approx(expected * np.sqrt(np.var(losses) / (len(losses) - 1)), rel=1e-4)


def test_a_type_does_not_diverge_from_itself_and_narrower_ones_diverge_more(tiny_model):
    method = Method(context=48, stride=48, max_windows=1)
    same, *narrower = (measure(tiny_model, method, "F16", weights=each).against for each in ("F16", "Q8", "Q5", "Q2"))
    assert (same.kl_divergence, same.top_token_agreement) == (pytest.approx(0, abs=1e-9), 1)
    assert 0 < narrower[0].kl_divergence < narrower[1].kl_divergence < narrower[2].kl_divergence
    assert narrower[2].top_token_agreement < narrower[0].top_token_agreement


@pytest.mark.parametrize("model", [SMOL, "openai-community/gpt2"])
def test_the_q8_cache_is_faithful_on_each_family(model):
    against = measure(
        model, Method(context=200, stride=200, max_windows=1), "F16", weights="F16", kv_cache="Q8"
    ).against
    assert 0 < against.kl_divergence < 0.005
    assert against.top_token_agreement > 0.95


@pytest.mark.parametrize(
    ("method", "text", "message"),
    [
        (Method(context=9000, stride=1), TEXT, "9000.*8192"),
        (Method(context=64, stride=64), "", "nothing to score"),
        (Method(context=64, stride=64, last_half=True), "Too short.", "needs 64"),
    ],
)
def test_what_cannot_be_scored_is_refused(tiny_model, method, text, message):
    with pytest.raises(SettingsError, match=message):
        measure(tiny_model, method, text=text)


def test_the_command_scores_a_windows_file_and_an_ini_file_alike(tiny_model, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    (tmp_path / "perplexity.ini").write_text(f"""
[main]
inference_engine_config = ${{config_dir}}perplexity.ini
test_data_file = ${{config_dir}}text.txt
max_length = 64
stride = 40
[transformer_engine]
models = tiny
[model.tiny]
model_dir = {tiny_model}
""")
    expected = measure(tiny_model, Method(context=64, stride=40), weights="F16")
    flags = command(tiny_model, tmp_path / "text.txt", "--context", 64, "--stride", 40, "--weights", "F16", "--json")
    assert {"perplexity": expected.perplexity, "bits_per_weight": 16}.items() <= json.loads(flags.stdout).items()
    expected = measure(tiny_model, Method(context=64, stride=40), weights="F16", kv_cache="F16")  # Inferflow's default
    assert f"Final estimate: PPL = {expected.perplexity:.4f} +/- " in command(tmp_path / "perplexity.ini").stdout

    missing = command(tiny_model, tmp_path / "absent.txt")
    assert (missing.returncode, missing.stderr.count("\n"), "absent.txt" in missing.stderr) == (1, 1, True)
