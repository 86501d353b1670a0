from dataclasses import replace
from random import Random

import pytest

from support.load_tests import WORKLOAD, level, record, results, warnings
from tokenmill.bench.analysis.comparison import compare


def noisy(seed, slowness=1.0, count=30, **fields):
    random, records, now = Random(seed), [], 0.0
    for _ in range(count):
        records.append(
            record(now, slowness * random.uniform(0.1, 0.3), slowness * random.uniform(0.05, 0.15), **fields)
        )
        now = records[-1].ended_s
    return [level(records)]


def ratios(first, second):
    return {(each.key, each.statistic): each for each in compare(results(first), results(second), ("a", "b")).ratios}


def test_a_server_twice_as_slow_is_called_worse_by_that_ratio():
    for (key, _), each in ratios(noisy(1), noisy(1, slowness=2)).items():
        assert each.ratio == pytest.approx(0.5 if key.endswith("_per_s") else 2)
        assert each.low < each.ratio < each.high
        assert each.verdict == "worse"


def test_noise_alone_is_rarely_called_a_difference():
    verdicts = [each.verdict for seed in range(6) for each in ratios(noisy(seed), noisy(100 + seed)).values()]
    assert verdicts.count("no clear difference") >= 0.85 * len(verdicts)


def test_thin_samples_get_no_interval():
    found = ratios(noisy(1, count=8), noisy(2, count=8))
    assert found["ttft_s", "p95"].verdict == "too few samples"
    assert found["ttft_s", "p50"].low is not None


SERVER = {"weights": "Q8", "kv_cache": "F16", "probe_tokens": 61, "round_trip_s": 0.0002}


@pytest.mark.parametrize(
    ("code", "change"),
    [
        (None, {}),
        (None, {"seed": 2, "round_trip_s": 0.0006, "hardware": "another"}),
        ("requests", {"workload": replace(WORKLOAD, prefix_tokens=64)}),
        ("requests", {"workload": replace(WORKLOAD, protocol="completions")}),
        ("requests", {"workload": replace(WORKLOAD, think_time_s=1)}),
        ("requests", {"levels": noisy(2, input_tokens=100, cached_tokens=0)}),
        ("requests", {"levels": noisy(2, count=9, cached_tokens=0)}),
        ("model", {"model": "smaller"}),
        ("data_type", {"weights": "Q4"}),
        ("data_type", {"kv_cache": None}),
        ("tokenizer", {"probe_tokens": 55}),
        ("sampler", {"workload": replace(WORKLOAD, body={"temperature": 0})}),
        ("sampler", {"sampler": {"top_k": 40}}),
        ("output_lengths", {"levels": noisy(2, chunks=3, cached_tokens=0)}),
        ("cache_hits", {"levels": noisy(2, cached_tokens=100)}),
        ("round_trip", {"round_trip_s": 0.04}),
        ("levels", {"levels": [level([record()], users=3)]}),
    ],
)
def test_each_unlikeness_is_named(code, change):
    baseline = results(noisy(1, cached_tokens=0), **SERVER)
    other = results(**{"levels": noisy(2, cached_tokens=0), **SERVER, **change})
    assert list(warnings(compare(baseline, other, ("a", "b")))) == ([code] if code else [])
