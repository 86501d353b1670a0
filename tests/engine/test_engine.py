"""The life of requests in the engine: limits, cancellation, faults and fairness."""

import logging
import threading
from contextlib import closing

import numpy as np
import pytest

from support.hosts import Answer, hosting, run_together
from support.models import edit_tensors, write_tiny_llama
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import EngineError, InvalidRequestError, OverloadedError, SettingsError
from tokenmill.llm.host import ModelHost

LONG = {"max_tokens": 5000, "ignore_eos": True}


def host_of(*models):
    return closing(ModelHost(Settings(models=models, threads=1)))


def test_a_prompt_beyond_the_cache_is_refused_and_an_answer_that_outgrows_it_ends(tiny_model):
    with hosting(tiny_model, max_context=4096, kv_cache_tokens=1024) as model:
        with pytest.raises(InvalidRequestError, match=r"2000 tokens.*KV cache holds 1024"):
            Answer(model, [5] * 2000)
        growing, behind = run_together(model, [([5] * 1000, LONG), ([6] * 100, {"max_tokens": 3})])
        assert (growing.finish_reason, len(growing.token_ids), growing.progress.preemptions) == ("length", 24, 0)
        assert len(behind.token_ids) == 3


@pytest.mark.parametrize(
    ("prompt", "message"), [([], "empty"), ([-1], "-1"), ([49152], "49152"), ([1] * 64, "64 tokens")]
)
def test_a_bad_prompt_is_refused_at_once(tiny_model, prompt, message):
    with hosting(tiny_model, max_context=64) as model, pytest.raises(InvalidRequestError, match=message):
        Answer(model, prompt)


def test_without_a_limit_an_answer_runs_to_the_end_of_the_context(tiny_model):
    with hosting(tiny_model, max_context=50) as model:
        answer = Answer(model, [1] * 20, ignore_eos=True).wait()
        assert (len(answer.token_ids), answer.finish_reason) == (30, "length")
        timeline = answer.progress.timeline
        stamps = [timeline.started, timeline.queued, timeline.scheduled, *timeline.tokens]
        assert (len(timeline.tokens), stamps) == (30, sorted(stamps))


def test_cancelling_stops_before_the_next_step_and_frees_the_blocks(tiny_model):
    with hosting(tiny_model) as model:
        answer = Answer(model, [1] * 100, model.cancel, **LONG).wait()
        assert (answer.finish_reason, len(answer.token_ids)) == ("abort", 1)
        model.cancel(answer.generation)
        assert (model.snapshot().kv_usage, model.snapshot().running) == (0, 0)


def test_the_queue_is_bounded_and_a_waiting_request_can_be_cancelled(tiny_model):
    with hosting(tiny_model, max_concurrent=1, max_queue=1) as model:
        release = threading.Event()
        running, waiting = Answer(model, [1], lambda _: release.wait(), **LONG), Answer(model, [2])
        with pytest.raises(OverloadedError, match="runs 1 requests at once and lets 1 wait"):
            Answer(model, [3])
        for answer in (waiting, running):
            model.cancel(answer.generation)
        release.set()
        assert (waiting.wait().finish_reason, waiting.token_ids, running.wait().finish_reason) == ("abort", [], "abort")


def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path):
    def overflow_on_token_7(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        tensors["model.embed_tokens.weight"][7] = 1e30

    folder = edit_tensors(write_tiny_llama(tmp_path, tie_word_embeddings=False), overflow_on_token_7)
    good, options = [3] * 40, {"max_tokens": 5, "temperature": 0}
    with hosting(folder, weights="BF16") as model:
        expected = Answer(model, good, **options).wait().logprobs
    with hosting(folder, weights="BF16") as model:
        failed, beside = run_together(model, [([*good[:33], 7], options), ([4], options)])
        assert (failed.finish_reason, failed.token_ids, beside.finish_reason) == ("error", [], "length")
        assert "not finite" in str(failed.error)
        assert Answer(model, good, **options).wait().logprobs == expected


def test_a_listener_that_raises_loses_only_its_own_request(tiny_model):
    with hosting(tiny_model) as model:
        assert Answer(model, [1], lambda _: 1 / 0, **LONG).wait().finish_reason == "abort"
        assert Answer(model, [1], max_tokens=2).wait().finish_reason == "length"


def test_a_fault_in_a_step_fails_the_requests_and_the_health(tiny_model, monkeypatch):
    with host_of(ModelSettings(source=str(tiny_model))) as host:
        monkeypatch.setattr("tokenmill.backends.cpu.model_runner.CpuRunner.run", lambda *_: 1 / 0)
        assert isinstance(Answer(host.models["tiny"], [1]).wait().error, EngineError)
        assert "ZeroDivisionError" in host.health()
        with pytest.raises(EngineError):
            Answer(host.models["tiny"], [1])


def test_health_reports_a_step_that_does_not_end_and_recovers(tiny_model, monkeypatch):
    with host_of(ModelSettings(source=str(tiny_model))) as host:
        monkeypatch.setattr("tokenmill.engine.loop.STALL_S", 0)
        assert host.health() is None, "idle is healthy"
        seen = []
        Answer(host.models["tiny"], [1], lambda _: seen.append(host.health()), max_tokens=1).wait()
        monkeypatch.undo()
        assert "no progress" in seen[0]
        assert host.health() is None


def test_two_busy_models_get_equal_time_even_if_one_was_idle_before(tiny_model, monkeypatch):
    clock, costs = [0.0], {"slow": 3.0, "quick": 1.0}
    monkeypatch.setattr("tokenmill.engine.loop.now", lambda: clock[0])
    with host_of(*(ModelSettings(source=str(tiny_model), name=name) for name in costs)) as host:
        for name, model in host.models.items():
            step = model._batcher.step

            def timed_step(*, step=step, cost=costs[name], **arguments):
                step(**arguments)
                clock[0] += cost

            monkeypatch.setattr(model._batcher, "step", timed_step)
        slow, quick = host.models.values()
        Answer(slow, [1], max_tokens=50, ignore_eos=True).wait()
        later = []
        first = Answer(
            slow, [1], lambda _: later.append(Answer(quick, [1], **LONG)), max_tokens=21, ignore_eos=True
        ).wait()
        quick.cancel(later[0].generation)
        stamps = np.array(later[0].wait().progress.timeline.tokens)
        assert 57 <= np.sum(stamps < first.progress.timeline.tokens[-1]) <= 63


def test_two_models_cannot_have_one_name(tiny_model):
    with pytest.raises(SettingsError, match="NAME=MODEL"):
        host_of(*[ModelSettings(source=str(tiny_model))] * 2)


def test_study_mode_attributes_each_step_to_ops(tiny_model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenmill"), "propagate", True)
    with (
        caplog.at_level(logging.INFO, "tokenmill.study"),
        hosting(tiny_model, study_mode=True, tensor_dump=tmp_path / "d") as model,
    ):
        Answer(model, [1, 2, 3], max_tokens=2, ignore_eos=True).wait()
    assert [("3 prompt tokens" in line, "gate+up" in line) for line in caplog.messages] == [(True, True), (False, True)]
    assert "step 2\top 0\tembed\t" in (tmp_path / "d").read_text()
