"""One Telemetry that covers several replicas."""

import pickle
import time
from contextlib import closing

import pytest

from support.monitors import Scrape
from support.server import wait_for
from support.telemetry import dispatch, finished_request, still_model
from tokenmill.config.settings import ServerSettings
from tokenmill.errors import InvalidRequestError
from tokenmill.telemetry import Telemetry, roster, uplink
from tokenmill.telemetry.reports import Scope
from tokenmill.types.observation import EngineSnapshot, Sample


@pytest.fixture
def monitor():
    with closing(Telemetry([], ServerSettings())) as telemetry:
        yield telemetry


def sample(end_unix, rate=0.0, **state):
    return Sample(
        model_name="mill", start_unix=end_unix - 1, end_unix=end_unix, snapshot=EngineSnapshot(**state),
        prompt_tokens_per_s=0.0, generation_tokens_per_s=rate,
    )  # fmt: skip


def scrape(monitor, replica=None):
    return Scrape(monitor.metrics(replica).decode())


def test_percentiles_come_from_the_merged_samples_or_from_one_replicas(monitor):
    monitor.receive(dispatch("quick", *(finished_request(prefill_s=0.1) for _ in range(97))))
    monitor.receive(dispatch("slow", *(finished_request(prefill_s=9) for _ in range(3))))

    def first_token(replica):
        ttft = monitor.reports.stats(Scope(replica=replica))["latency_ms"]["ttft"]
        return ttft["count"], ttft["p50"], ttft["p95"], ttft["p99"]

    assert first_token(None) == (100, 100, 100, 9000)  # the mean of the two p95s would be 4,550
    assert first_token("slow") == (3, 9000, 9000, 9000)
    slow = monitor.reports.stats(Scope(replica="slow"))
    assert (slow["replicas"], [model["replica"] for model in slow["models"]]) == (["quick", "slow"], ["slow"])
    listed = monitor.reports.requests(Scope(replica="slow"), "recent", None, 10)["requests"]
    assert [request["replica"] for request in listed] == ["slow"] * 3
    with pytest.raises(InvalidRequestError, match="replica must be"):
        monitor.reports.stats(Scope(replica="never"))

    assert scrape(monitor)("vllm:time_to_first_token_seconds_count", replica="quick") == 97
    assert scrape(monitor, "slow")("vllm:time_to_first_token_seconds_count") == 3


def test_a_series_adds_up_the_replicas_second_by_second(monitor):
    start = time.time() // 10 * 10 - 100
    for name, offset, queues in [("a", 0.1, [9, 0]), ("b", 0.2, [1, 8])]:
        states = [{"waiting": queue, "kv_usage": offset, "memory_bytes": {"weights": 50}} for queue in queues]
        monitor.receive(dispatch(name, *(sample(start + i + offset, 20, **state) for i, state in enumerate(states))))

    def series(**scope):
        (found,) = monitor.reports.series(Scope(**scope))["series"]
        keys = ("pending", "generation_tokens_per_s", "gpu_kv_cache_percent")
        return *(found["points"][key] for key in keys), found["memory_bytes"]["weights"]

    assert series(window_s=120) == ([10, 8], [40, 40], [15, 15], 100)
    assert series(window_s=1200) == ([10], [40], [15], 100)  # not 17, the sum of the two peaks
    assert series(window_s=120, replica="b") == ([1, 8], [20, 20], [20, 20], 50)


@pytest.mark.parametrize("how", ["forgotten", "silent"])
def test_a_lost_replica_leaves_the_gauges_and_keeps_its_counts_for_a_while(monitor, monkeypatch, how):
    monitor.receive(dispatch("lost", finished_request(), sample(time.time(), 20), running=3, generation_tokens_total=2))
    names = ("tokenmill_replica_up", "vllm:num_requests_running", "vllm:avg_generation_throughput_toks_per_s")
    assert [scrape(monitor)(name) for name in names] == [1, 3, 20]

    if how == "forgotten":
        monitor.forget("lost")
    else:
        monkeypatch.setattr(roster, "SILENCE_S", 0)
    assert [scrape(monitor)(name) for name in names] == [0, 0, 0]
    assert scrape(monitor)("vllm:generation_tokens_total") == 2

    monkeypatch.setattr(roster, "KEPT_S", 0)
    wait_for(lambda: b"lost" not in monitor.metrics(), "its series to go")
    stats = monitor.reports.stats(Scope(replica="lost"))
    assert (stats["models"], stats["requests"]["ok"]) == ([], 1)


def test_a_request_that_no_replica_took_counts_too(monitor):
    monitor.record(finished_request(outcome="overload"))
    assert scrape(monitor)("tokenmill_request_errors_total", error_class="overload") == 1
    assert monitor.reports.stats(Scope())["errors"]["overload"]["count"] == 1


def test_a_second_that_only_some_replicas_have_reported_is_no_dip(monitor):
    second = time.time() // 1 + 1
    monitor.receive(dispatch("a", sample(second + 0.1, 20), sample(second + 1.1, 20)))
    monitor.receive(dispatch("b", sample(second + 0.1, 20)))
    (found,) = monitor.reports.series(Scope(window_s=60, until_unix=second + 1.15))["series"]
    assert found["points"]["generation_tokens_per_s"] == [40]


@pytest.mark.parametrize("busy", ["a", "b"])
def test_one_replicas_growing_queue_is_diagnosed_whichever_reported_last(monitor, busy):
    for name, end_unix in [("a", time.time() - 0.2), ("b", time.time() - 0.1)]:
        monitor.receive(dispatch(name, sample(end_unix, waiting=9 * (name == busy))))
    (finding,) = monitor.reports.stats(Scope())["diagnosis"]
    assert finding["evidence"] == "Pending requests rose from 0 to 9."


def test_an_uplink_delivers_samples_and_every_record_and_its_last_counts(monitor):
    model = still_model()
    with closing(uplink.Uplink("far", [model], lambda news: monitor.receive(pickle.loads(pickle.dumps(news))))) as link:
        wait_for(lambda: monitor.reports.series(Scope())["series"], "a sample")
        for _ in range(10):
            link.record(finished_request())
        wait_for(lambda: monitor.reports.stats(Scope(replica="far"))["requests"]["total"] == 10, "the records")
        model.state = EngineSnapshot(generation_tokens_total=7)
    assert scrape(monitor)("vllm:generation_tokens_total") == 7
    assert monitor.reports.stats(Scope())["requests"]["total"] == 10
