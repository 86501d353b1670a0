"""Whole runs against the scripted server. Times are held to the server's own record, never to the wall clock."""

import asyncio
import json
import socket
import time
from itertools import pairwise
from random import Random
from statistics import fmean, stdev

import pytest

from support.load_tests import load_test, warnings
from support.scripted_server import scripted_server
from tokenmill.bench.client.protocols import PROTOCOLS
from tokenmill.bench.client.session import Session
from tokenmill.bench.client.target import ServerError, Target
from tokenmill.bench.load.level import LevelPlan, arrival_times
from tokenmill.bench.workload.prompt import Prompt
from tokenmill.bench.workload.synthetic import SyntheticPrompts

ROUNDING_S = 2e-6


@pytest.mark.parametrize("protocol", ["chat", "completions", "inferflow"])
def test_each_recorded_time_lies_where_the_servers_own_record_puts_it(protocol):
    with scripted_server(ttft_s=0.05, gap_s=0.01) as server:
        (level,) = load_test(server.url, protocol=protocol, requests=3).levels
    # Both clocks are one, but for the level's origin. Some origin must put every cause before its effect.
    pairs = list(zip(level.raw_requests, server.load, strict=True))
    latest = min(served.received - record.sent_s for record, served in pairs)
    earliest = max(
        sent - arrived for record, served in pairs for sent, arrived in zip(served.chunks, record.chunks_s, strict=True)
    )
    assert earliest <= latest + ROUNDING_S
    # The role comes at once and the first text after the delay.
    assert level.ttft_s.min >= min(served.chunks[0] - served.received for served in server.load) - ROUNDING_S >= 0.049
    assert level.total_s.min >= 0.119
    assert level.itl_s.count == 3 * 7


def test_tokens_are_counted_from_usage_not_from_chunks():
    with scripted_server(tokens_per_chunk=4, line_end="\r\n", delta_key="reasoning_content") as server:
        (level,) = load_test(server.url, output_tokens="40").levels
    assert (level.output_tokens.mean, level.itl_s.count) == (40, 2 * 9)
    assert level.output_tokens_per_s == pytest.approx(80 / level.duration_s)
    assert "4.0 tokens" in warnings(level)["batched_chunks"]


def test_failures_are_counted_by_class_and_never_timed():
    faults = [None, "error_event", "reset", "garbage", "unfinished", 500, 429, 400, 504, None]
    with scripted_server(fault=faults.__getitem__) as server:
        (level,) = load_test(server.url, requests=len(faults)).levels
    assert level.errors == {"validation": 1, "overload": 1, "timeout": 1, "internal": 5}
    assert (level.requests, level.ttft_s.count, level.itl_s.count) == (10, 2, 14)
    causes = ["inside the stream: it broke", "middle of the stream", "malformed event", "before the answer's end"]
    for record, cause in zip(level.raw_requests[1:], causes, strict=False):
        assert (record.status, cause in record.error_message) == (200, True)


def test_a_stream_that_hangs_times_out():
    async def send(url):
        session = Session(Target(url), PROTOCOLS["inferflow"], timeout_s=0.1)
        return await session.send(Prompt("Hi", output_tokens=8))

    with scripted_server(fault=lambda number: "hang") as server:
        assert asyncio.run(send(server.url)).error == "timeout"


def test_a_sweep_stops_when_everything_fails():
    with scripted_server(fault=lambda number: 503) as server:
        results = load_test(server.url, users=())
    assert (results.status, results.ended_because) == ("failed", "most requests failed at 1 user")


def test_a_server_that_drops_used_connections_shows_no_failures():
    with scripted_server(keeps_alive=False) as server:
        (level,) = load_test(server.url, users=(2,), requests=6).levels
    assert (level.failures, len(server.load)) == (0, 6)


def test_no_level_user_or_later_run_replays_a_prompt():
    with scripted_server() as server:
        runs = [load_test(server.url, users=(1, 4, 16), requests=16, warm_up=2) for _ in range(2)]
        assert len({json.dumps(served.body) for served in server.load}) == len(server.load) == 2 * (2 + 3 * 16)
        (replay,) = load_test(server.url, seed=runs[0].seed).levels
    assert [(level.requests, level.cache_hit_rate) for run in runs for level in run.levels] == [(16, 0)] * 6
    assert replay.cache_hit_rate == 127 / 128
    assert "--seed" in warnings(replay)["cache"]


def test_a_short_prompt_file_warns_when_it_repeats(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    with scripted_server() as server:
        first, second = load_test(server.url, users=(1, 2), prompts=path).levels
    assert {served.body["messages"][0]["content"] for served in server.load[:3]} == {"one", "two", "three"}
    assert "ignore_eos" not in server.load[0].body
    assert "cache" not in warnings(first)
    assert "1 of 2 prompts" in warnings(second)["cache"]


def test_requests_held_back_by_a_cap_are_timed_from_when_they_were_due():
    with scripted_server(ttft_s=0.05) as server:
        (level,) = load_test(server.url, rates=(100,), arrivals="even", max_in_flight=1, requests=10).levels
    assert [record.due_s for record in level.raw_requests] == pytest.approx(
        [n / 100 for n in range(10)], abs=ROUNDING_S
    )
    assert level.peak_in_flight == 1
    assert level.ttft_from_due_s.max >= 10 * 0.05 - 0.09


def test_256_streams_are_really_open_at_once():
    with scripted_server(gather=256) as server:  # which answers nobody until all have come
        (level,) = load_test(server.url, users=(256,), requests=16).levels
    assert (level.peak_in_flight, level.requests, level.failures) == (256, 256, 0)
    assert "requests_raised" in warnings(level)


def test_a_stall_in_the_load_tester_is_noticed(monkeypatch):
    real = SyntheticPrompts.next

    def stalling(self):
        time.sleep(0.1)
        return real(self)

    monkeypatch.setattr(SyntheticPrompts, "next", stalling)
    with scripted_server(ttft_s=0.03) as server:
        (level,) = load_test(server.url).levels
    assert level.client.lag_s.max >= 0.089


def test_a_duration_is_honoured():
    with scripted_server(gap_s=0) as server:
        started = time.perf_counter()
        (level,) = load_test(server.url, duration_s=0.5).levels
        assert time.perf_counter() - started >= 0.5
    assert (level.ended_by, level.requests) == ("duration", len(server.load))


def test_a_user_thinks_between_requests():
    with scripted_server() as server:
        (level,) = load_test(server.url, requests=3, think_time_s=0.05).levels
    pauses = [later.sent_s - earlier.ended_s for earlier, later in pairwise(level.raw_requests)]
    assert min(pauses) >= 0.049


def test_arrivals_have_no_hidden_cap_and_the_asked_distribution():
    even = list(arrival_times(LevelPlan(rate_per_s=100, duration_s=300, poisson=False), Random(1)))
    assert (len(even), even[-1]) == (30_000, 299.99)
    gaps = [b - a for a, b in pairwise(arrival_times(LevelPlan(rate_per_s=10, requests=20_000), Random(1)))]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((0.1, 0.1), rel=0.03)


def test_lengths_that_are_not_as_asked_are_reported():
    with scripted_server(most_tokens=6) as server:
        (level,) = load_test(server.url, input_tokens="8", output_tokens="500").levels
    assert (level.input_tokens.mean, level.output_tokens.mean) == (12, 6)
    assert "12 tokens on average instead of 8" in warnings(level)["input_lengths"]
    assert "6 tokens on average instead of 500" in warnings(level)["output_lengths"]


def test_a_strict_server_gets_only_the_fields_it_takes():
    with scripted_server(refused_fields=("ignore_eos", "stream_options", "max_tokens")) as server:
        (level,) = load_test(server.url, extra_body={"temperature": 0}).levels
    assert server.load[0].body.keys() == {"model", "messages", "stream", "max_completion_tokens", "temperature"}
    assert "`usage`" in warnings(level)["no_usage"]


def test_inferflow_has_unknown_counts_and_errors_behind_a_200():
    with scripted_server(fault=[None, "busy"].__getitem__) as server:
        (level,) = load_test(f"{server.url}/v1", protocol="inferflow").levels
    assert (level.errors["overload"], level.output_tokens_per_s, level.ttft_s.count) == (1, None, 1)
    assert level.raw_requests[0].output_chars == 32
    assert "unknown" in warnings(level)["no_usage"]


@pytest.mark.parametrize(
    ("script", "settings", "words"),
    [
        ({"api_key": "right"}, {}, "needs an API key"),
        ({"api_key": "right"}, {"api_key": "sk-wrong-key"}, "refused the API key"),
        ({"api_key": "right"}, {"api_key": "sk-wrong-key", "protocol": "inferflow"}, "refused the API key"),
        ({}, {"model": "other"}, "Unknown model 'other': the server has scripted"),
        ({"refused_fields": ("top_a",)}, {"extra_body": {"top_a": 1}}, "Unsupported parameter: top_a"),
        ({"pages": {"/v1/models": "nonsense"}}, {}, "Check the URL, --protocol and --model"),
    ],
)
def test_a_run_that_cannot_start_names_the_cause(script, settings, words):
    with scripted_server(**script) as server, pytest.raises(ServerError, match=words) as caught:
        load_test(server.url, **settings)
    assert "sk-wrong-key" not in str(caught.value)


def test_a_dead_url_names_the_cause():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # but not listening
        with pytest.raises(ServerError, match="connection refused"):
            load_test(f"127.0.0.1:{ours.getsockname()[1]}")


def test_a_stats_page_of_another_shape_is_ignored():
    pages = {"/stats": {"models": [{"model_name": "scripted", "threads": "many"}], "window": []}}
    with scripted_server(pages=pages) as server:
        (level,) = load_test(server.url).levels
    assert (level.server_view, level.failures) == (None, 0)
