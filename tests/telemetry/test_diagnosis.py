"""Each condition's borders, on made-up history. tests/server/test_monitoring_live.py provokes them for real."""

import time
from contextlib import closing

import pytest

from support.telemetry import finished_request, still_model
from tokenmill.telemetry.documents import request_document
from tokenmill.telemetry.history import History
from tokenmill.telemetry.reports import Reports, Scope
from tokenmill.telemetry.sampler import Sampler


def findings(samples=({},), requests=()):
    """The diagnosis of a minute whose samples differ from idle ones as given."""
    models = [still_model(), still_model("bystander")]
    _, idle = Sampler(models[0]).take()
    with closing(History(None, 7, [model.info for model in models])) as history:
        for index, sample in enumerate(samples):
            end_unix = time.time() - 50 + 45 * index / max(1, len(samples) - 1)
            history.add("samples", idle | sample | {"start_unix": end_unix - 1, "end_unix": end_unix})
        for request in requests:
            history.add("requests", request_document(finished_request(**request)) | {"gaps_ms": b""})
        found = Reports(history, models).stats(Scope(window_s=60))["diagnosis"]
    assert all(finding["model_name"] == "mill" for finding in found)
    return {finding["condition"]: f"{finding['title']}. {finding['evidence']} {finding['advice']}" for finding in found}


@pytest.mark.parametrize(
    ("samples", "requests", "expected"),
    [
        ([{"preemptions": 3}], [], {"cache_full": ["3 times", "--kv-cache-tokens above 4,096", "--swap-tokens"]}),
        (
            [{"gpu_kv_cache_percent": 95, "running": 2, "pending": 1}],
            [{"queue_s": 4}],
            {"cache_full": ["95% full"], "queue_growing": ["--kv-cache-tokens"]},
        ),
        ([{"preemptions": 1, "swap_outs": 1}], [], {"cache_full": [], "swapping": ["once.", "--max-concurrent"]}),
        (
            [{"running": 4, "pending": pending} for pending in (0, 1, 3, 6)],
            [],
            {"queue_growing": ["is growing", "from 1 to 6", "--max-concurrent above 4"]},
        ),
        ([{"running": 4}], [{"outcome": "overload"}], {"queue_growing": ["1 request", "--max-queue above 8"]}),
        (
            [{"prefill_seconds": 3, "decode_seconds": 1}],
            [{"prompt_tokens": 1000, "cached_tokens": 100}],
            {"long_prompts": ["75%", "900 new tokens", "10%", "--max-context"]},
        ),
        (
            [{}],
            [{"gaps_s": [0.01] * 499, "finish_reason": "length"}],
            {"long_answers": ["500", "1 of 1", "max_tokens"]},
        ),
        (
            [{"decode_seconds": 1, "decode_bytes": 8 * 10**9}],
            [],
            {"bandwidth_limit": ["8.0 GB/s", "10.0 GB/s", "--weights Q4"]},
        ),
        ([{}], [{"receive_s": 3}], {"outside_the_engine": ["96%"]}),
        ([{}], [{"outcome": "timeout"}, {}], {"requests_failing": ["1 timed out", "--queue-timeout"]}),
    ],
)
def test_a_condition_comes_with_its_evidence_and_its_setting(samples, requests, expected):
    found = findings(samples, requests)
    assert list(found) == list(expected)
    for condition, phrases in expected.items():
        assert [phrase for phrase in phrases if phrase not in found[condition]] == []


@pytest.mark.parametrize(
    ("samples", "requests"),
    [
        pytest.param([], [], id="nothing yet"),
        pytest.param([{"running": 2, "prefill_seconds": 0.9, "decode_seconds": 0.1}], [{}], id="short requests"),
        pytest.param([{"gpu_kv_cache_percent": 99, "running": 2}], [{}], id="a full cache that nobody waits for"),
        pytest.param([{"running": 4, "pending": n} for n in (6, 3, 1, 0)], [{}], id="a queue that drains"),
        pytest.param([{"prefill_seconds": 1}], [{"prompt_tokens": 1000, "cached_tokens": 992}], id="cached prompts"),
        pytest.param([{"decode_seconds": 1, "decode_bytes": 4 * 10**9}], [{}], id="decode bound by arithmetic"),
        pytest.param([{}], [{"outcome": "validation", "receive_s": 3}], id="a client's mistake"),
    ],
)
def test_a_healthy_model_gets_no_finding(samples, requests):
    assert findings(samples, requests) == {}
