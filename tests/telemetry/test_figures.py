import time
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.telemetry import finished_request, still_model
from tokenmill.stats import summarize
from tokenmill.telemetry import figures
from tokenmill.telemetry.reports import Scope
from tokenmill.types.sampling import SamplingParams


@pytest.fixture
def stats_of(start_telemetry):
    def compute(records, **scope):
        telemetry = start_telemetry(still_model("mill"), still_model("other", weights="F16"))
        for record in records:
            telemetry.record(record)
        return telemetry.reports.stats(Scope(**scope))

    return compute


@given(st.lists(st.integers(0, 10**6), max_size=250))
def test_the_fast_distribution_equals_the_plain_one(samples):
    fast, plain = figures.distribution(samples), asdict(summarize(samples))
    assert fast.pop("mean") == pytest.approx(plain.pop("mean"), abs=1e-3)
    assert fast == plain


def test_percentiles_are_real_samples_and_thin_tails_are_marked(stats_of):
    ttft = stats_of(finished_request(prefill_s=seconds) for seconds in (0.4, 0.8, 0.6, 1.0))["latency_ms"]["ttft"]
    expected = {"count": 4, "mean": 700, "min": 400, "max": 1000, "p50": 600, "p95": 1000, "p99": 1000}
    assert ttft == expected | {"unreliable": ("p95", "p99")}


def test_every_gap_is_a_sample(stats_of):
    records = [finished_request(gaps_s=[0.01] * 99), finished_request(gaps_s=[2.0]), finished_request(gaps_s=[])]
    gaps = stats_of(records)["latency_ms"]["inter_token"]
    assert (gaps["count"], gaps["p99"], gaps["max"], gaps["unreliable"]) == (100, 10, 2000, ())


def test_throughput_runs_from_the_first_start_to_the_last_end(stats_of):
    start = int(time.time()) - 60
    records = [finished_request(start_unix=start + offset, prefill_s=0.25, gaps_s=[0.25] * 5) for offset in (0, 0.5)]
    rate = stats_of(records)["throughput"]
    assert (rate["output_tokens"], rate["seconds"], rate["output_tokens_per_s"]) == (12, 2.0, 6.0)


def test_the_stages_add_up_to_the_whole(stats_of):
    stats = stats_of([finished_request(receive_s=0.5, queue_s=2, prefill_s=1, gaps_s=[0.25])])
    means = {stage: summary["mean"] for stage, summary in stats["stages_ms"].items() if summary["mean"]}
    assert means == {"receive": 500, "queue": 2000, "prefill": 1000, "decode": 250}
    assert stats["latency_ms"]["end_to_end"]["mean"] == 3750


def test_an_empty_window_shows_every_error_class_at_zero_and_keeps_warm_up_apart(stats_of):
    stats = stats_of([])
    classes = ("validation", "overload", "timeout", "internal")
    assert stats["errors"] == {name: {"count": 0, "rate": 0} for name in classes}
    assert (stats["latency_ms"]["ttft"]["count"], stats["latency_ms"]["ttft"]["p50"]) == (0, None)
    assert stats["throughput"]["output_tokens_per_s"] is None
    assert stats["models"][0]["warm_up_ms"] == 250


def test_a_client_that_left_is_neither_an_error_nor_a_latency_sample(stats_of):
    stats = stats_of(finished_request(outcome=outcome) for outcome in ("ok", "ok", "timeout", "client_left"))
    assert stats["requests"] == {"total": 4, "ok": 2, "failed": 1, "client_left": 1}
    assert stats["error_rate"] == stats["errors"]["timeout"]["rate"] == 0.25
    assert stats["latency_ms"]["end_to_end"]["count"] == 2


def test_model_and_window_select_requests_by_their_end(stats_of):
    records = [
        finished_request(ago_s=500),
        finished_request(ago_s=500, prefill_s=490),
        finished_request(model_name="other"),
        finished_request(model_name=None, outcome="validation"),
    ]
    assert stats_of(records, window_s=300)["requests"]["total"] == 3
    assert stats_of(records, window_s=300, model_name="mill")["latency_ms"]["ttft"]["min"] == 490_000
    assert stats_of(records, window_s=300, until_unix=time.time() - 400)["latency_ms"]["ttft"]["max"] == 100


def test_the_workload_describes_the_same_requests(stats_of):
    sampled = SamplingParams(temperature=0.7, top_p=0.9)
    records = [
        finished_request(model_name="other", prompt_tokens=30, cached_tokens=16, concurrency=3, params=sampled),
        finished_request(model_name="other", prompt_tokens=10),
        finished_request(prompt_tokens=999),
    ]
    workload = stats_of(records, model_name="other")["workload"]
    assert (workload["prompt_tokens"]["mean"], workload["concurrency"]["max"]) == (20, 3)
    assert workload["cache_hit_rate"] == 0.4
    assert workload["samplers"] == {"greedy": 1, "temperature=0.7,top_p=0.9": 1}
    assert [(setup["weights"], setup["hardware"]) for setup in workload["setups"]] == [("F16", "Some processor")]


def test_the_list_of_samplers_is_bounded(stats_of):
    records = [finished_request(params=SamplingParams(temperature=1 + step)) for step in range(20)]
    samplers = stats_of(records)["workload"]["samplers"]
    assert (len(samplers), samplers["other"]) == (9, 12)


@pytest.mark.parametrize(("bound", "value"), [("MAX_REQUESTS", 3), ("MAX_GAPS", 35)])
def test_past_a_bound_the_figures_cover_the_newest_requests_and_say_so(stats_of, monkeypatch, bound, value):
    monkeypatch.setattr(figures, bound, value)
    records = [finished_request(ago_s=10 * age, gaps_s=[age / 1000] * 9) for age in range(1, 6)]
    stats = stats_of(records)
    assert stats["requests"]["ok"] == 5
    assert (stats["coverage"]["requests"], stats["coverage"]["complete"]) == (3, False)
    assert stats["coverage"]["start_unix"] == records[2].timeline.started_unix
    assert (stats["latency_ms"]["inter_token"]["count"], stats["latency_ms"]["inter_token"]["max"]) == (27, 3)


def test_a_million_gaps_give_numpy_s_percentiles(stats_of):
    gaps_s = np.random.default_rng(0).lognormal(-6, 1, (250, 4000))
    gaps = stats_of(finished_request(ago_s=100, gaps_s=row.tolist()) for row in gaps_s)["latency_ms"]["inter_token"]
    expected = np.percentile(gaps_s * 1000, [50, 95, 99], method="inverted_cdf")
    assert gaps["count"] == 1_000_000
    assert [gaps["p50"], gaps["p95"], gaps["p99"]] == pytest.approx(expected, abs=1e-3)
