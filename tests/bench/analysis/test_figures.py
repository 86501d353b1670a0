from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.load_tests import WORKLOAD, level, record, warnings
from tokenmill.bench.results import ClientLoad
from tokenmill.stats import summarize

approx = pytest.approx


def test_every_definition_on_two_unequal_users():
    got = level([record(0, 0.5, 0.25, 5, user=0), record(0, 1.0, 0.5, 7, user=1)], users=2)
    assert (got.ttft_s.min, got.ttft_s.max, got.ttft_s.mean) == (0.5, 1.0, 0.75)
    assert (got.total_s.min, got.total_s.max) == (1.5, 4.0)
    assert got.latency_s.mean == 2.0
    assert got.itl_s == summarize([0.25] * 4 + [0.5] * 6)
    assert (got.user_tokens_per_s.min, got.user_tokens_per_s.max) == (7 / 3, 5.0)
    assert got.system_tokens_per_s == 12 / 2.0
    assert got.output_tokens_per_s == 12 / 4.0
    assert (got.mean_in_flight, got.peak_in_flight) == (5.5 / 4, 2)
    assert got.errors == {"validation": 0, "overload": 0, "timeout": 0, "internal": 0}
    assert got.ttft_s.unreliable == ("p95", "p99")
    assert not got.warnings


@pytest.mark.parametrize("waves", [1, 2, 7])
def test_system_throughput_is_per_wave(waves):
    records = [record(2 * wave, 1, 0.25, 5, user=user) for wave in range(waves) for user in range(4)]
    got = level(records, users=4)
    assert (got.system_tokens_per_s, got.output_tokens_per_s) == (20, 10)
    assert got.steady_tokens_per_s == (10 if waves > 1 else None)


def test_only_system_throughput_flatters_a_server_that_queues():
    one_at_a_time = level([record(0, 0.25 + 1.25 * user, 0.25, 5, user=user) for user in range(4)], users=4)
    assert (one_at_a_time.system_tokens_per_s, one_at_a_time.output_tokens_per_s) == (20, 4)


def test_one_token_answers_are_left_out_of_latency_and_said_so():
    alone = level([record(chunks=1)])
    assert (alone.latency_s.count, alone.user_tokens_per_s.mean, alone.system_tokens_per_s) == (0, None, None)
    assert alone.output_tokens_per_s == 10
    assert "no latency to divide by" in warnings(alone)["single_chunk"]
    mixed = level([record(chunks=1), record(1, gap=0.25)])
    assert (mixed.latency_s.mean, mixed.system_tokens_per_s, mixed.ttft_s.count) == approx((1, 5, 2))


def test_failures_enter_no_latency_figure_and_bring_no_tokens():
    good = record(0, 1, 0.25, 5)
    got = level([good, record(0, 0.001, 0.001, 3, user=1, error="internal", error_message="boom")], users=2)
    alone = level([good])
    for key in ("ttft_s", "total_s", "latency_s", "itl_s", "system_tokens_per_s", "output_tokens_per_s"):
        assert getattr(got, key) == getattr(alone, key)
    assert "1 × internal: boom" in warnings(got)["failures"]


def test_unknown_counts_are_not_guessed_from_chunks():
    unknown = level([record(output_tokens=None, asked_output_tokens=20, finish_reason="stop")])
    assert (unknown.output_tokens_per_s, unknown.user_tokens_per_s.count, unknown.ttft_s.count) == (None, 0, 1)
    assert "unknown" in warnings(unknown)["no_usage"]
    at_limit = level([record(output_tokens=None, asked_output_tokens=20, finish_reason="length")])
    assert at_limit.output_tokens_per_s == 40
    assert "length limit" in warnings(at_limit)["no_usage"]


@given(st.lists(st.tuples(st.floats(0, 20), st.floats(0.001, 3), st.floats(0, 1), st.integers(0, 9)), min_size=1))
def test_peak_throughput_is_never_below_the_mean(requests):
    got = level([record(*request, output_tokens=4 * request[3] + 1) for request in sorted(requests)])
    assert got.peak_tokens_per_s >= got.output_tokens_per_s * (1 - 1e-9)


def test_a_backlog_in_the_client_shows():
    # Ten a second are due, one may be in flight, and each takes half a second.
    records = [record(0.5 * n, 0.25, 0.25, 2, user=None, due=0.1 * n) for n in range(21)]
    got = level(records, rate=10, workload=replace(WORKLOAD, max_in_flight=1))
    assert (got.ttft_s.max, got.sent_per_s, got.peak_in_flight) == (0.25, 2, 1)
    assert (got.client_wait_s.max, got.ttft_from_due_s.max, got.total_from_due_s.max) == approx((8, 8.25, 8.5))
    assert "--max-in-flight 1" in warnings(got)["client_backlog"]
    assert got.saturated


def test_the_steady_window_leaves_out_the_ramps():
    # One answer of 100 tokens starts each second and takes ten, so the server sustains 100 tokens a second.
    got = level([record(n, 0.05, 0.1, 100, user=None) for n in range(25)], rate=1)
    assert got.steady_tokens_per_s == approx(100, rel=0.01)
    assert got.output_tokens_per_s == approx(2500 / 33.95)
    assert not got.saturated


def test_a_level_that_is_all_ramp_has_no_steady_figure_and_is_not_saturated():
    got = level([record(n, 0.05, 0.1, 200, user=None) for n in range(12)], rate=1)
    assert (got.steady_tokens_per_s, got.saturated) == (None, False)
    assert "understates" in warnings(got)["saturation"]


def test_climbing_waits_and_open_requests_mean_saturation():
    got = level([record(n, 0.1 + 0.5 * n, 0.1, 15, user=None) for n in range(30)], rate=1)
    assert got.saturated
    assert "Saturated" in warnings(got)["saturation"]


@pytest.mark.parametrize(
    ("lags_s", "cpu_share", "tainted"),
    [
        ([0.001] * 100, 0.3, None),
        ([0.02] * 100, 0.3, "taints inter-token latency."),
        ([0.001] * 99 + [0.7], 0.3, "taints time to first token, inter-token latency, total duration."),
        ([0.001] * 100, 0.97, "taints throughput."),
    ],
)
def test_own_lag_is_held_against_each_figure(lags_s, cpu_share, tainted):
    got = level([record(0, 1, 0.05)], client=ClientLoad(lag_s=summarize(lags_s), cpu_share=cpu_share))
    assert tainted in warnings(got)["client_lag"] if tainted else not got.warnings


@pytest.mark.parametrize(("users", "warns"), [(1, False), (2, True)])
def test_waking_a_kernel_tick_late_is_not_the_lag_of_a_tester_with_one_stream(users, warns):
    client = ClientLoad(lag_s=summarize([0.001] * 90 + [0.004] * 10), cpu_share=0.03)
    got = level([record(0, 0.1, 0.009, user=user) for user in range(users)], users, client=client)
    assert ("client_lag" in warnings(got)) == warns


def test_an_answer_that_the_model_did_not_write_is_pointed_out():
    nothing = record(chunks=1, input_tokens=0, output_tokens=0, stages_s={"hybrid_query_search": 0.1})
    got = level([nothing, record(1, stages_s=nothing.stages_s)])
    assert "1 of 2 questions" in warnings(got)["found_nothing"]
    assert level([nothing]).output_tokens_per_s == 0
