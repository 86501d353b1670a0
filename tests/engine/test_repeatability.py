"""A request's tokens and log-probabilities are bit-identical whatever else happens. Nothing here has a tolerance."""

import numpy as np
import pytest

from support.graphs import INSTRUCTION_SETS
from support.hosts import hosting, run_together
from support.models import SMOL

RANDOM = np.random.default_rng(0)
SHARED = RANDOM.integers(100, 40000, 48).tolist()
# One crosses a border between attention spans, one ends on a block's border, and two share a prefix.
PROMPTS = [RANDOM.integers(100, 40000, 245).tolist(), SHARED, [*SHARED, 5, 6, 7], [9]]
OPTIONS = [{"temperature": 0}, {"temperature": 0.8, "seed": 42}, {"top_k": 40, "top_p": 0.9, "seed": 1}, {"seed": 7}]
JOBS = [(prompt, {"max_tokens": 40, "ignore_eos": True, **each}) for prompt, each in zip(PROMPTS, OPTIONS, strict=True)]
TYPES = [("F32", "F32"), ("BF16", "F16"), ("Q8", "F16"), ("Q4", "Q8")]


def results(answers):
    return [(answer.token_ids, answer.logprobs) for answer in answers]


def check_every_circumstance(source, monkeypatch, **types):
    with hosting(source, threads=1, kv_cache_tokens=288, **types) as model:  # so small that each evicts the last
        expected = results(run_together(model, [JOBS[index]])[0] for index in (1, 0, 2, 3))
        expected[:2] = expected[1::-1]

    with hosting(source, threads=3, **types) as model:
        batched = run_together(model, [*JOBS, JOBS[1], (SHARED, {"max_tokens": 30})])
        assert results(batched[:5]) == [*expected, expected[1]]
        assert batched[0].progress.concurrency == 6
        cached = run_together(model, JOBS)
        assert results(cached) == expected
        assert [answer.progress.cached_tokens for answer in cached] == [240, 32, 48, 0]

    # The clock sets prefill budgets and drafts, and either could end a request before the pool fills.
    monkeypatch.setattr("tokenmill.scheduler.PrefillPacer.budget", lambda *_: 37)
    for swap_tokens in (0, 512):
        with hosting(source, threads=2, kv_cache_tokens=384, swap_tokens=swap_tokens, draft="none", **types) as model:
            assert results(run_together(model, JOBS)) == expected
            snapshot = model.snapshot()
            assert snapshot.preemptions_total > 0
            assert (snapshot.swap_outs_total > 0) == (swap_tokens > 0)
            assert (snapshot.kv_usage, snapshot.swap_usage, snapshot.swapped) == (0, 0, 0)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize(("weights", "kv_cache"), TYPES)
def test_on_every_instruction_set_and_type(tiny_model, monkeypatch, isa, weights, kv_cache):
    monkeypatch.setenv("TOKENMILL_ISA", isa)
    check_every_circumstance(tiny_model, monkeypatch, weights=weights, kv_cache=kv_cache)


def test_on_a_real_model_with_the_default_settings(monkeypatch):
    check_every_circumstance(SMOL, monkeypatch)
