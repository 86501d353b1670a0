"""The miniature does the whole model's work, and the fit finds the costs that made its timings."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.predictions import deployment_of, predictor_of, write_config
from tokenmill.backends.cpu.memory import matrix_bytes
from tokenmill.backends.cpu.model_runner import CpuRunner
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import ModelError
from tokenmill.ops.backend import OpTrace
from tokenmill.ops.graph import Embed, op_name, weights_of
from tokenmill.predict import calibration
from tokenmill.predict.miniature import make_miniature
from tokenmill.predict.random_weights import RandomMatrix
from tokenmill.predict.step_cost import Curve, MixerCost, StepCost, mixer_counts
from tokenmill.quant import CONVERTED_TYPES, STORED_TYPES, dequantize
from tokenmill.runner.blueprint import make_blueprint

FAMILIES = ["qwen3.5-moe", "gemma4-small", "gpt-oss-mxfp4", "nemotron-h", "deepseek-v3", "lfm2", "gpt2"]
EXPERTS = {"model_type": "mixtral", "num_local_experts": 32, "num_experts_per_tok": 2, "max_position_embeddings": 64}


def blueprint_of(folder, **settings):
    return make_blueprint(ModelSettings(source=str(folder), **settings), weights=False)


@pytest.fixture
def steps(monkeypatch):
    """Makes the timing short and the miniature as small as it can be. Gives the runner's account of each step."""
    monkeypatch.setattr(calibration, "TIMING_S", 0)
    monkeypatch.setattr(calibration, "_MIN_ROUNDS", 1)
    monkeypatch.setattr(calibration, "_CACHE_MULTIPLE", 0)
    seen, run = [], CpuRunner.run

    def recording(runner, batch):
        samples = run(runner, batch)
        seen.append((batch, samples, runner.weight_bytes_read))
        return samples

    monkeypatch.setattr(CpuRunner, "run", recording)
    return seen


def work(ops, encodings, counts):
    """Counts the ops of each name, and the bytes of their matrices."""
    found = Counter()
    for op, count in zip(ops, counts, strict=True):
        matrices = [] if isinstance(op, Embed) else [each for each in weights_of(op) if each in encodings]
        found[op_name(op)] += count
        found["bytes"] += count * sum(matrix_bytes(each, encodings[each].dtype) for each in matrices)
    return dict(found)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_miniature_stands_for_all_its_work_and_stays_finite(family_model, family, steps):
    blueprint = blueprint_of(family_model(family)[0])
    graph, encodings = blueprint.graph, blueprint.precision.encodings
    small = make_miniature(graph, encodings, 0)
    whole = work(graph.ops, encodings, [1] * len(graph.ops))
    assert work(small.graph.ops, small.encodings, small.stands_for) == pytest.approx(whole)
    cost = calibration.calibrate(blueprint, 1).cost
    assert len(cost.mixers) == len(graph.cache_groups)
    assert steps
    assert all(np.isfinite(samples.logprobs).all() for _, samples, _ in steps)


def test_a_deep_model_is_timed_by_a_few_layers_unless_the_processor_could_cache_those(tmp_path):
    blueprint = blueprint_of(write_config(tmp_path, num_hidden_layers=80, vocab_size=64))
    layers = [
        make_miniature(blueprint.graph, blueprint.precision.encodings, size).layers for size in (0, 400_000, 2**30)
    ]
    assert layers[0] == 2  # The last layer works on the output rows alone, and so differs from the others.
    assert 8 < layers[1] < 14  # A layer has about 40 kB.
    assert layers[2] == 80


def test_a_step_costs_what_all_the_models_ops_would(config_only, steps, monkeypatch):
    traces = CpuRunner.traces
    monkeypatch.setattr(CpuRunner, "traces", lambda self: [OpTrace(each.name, 1.0, ()) for each in traces(self)])
    blueprint = blueprint_of(config_only, max_context=512)
    cost = calibration.calibrate(blueprint, 1).cost
    assert cost.seconds([(77, 11), (300, 1)], 2) == pytest.approx(len(blueprint.graph.ops) + 1)


def test_random_tokens_spread_over_the_experts(tmp_path, steps):
    calibration.calibrate(blueprint_of(write_config(tmp_path, **EXPERTS, vocab_size=256), weights="F32"), 1)
    read = {len(batch.token_ids): size for batch, _, size in steps if len(batch.token_ids) == len(batch.output_rows)}
    expert_bytes = 2 * 3 * 64 * 128 * 4  # The miniature has two layers.
    for tokens in (8, 32):
        expected = 32 * (1 - (1 - 2 / 32) ** tokens)
        assert 2 + (read[tokens] - read[1]) / expert_bytes == pytest.approx(expected, rel=0.25)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="only Linux tells how long a thread waited")
def test_a_program_that_shares_the_core_all_along_is_noticed(config_only, steps, monkeypatch):
    monkeypatch.setattr(calibration, "TIMING_S", 0.2)
    blueprint, cores = blueprint_of(config_only, max_context=64), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            assert calibration.calibrate(blueprint, 1).contention > 0.2
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)


def test_timing_is_refused_if_its_layers_do_not_fit(config_only, monkeypatch):
    monkeypatch.setattr(calibration, "available_memory", lambda: 1000)
    with pytest.raises(ModelError, match="narrower --weights"):
        calibration.calibrate(blueprint_of(config_only), 1)


@pytest.mark.slow
def test_replicas_are_timed_in_processes_of_their_own(config_only, steps):
    assert calibration.calibrate(blueprint_of(config_only, max_context=64), 1, replicas=2).steps_timed
    assert not steps


@pytest.mark.parametrize("dtype", [each for each in STORED_TYPES if each not in CONVERTED_TYPES])
def test_random_values_are_ordinary_in_every_type(dtype):
    matrix = RandomMatrix((32, 512), dtype, 1)
    values = dequantize(matrix.read_rows(0, 32), matrix.dtype)
    assert values.shape == (32, 512)
    assert 0.002 < values.std() < 0.1


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 40)), max_size=4), st.none() | st.integers(0, 50))
def test_the_counts_are_those_of_the_attention_mask(spans, window):
    seen = [
        [
            (query, key)
            for query in range(first, first + count)
            for key in range(query + 1)
            if window is None or query - key < window
        ]
        for first, count in spans
    ]
    keys, pairs = sum(len({key for _, key in each}) for each in seen), sum(map(len, seen))
    assert mixer_counts(spans, window) == (1, len(spans), sum(count for _, count in spans), keys, pairs)


def test_the_fit_predicts_steps_that_it_did_not_see():
    true, random = MixerCost(None, (1e-3, 0, 1e-4, 2e-6, 3e-7)), np.random.default_rng(0)
    timings = [(spans, true.seconds(spans) * random.uniform(0.95, 1.05)) for spans in calibration._probes(8192)]
    fitted = MixerCost.fit(None, timings)
    assert min(fitted.rates_s) >= 0
    for spans in ([(30_000, 1)], [(20_000, 300)], [(700, 1)] * 40 + [(0, 90)]):
        assert fitted.seconds(spans) == pytest.approx(true.seconds(spans), rel=0.05)


def test_a_curve_averages_equal_sizes_and_goes_on_in_proportion():
    curve = Curve.through([(1, 10), (1, 12), (5, 19), (10, 30)])
    assert [curve.at(rows) for rows in (0, 1, 3, 5, 10, 40)] == [0, 11, 15, 19, 30, 120]


def test_a_slow_spell_is_not_blamed_on_the_type_of_cache():
    def cost(slowness, key_s):
        rows = Curve((0, 1), (0, slowness))
        return StepCost(rows, rows, (MixerCost(None, (0, 0, 0, key_s * slowness, 0)),))

    assert cost(1, 0.5).with_mixers_of(cost(2, 0.25)) == cost(1, 0.25)


def test_an_mtp_layer_is_left_out_of_the_timing_and_drafts_at_the_stated_rate(family_model, steps, tmp_path):
    shutil.copy(family_model("qwen3.5-moe")[0] / "config.json", tmp_path)
    deployment = deployment_of(tmp_path, threads=1, draft="mtp", rate=1.0)
    results = predictor_of(users=(1,), requests=2, input_tokens="8", output_tokens="30").run(deployment)
    assert results.levels[0].output_tokens.min == 30
    assert results.levels[0].acceptance_rate in (None, 1)  # The timing decides whether guesses are worth making.
    assert any("MTP layer" in sentence for sentence in results.prediction.assumed)
