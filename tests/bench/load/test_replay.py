from random import Random

import pytest

from support.load_tests import level, load_test, record, results, warnings, write_trace
from support.scripted_server import scripted_server
from tokenmill.bench.analysis.answer import answer
from tokenmill.bench.analysis.objective import Objective
from tokenmill.bench.load.search import next_speed

OBJECTIVE = Objective.parse("ttft.max<1s")


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "a.jsonl", (200, 90, 7, [0, 2]), (0, 40, 5, [0]), (80, 80, 6, [0, 1]))


@pytest.mark.parametrize("protocol", ["chat", "completions"])
def test_each_request_goes_at_its_time_with_its_lengths_and_prefix(trace, protocol):
    with scripted_server() as server:
        run = load_test(server.url, trace=trace, speeds=(1.0, 4.0), protocol=protocol)
    assert [(served.prompt_tokens, served.body["max_tokens"]) for served in server.load] == [
        (40, 5),
        (80, 6),
        (90, 7),
    ] * 2
    assert all(served.body["ignore_eos"] for served in server.load)
    for each in run.levels:
        expected_s = [0, 0.08 / each.speed, 0.2 / each.speed]
        assert [request.due_s for request in each.raw_requests] == pytest.approx(expected_s, abs=0.002)
        assert [request.trace_line for request in each.raw_requests] == [2, 3, 1]
    assert [each.label for each in run.levels] == ["1× traffic", "4× traffic"]
    _, second, third, _, again, _ = (
        served.body.get("prompt") or served.body["messages"][0]["content"].split() for served in server.load
    )
    shared = 64 - (server.load[1].prompt_tokens - len(second))
    assert (run.workload.trace.block_tokens, second[:shared]) == (64, third[:shared])
    assert second[shared:] != third[shared : len(second)]
    assert second[:10] != again[:10]


def test_a_duration_ends_a_replay_and_a_failure_names_its_line(trace):
    with scripted_server(fault=lambda number: 500 if number == 1 else None) as server:
        (only,) = load_test(server.url, trace=trace, duration_s=0.1).levels
    assert (only.speed, only.requests) == (1, 2)
    assert "line 3 of the trace" in warnings(only)["failures"]


def test_users_take_a_traces_lengths_in_the_files_order(trace):
    with scripted_server() as server:
        load_test(server.url, trace=trace, users=(1,), requests=4)
    assert [served.prompt_tokens for served in server.load] == [90, 40, 80, 90]
    assert server.load[0].body != server.load[3].body


def search(capacity, span_s=10_000.0, objective=OBJECTIVE):
    """Runs the search on a server that keeps the objective up to the speed `capacity`."""
    ran = []
    while not isinstance(speed := next_speed(ran, objective), str):
        ttft = 0.1 if speed <= capacity else 5.0
        ran.append(level([record(at, ttft, user=None) for at in (0, 0, span_s / speed)], speed=speed))
        ran[-1].slo = objective.judge(ran[-1])
    return answer(objective, results(sorted(ran, key=lambda each: each.load))), speed


@pytest.mark.parametrize("capacity", [1, 2, *(2 ** Random(seed).uniform(-4, 9) for seed in range(8))])
def test_the_search_finds_how_many_times_the_traffic_fits(capacity):
    found, reason = search(capacity)
    assert capacity / 1.05 <= found.speed <= capacity
    assert found.headline.startswith(f"{found.speed:g}× the trace's traffic meets ttft.max<1s")
    assert reason == "the search found the limit"


def test_the_search_ends_where_speed_no_longer_matters():
    assert search(0)[1] == "even 0.0625× traffic misses the objective"
    assert "would not ease" in search(0, span_s=0)[1]
    assert "too few samples" in search(9, objective=Objective.parse("ttft.p99<1s"))[1]
    found, reason = search(1e9, span_s=1)
    assert (found.headline[:8], "all at once" in reason) == ("At least", True)
