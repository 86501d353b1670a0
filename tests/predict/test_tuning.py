"""The tuner finds what an exhaustive search would, and its advice is a command and a file that `serve` takes."""

import json
import shlex
from dataclasses import replace

import pytest

from support.predictions import costing, deployment_of, linear_cost, predictor_of, write_config
from support.server import run_tokenmill
from tokenmill.config.settings_file import read_settings_file
from tokenmill.predict import advice
from tokenmill.predict.tuning import HEADROOM, Tuner, judge

SHORT = {"input_tokens": "16", "output_tokens": "12"}
EVERYTHING = {"max_concurrent", "kv_cache_tokens", "swap_tokens", "threads", "replicas"}


def tuned(deployment, cost_of=lambda *_: linear_cost(0.05, 0.004), free=EVERYTHING, fewest=1, **load):
    with costing(cost_of):
        tuner = Tuner(predictor_of(**SHORT | load), deployment, EVERYTHING - set(free), fewest)
        tuner.search()
    return tuner


@pytest.mark.parametrize("slo", ["latency.p95<1.2s", "ttft.p95<3s"])
def test_its_choice_is_as_good_as_the_best_of_all_concurrencies(config_only, slo):
    deployment, load = deployment_of(config_only), {"users": (32,), "requests": 32, "slo": slo}
    tuner = tuned(deployment, free={"max_concurrent"}, **load)
    with costing(lambda *_: linear_cost(0.05, 0.004)):
        predictor = predictor_of(**SHORT, **load)
        every = [
            judge(each, predictor.run(each, HEADROOM))
            for each in (deployment.with_settings(max_concurrent=n) for n in range(1, 33))
        ]
    best = max(every, key=lambda trial: (trial.load, trial.goodput))
    assert tuner.best.load == best.load
    assert tuner.best.goodput > 0.9 * best.goodput
    assert tuner.best.beats(tuner.baseline)


@pytest.mark.parametrize("limit_ms", [96, 118])
def test_its_choice_still_meets_the_objective_on_a_slightly_slower_machine(config_only, limit_ms):
    load = {"users": (24,), "requests": 24, "output_tokens": "40", "slo": f"itl.p50<{limit_ms}ms"}
    best = tuned(deployment_of(config_only), free={"max_concurrent"}, **load).best.deployment
    with costing(lambda *_: linear_cost(0.05 * 1.04, 0.004 * 1.04)):
        predictor = predictor_of(**SHORT | load)
        roomier = best.with_settings(max_concurrent=best.settings.max_concurrent + 2)
        assert [judge(each, predictor.run(each)).load for each in (best, roomier)] == [24, 0]


def test_defaults_that_nothing_beats_are_kept(config_only):
    tuner = tuned(deployment_of(config_only), users=(1,), requests=4, slo="ttft.mean<1s")
    assert tuner.best is tuner.baseline
    assert advice.chosen_settings(tuner, {}) == {}


@pytest.mark.parametrize(("speed_up", "layout"), [(1.1, (1, 2)), (2.0, (2, 1))])
def test_cores_go_to_replicas_only_if_threads_gain_little(config_only, speed_up, layout):
    def cost_of(_, threads):
        return linear_cost(0.05, 0.004) if threads == 1 else linear_cost(0.05 / speed_up, 0.004 / speed_up)

    best = tuned(deployment_of(config_only), cost_of, {"threads", "replicas"}, users=(16,), slo="ttft.mean<9s").best
    assert (best.deployment.threads, best.deployment.replicas) == layout


def test_a_cache_that_the_load_fills_is_enlarged_within_the_memory(config_only):
    deployment = deployment_of(config_only, memory=142 << 20)
    load = {"users": (16,), "requests": 16, "input_tokens": "300", "output_tokens": "60", "slo": "total.max<999s"}
    tuner = tuned(deployment, lambda *_: linear_cost(0.1, 0.0001), {"kv_cache_tokens"}, **load)
    assert tuner.baseline.is_cache_full
    assert tuner.best.deployment.pools.tokens > deployment.pools.tokens


def test_a_range_of_replicas_gives_the_fewest_that_serve_the_load(config_only):
    # A replica's four users get a token every 71 ms with the headroom, and its five every 75 ms.
    tuner = tuned(deployment_of(config_only, replicas="1:8"), free=(), users=(12,), requests=12, slo="itl.p50<73ms")
    assert (tuner.best.load, tuner.best.deployment.replicas) == (12, 3)


def test_only_narrower_types_are_listed_and_none_is_chosen(config_only):
    def cost_of(blueprint, _):
        return linear_cost(blueprint.weight_bytes * 1e-7, 0)

    tuner = tuned(deployment_of(config_only), cost_of, users=(1,), requests=4, slo="ttft.mean<9s")
    with costing(cost_of):
        lossy = {(name, dtype): trial for name, dtype, trial in tuner.lossy_trials()}
    assert [*lossy] == [("weights", "Q6"), ("weights", "Q4"), ("kv_cache", "Q8")]
    assert lossy["weights", "Q4"].gain_over(tuner.best) > 0.05
    assert tuner.best.deployment.settings.weights == "auto"


def test_the_advice_reads_back_as_the_chosen_settings(tmp_path):
    source, name = write_config(tmp_path / 'it\'s a "model"; é😀'), 'a.b "c"\\'
    chosen = {"max_concurrent": 4, "queue_timeout_s": 2.5, "host_embeddings": True, "threads": 1, "replicas": 2}
    (tmp_path / "tuned.toml").write_text(advice.as_settings_file(name, str(source), chosen), encoding="utf-8")
    settings = read_settings_file(tmp_path / "tuned.toml")
    (model,) = settings.models
    assert (settings.threads, settings.replicas) == (1, "2")
    assert model == replace(
        model, name=name, source=str(source), max_concurrent=4, queue_timeout_s=2.5, host_embeddings=True
    )

    _, _, *arguments = shlex.split(advice.as_command(str(source), chosen))
    planned = run_tokenmill("plan", *arguments, "--json")
    assert planned.returncode == 0, planned.stderr
    assert json.loads(planned.stdout)["models"][0]["max_concurrent"] == 4


def test_a_layout_whose_cache_would_cut_the_answers_short_is_not_tried(tmp_path):
    deployment = deployment_of(write_config(tmp_path, max_position_embeddings=65_536), memory=280 << 20)
    halved = replace(deployment, threads=1, replicas=2)
    load = {
        "users": (2,),
        "requests": 2,
        "output_tokens": str(halved.max_length),
        "slo": "ttft.mean<1h",
        "timeout_s": 1e5,
    }
    assert halved.max_length < deployment.max_length
    tuner = tuned(deployment, free={"threads", "replicas"}, **load)
    assert tuner.best is tuner.baseline
