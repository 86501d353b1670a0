"""The simulation takes the engine's steps, and its times are those that queueing theory and arithmetic give."""

import asyncio
import json
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from unittest.mock import Mock

import numpy as np
import pytest

from support.hosts import hosting, run_together
from support.predictions import costing, deployment_of, linear_cost, predict, predictor_of
from tokenmill.backends.cpu.model_runner import CpuRunner
from tokenmill.cache import CacheManager
from tokenmill.errors import ModelError, SettingsError
from tokenmill.predict import replica as replica_module
from tokenmill.predict.clock import run_simulated
from tokenmill.predict.replica import SimulatedReplica, SimulatedRequest
from tokenmill.predict.step_cost import MixerCost
from tokenmill.scheduler import Sequence
from tokenmill.text import load_tokenizer


@pytest.mark.usefixtures("steady_pace")
@pytest.mark.parametrize("swap_tokens", [0, 256])
def test_the_steps_are_the_real_engines_with_a_queue_a_full_cache_and_a_prefix(tiny_model, monkeypatch, swap_tokens):
    monkeypatch.setattr(replica_module, "_LONGEST_RUN", 1)
    random, real, run = np.random.default_rng(0), [], CpuRunner.run
    prefix = random.integers(10, 999, 48).tolist()
    prompts = [prefix + random.integers(10, 999, length).tolist() for length in (150, 9, 60, 31, 90, 17, 44)]
    settings = {"draft": "none", "max_concurrent": 4, "kv_cache_tokens": 320, "swap_tokens": swap_tokens}

    def recording(runner, batch):
        real.append(([tuple(chunk[:2]) for chunk in batch.chunks.tolist()], len(batch.output_rows)))
        return run(runner, batch)

    with hosting(tiny_model, **settings) as model:
        monkeypatch.setattr(CpuRunner, "run", recording)
        answers = run_together(model, [(prompt, {"max_tokens": 40, "ignore_eos": True}) for prompt in prompts])
    assert any(answer.progress.preemptions for answer in answers)
    assert any(answer.progress.cached_tokens for answer in answers)

    deployment, cost = (
        deployment_of(tiny_model, **settings),
        Mock(**{"seconds.return_value": 1, "copy_seconds.return_value": 1}),
    )
    requests = [
        SimulatedRequest(Sequence(prompt), each.token_ids) for prompt, each in zip(prompts, answers, strict=True)
    ]

    async def simulate():
        cache = CacheManager(deployment.blueprint.graph.cache_groups, deployment.pools)
        replica = SimulatedReplica(deployment.settings, cache, cost)
        for request in requests:
            replica.submit(request)
        await asyncio.gather(*(request.ended.wait() for request in requests))

    run_simulated(simulate())
    assert [call.args for call in cost.seconds.call_args_list if call.args[0]] == real[1:]
    assert cost.copy_seconds.called == bool(swap_tokens)


@pytest.mark.parametrize("settings", [{}, {"max_concurrent": 3, "request_timeout_s": 9}, {"kv_cache_tokens": 700}])
@pytest.mark.parametrize("load", [{"rates": (0.6,)}, {"users": (5,), "turns": 3, "think_time_s": 2}])
def test_skipping_the_steps_that_decide_nothing_changes_no_time(config_only, monkeypatch, settings, load):
    cost = replace(linear_cost(0.05, 0.002), mixers=(MixerCost(None, (0, 0, 0, 1e-5, 1e-6)),))
    load = {
        "requests": 15,
        "input_tokens": "uniform:60:120",
        "prefix_tokens": 40,
        "output_tokens": "uniform:1:90",
    } | load
    skipping = predict(deployment_of(config_only, **settings), cost, **load).levels[0]
    monkeypatch.setattr(replica_module, "_LONGEST_RUN", 1)
    stepping = predict(deployment_of(config_only, **settings), cost, **load).levels[0]
    assert skipping.server_view.kv_usage_peak == stepping.server_view.kv_usage_peak
    for fast, slow in zip(skipping.raw_requests, stepping.raw_requests, strict=True):
        assert (fast.error, fast.cached_tokens) == (slow.error, slow.cached_tokens)
        assert fast.chunks_s == pytest.approx(slow.chunks_s, abs=2e-6)


@pytest.mark.usefixtures("no_overheads")
def test_one_users_times_add_up(config_only):
    (level,) = predict(deployment_of(config_only), users=(1,), input_tokens="40", output_tokens="11").levels
    assert level.ttft_s.mean == pytest.approx(0.05 + 40 * 0.002, abs=1e-5)
    assert level.itl_s.mean == pytest.approx(0.052, abs=1e-5)
    assert level.output_tokens_per_s == pytest.approx(11 / (0.13 + 10 * 0.052), rel=1e-4)
    assert level.server_view.stages_s == pytest.approx({"validation": 0, "queue": 0, "prefill": 0.13, "decode": 0.52})


@pytest.mark.usefixtures("no_overheads")
def test_an_hour_of_arrivals_at_one_place_waits_as_an_m_d_1_queue_does(config_only):
    load = {"rates": (0.5,), "duration_s": 3600, "input_tokens": "8", "output_tokens": "2"}
    (level,) = predict(deployment_of(config_only, max_concurrent=1), linear_cost(0.5, 0), **load).levels
    busy = level.requests / 3600
    assert level.server_view.stages_s["queue"] == pytest.approx(busy / (2 * (1 - busy)), rel=0.15)


def test_a_seed_repeats_a_fleets_prediction(config_only):
    runs = [
        predict(deployment_of(config_only, replicas="3"), rates=(9,), requests=30, output_tokens="uniform:2:9")
        for _ in "ab"
    ]
    assert runs[0].levels == runs[1].levels


def test_replicas_share_the_load_and_a_machines_memory(config_only):
    one, four = (
        predict(deployment_of(config_only, replicas=str(count)), users=(4 * count,), output_tokens="16").levels[0]
        for count in (1, 4)
    )
    assert four.output_tokens_per_s == pytest.approx(4 * one.output_tokens_per_s, rel=0.05)
    apart, together = (
        deployment_of(config_only, replicas="4", threads=threads, memory=300 << 20) for threads in (2, 1)
    )
    assert (apart.machines, together.machines) == (4, 2)
    assert together.pools.tokens < apart.pools.tokens / 2


def test_prefix_routing_brings_a_repeated_prompt_to_its_cache(tiny_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"{f'{word} ' * 200}\n" for word in ("time", "year", "work")))
    load = {"prompts": tmp_path / "prompts.txt", "users": (1,), "requests": 12, "output_tokens": "2"}
    by_prefix, by_load = (
        predict(deployment_of(tiny_model, replicas="8", routing=routing), **load).levels[0].cache_hit_rate
        for routing in ("prefix", "balanced")
    )
    assert by_prefix > 0.7 > by_load


def test_a_prompt_with_an_image_is_refused(tiny_model, tmp_path):
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": content}]}))
    with pytest.raises(SettingsError, match="only text can be predicted"):
        predict(deployment_of(tiny_model), prompts=tmp_path / "chats.jsonl", users=(1,), output_tokens="2")


@pytest.mark.parametrize("in_parts", [False, True])
def test_text_is_counted_as_the_server_would_count_it(tiny_model, tmp_path, in_parts):
    messages = [{"role": "user", "content": (text := "How long is a naïve café?")}]
    written = [{"role": "user", "content": [{"type": "text", "text": text}]}] if in_parts else messages
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": written}))
    deployment = deployment_of(tiny_model)
    results = predict(deployment, prompts=tmp_path / "chats.jsonl", users=(1,), output_tokens="2")
    assert results.levels[0].input_tokens.max == len(
        load_tokenizer(deployment.blueprint.checkpoint).encode_chat(messages)
    )
    assert any("runs to its limit" in sentence for sentence in results.prediction.assumed)


@pytest.mark.parametrize(("protocol", "cached"), [("chat", 16), ("completions", 0)])
def test_synthetic_chats_share_the_templates_opening(tiny_model, protocol, cached):
    (level,) = predict(deployment_of(tiny_model), protocol=protocol, users=(1,), output_tokens="2", warm_up=1).levels
    assert {(each.input_tokens, each.cached_tokens) for each in level.raw_requests} == {(128, cached)}


@pytest.mark.parametrize(
    ("settings", "load", "error", "failures", "cause"),
    [
        ({"max_queue": 2}, {}, "overload", 5, "lets 2 wait"),
        ({"queue_timeout_s": 1.5}, {}, "timeout", 6, "--queue-timeout"),
        ({"request_timeout_s": 1.5}, {}, "timeout", 7, "--request-timeout"),
        ({}, {"timeout_s": 2.5}, "timeout", 6, "--timeout"),
        ({"max_context": 8}, {}, "validation", 8, "--max-context"),
        ({"kv_cache_tokens": 16}, {}, "validation", 8, "--kv-cache-tokens"),
    ],
)
def test_limits_fail_the_requests_that_they_would(config_only, settings, load, error, failures, cause):
    deployment = deployment_of(config_only, max_concurrent=1, **settings)
    load = {"users": (8,), "requests": 8, "input_tokens": "20", "output_tokens": "10"} | load
    (level,) = predict(deployment, linear_cost(0.1, 0), **load).levels  # Each takes a second.
    assert level.errors[error] == level.failures == failures
    assert all(cause in each.error_message for each in level.raw_requests if each.error)


def test_an_answer_ends_with_the_context(config_only):
    (level,) = predict(deployment_of(config_only, max_context=140), users=(1,)).levels
    assert level.output_tokens.max == 12


def test_drafts_are_predicted_only_from_a_stated_rate(config_only):
    def level(rate, **settings):
        return predict(deployment_of(config_only, rate=rate, **settings), users=(1,), output_tokens="200").levels[0]

    plain, never, often = level(None), level(0), level(0.8)
    assert plain.acceptance_rate is None
    assert never.output_tokens_per_s == plain.output_tokens_per_s
    # Chains of guesses that are each right four times in five give at most five tokens a step.
    assert 2 < often.output_tokens_per_s / plain.output_tokens_per_s < 5
    # A draft model that is as slow as the model itself is not worth running.
    assert level(0.8, draft=str(config_only)).output_tokens_per_s == plain.output_tokens_per_s
    assert fmean(each.output_tokens for each in often.raw_requests) == 200


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threads": 3}, "cannot be timed on this machine's 2 cores"),
        ({"rate": 60}, "between 0 and 1"),
        ({"rate": float("nan")}, "between 0 and 1"),
        ({"rate": 0.5, "draft": "none"}, "does not go with --draft none"),
        ({"devices": "0"}, "--devices cpu"),
        ({"memory": 129 << 20, "kv_cache_tokens": 100_000}, "Not enough memory"),
    ],
)
def test_what_cannot_be_predicted_is_refused(config_only, settings, message):
    with pytest.raises((SettingsError, ModelError), match=message):
        predict(deployment_of(config_only, **settings), users=(1,))


def test_text_without_a_tokenizer_is_refused(config_only, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello\n")
    with pytest.raises(ModelError, match="need the model's tokenizer"):
        predict(deployment_of(config_only), prompts=tmp_path / "prompts.txt")


@pytest.mark.parametrize(
    ("unsteadiness", "contention", "warned"),
    [(0.1, 0.01, []), (0.5, 0.01, ["varied by 50%"]), (0.1, 0.4, ["held the cores for 40%"])],
)
def test_a_machine_that_was_busy_while_it_was_timed_is_warned_of(config_only, unsteadiness, contention, warned):
    predictor = predictor_of(users=(1,), output_tokens="2")
    with costing(lambda *_: linear_cost(0.05, 0), unsteadiness, contention):
        first = predictor.run(deployment_of(config_only))
    with costing(lambda *_: linear_cost(0.05, 0)):  # The tuner compares this timing with the first.
        second = predictor.run(deployment_of(config_only, threads=1))
    assert first.warnings == second.warnings
    assert all(words in notice.message for words, notice in zip(warned, first.warnings, strict=True))


@pytest.mark.parametrize("from_file", [False, True])
def test_a_conversations_turn_finds_the_earlier_ones_in_the_cache(tiny_model, tmp_path, from_file):
    said = [{"from": who, "value": "What a long day it was. " * 9} for who in ("human", "gpt") * 3]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": said}]))
    load = {"prompts": tmp_path / "chats.json"} if from_file else {}
    (level,) = predict(deployment_of(tiny_model), users=(1,), turns=3, requests=3, output_tokens="40", **load).levels
    assert [each.turn for each in level.raw_requests] == [1, 2, 3]
    for earlier, later in pairwise(level.raw_requests):
        assert later.cached_tokens == (earlier.input_tokens + earlier.output_tokens - 1) // 16 * 16


def test_a_trace_keeps_its_times_lengths_and_shared_blocks(config_only, tmp_path):
    lines = [
        {"timestamp": 0, "input_length": 600, "output_length": 4, "hash_ids": [0, 1]},
        {"timestamp": 9000, "input_length": 700, "output_length": 7, "hash_ids": [0, 2]},
    ]
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (level,) = predict(deployment_of(config_only), trace=tmp_path / "trace.jsonl", speeds=(2,)).levels
    seen = [(each.sent_s, each.input_tokens, each.output_tokens, each.cached_tokens) for each in level.raw_requests]
    assert seen == [(0, 600, 4, 0), (4.5, 700, 7, 512)]


@pytest.mark.parametrize(("speed", "cached"), [(1, [0, 128, 224, 128]), (20, [0, 96, 192, 128])])
def test_a_traced_turn_quotes_the_real_answer_or_else_a_made_up_one(config_only, tmp_path, speed, cached):
    turns = [(100, [1], None), (200, [1, 2], 1), (300, [1, 3, 4], 2), (180, [1, 5], 1)]
    lines = [
        {"timestamp": 9000 * n, "input_length": length, "output_length": 40, "hash_ids": ids, "follows": follows}
        for n, (length, ids, follows) in enumerate(turns)
    ]
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in reversed(lines)))
    (level,) = predict(deployment_of(config_only), trace=tmp_path / "trace.jsonl", speeds=(speed,)).levels
    assert [each.input_tokens for each in level.raw_requests] == [100, 200, 300, 180]
    assert [each.cached_tokens for each in level.raw_requests] == cached


def test_a_trace_that_is_too_long_is_refused_before_any_timing(config_only, tmp_path):
    (tmp_path / "trace.jsonl").write_text('{"timestamp": 0, "input_length": 9000, "output_length": 4}\n')
    with costing(Mock(side_effect=AssertionError)), pytest.raises(SettingsError, match="--too-long"):
        predictor_of(trace=tmp_path / "trace.jsonl", speeds=(1,)).run(deployment_of(config_only))
