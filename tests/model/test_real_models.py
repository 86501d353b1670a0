"""Real checkpoints, held to transformers with F32 weights and cache."""

from pathlib import Path

import numpy as np
import pytest

from support.models import GPT2, SMOL, logits_of
from tokenmill import LLM

TEXT = (Path(__file__).parents[2] / "LICENSE").read_text() * 6
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTHS = {SMOL: 1100, GPT2: 1024, GRANITE_MOE: 1100}


def log_softmax(logits):
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@pytest.fixture(scope="module", params=[SMOL, GPT2, pytest.param(GRANITE_MOE, marks=pytest.mark.slow)])
def oracle(request):
    """The model's name, a long input, transformers' logits for it, and its 64 greedy tokens after the first 12."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = request.param
    ids = AutoTokenizer.from_pretrained(name).encode(TEXT)[: LENGTHS[name]]
    assert len(ids) == LENGTHS[name]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    with torch.no_grad():
        logits = model(torch.tensor([ids[:-1]])).logits[0].numpy()
        greedy = model.generate(torch.tensor([ids[:12]]), max_new_tokens=64, do_sample=False)[0, 12:].tolist()
    return name, ids, logits, greedy


@pytest.mark.parametrize("devices", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
def test_logits_at_every_position(oracle, devices):
    name, ids, expected, _ = oracle
    found = logits_of(name, ids, devices=devices)
    assert np.abs(log_softmax(found) - log_softmax(expected)).max() < 1e-3
    close = np.abs(found - expected).max(1) < 1e-3
    assert close[1000:].all()
    # At a few positions float32 cannot pin down the offset that all of GPT-2's logits share: there, transformers
    # is itself 2e-3 away from its own float64 result. An offset changes no probability, as checked above.
    assert close.all() or (name == GPT2 and close.mean() > 0.99)


def test_64_greedy_tokens(oracle):
    name, ids, _, expected = oracle
    with LLM(name, weights="F32", kv_cache="F32") as llm:
        assert llm.generate(ids[:12], max_tokens=64, temperature=0, ignore_eos=True).token_ids == expected


def test_the_default_types_stay_close(oracle):
    name, ids, expected, _ = oracle
    found = logits_of(name, ids[:257], weights="auto", kv_cache="F16")
    assert np.mean(found.argmax(1) == expected[:256].argmax(1)) > 0.9
