"""A model whose windows give their blocks back answers with the bits of one that keeps every block."""

import numpy as np
import pytest

from support.hosts import Answer, hosting, run_together
from support.models import write_windowed_llama
from support.overlap import defer_steps
from tokenmill.model.mixers import attention
from tokenmill.ops.cache import CacheGroup

RANDOM = np.random.default_rng(0)
SHARED = RANDOM.integers(3, 500, 150).tolist()
PROMPTS = [RANDOM.integers(3, 500, 290).tolist(), SHARED, [*SHARED, 5, 6, 7], [9, 8, 7] * 9]
JOBS = [(prompt, {"max_tokens": 70, "ignore_eos": True, "temperature": 0}) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return write_windowed_llama(tmp_path_factory.mktemp("windowed"))


@pytest.fixture(scope="module")
def expected(windowed):
    def whole(config, layer, context):
        return CacheGroup(kind="full", kv_heads=layer.kv_heads, head_dim=layer.head_dim)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "cache", whole)
        with hosting(**windowed, draft="none") as model:
            assert set(model.snapshot().cache_bytes) == {"full"}
            return results(run_together(model, JOBS))


def results(answers):
    return [(answer.token_ids, answer.logprobs) for answer in answers]


@pytest.mark.parametrize("devices", ["cpu", "cpu:0;cpu:1;cpu:2"])
def test_cold_and_from_the_prefix_cache(windowed, expected, devices):
    with hosting(**windowed, devices=devices, max_concurrent=4) as model:
        assert results(run_together(model, JOBS)) == expected
        again = run_together(model, JOBS)
        assert results(again) == expected
        assert [answer.progress.cached_tokens for answer in again] == [288, 144, 144, 16]


@pytest.mark.parametrize("swap_tokens", [0, 1024])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_under_pressure(windowed, expected, monkeypatch, swap_tokens, in_flight):
    monkeypatch.setattr("tokenmill.scheduler.PrefillPacer.budget", lambda *_: 37)
    if in_flight > 1:
        defer_steps(monkeypatch, in_flight, carries_tokens=True)
    with hosting(**windowed, kv_cache_tokens=560, swap_tokens=swap_tokens, draft="none") as model:
        assert results(run_together(model, JOBS)) == expected
        snapshot = model.snapshot()
        assert snapshot.preemptions_total > 0
        assert (snapshot.swap_outs_total > 0) == (swap_tokens > 0)
        assert (snapshot.kv_usage, snapshot.swap_usage) == (0, 0)


def test_with_a_draft_model_that_has_windows_too(windowed, expected, monkeypatch, tmp_path):
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.least_chance", 0.0)
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.token_s", 1e3)
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.observe", lambda *_: None)
    monkeypatch.setattr("tokenmill.engine.speculation.speculator._MAX_CREDIT_S", 1e9)
    draft = write_windowed_llama(tmp_path, model_type="mistral", architectures=[], sliding_window=24)["source"]
    with hosting(**windowed, draft=str(draft)) as model:
        answers = run_together(model, JOBS)
    assert results(answers) == expected
    assert all(0 < each.progress.accepted_tokens < each.progress.drafted_tokens for each in answers[:3])


def test_the_gauges_count_what_a_running_request_holds(windowed):
    with hosting(**windowed, max_concurrent=2, kv_cache_tokens=4096) as model:
        seen = []
        Answer(model, PROMPTS[0], lambda _: seen.append(model.snapshot().cache_bytes), max_tokens=2).wait()
        layer_bytes = 16 * model.info.kv_bytes_per_token // 3
        assert (seen[0]["full"]["live"], seen[0]["window"]["live"]) == (19 * layer_bytes, 3 * 2 * layer_bytes)
        assert sum(kind["capacity"] for kind in seen[0].values()) == model.info.cache_bytes
        assert seen[0]["window"]["capacity"] < seen[0]["full"]["capacity"]
