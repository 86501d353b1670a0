import pytest

from support.load_tests import level, record, results
from tokenmill.bench.analysis.answer import answer
from tokenmill.bench.analysis.objective import Objective
from tokenmill.bench.load.search import next_in_search, next_in_sweep
from tokenmill.errors import SettingsError


def mix(fast=0, slow=0, failed=0):
    """One request a second; a slow one waits 0.5 s for its first token."""
    kinds = [{"ttft": 0.125}] * fast + [{"ttft": 0.5}] * slow + [{"error": "overload"}] * failed
    return level([record(n, gap=0.125, **kind) for n, kind in enumerate(kinds)])


@pytest.mark.parametrize(
    ("text", "requests", "outcome"),
    [
        ("ttft.p95<200ms", {"fast": 20}, "met"),
        ("ttft.p95<200ms", {"fast": 19, "slow": 1}, "met"),
        ("ttft.p95<200ms", {"fast": 18, "slow": 2}, "missed"),
        ("ttft.p95<200ms", {"fast": 18, "slow": 1, "failed": 1}, "missed"),
        ("ttft.p95<200ms", {"fast": 19}, "undecided"),
        ("ttft.p95<200ms", {"fast": 5, "slow": 1}, "undecided"),
        ("ttft.p95<200ms", {"fast": 5, "slow": 2}, "missed"),
        ("ttft.p95<200ms", {"failed": 3}, "missed"),
        ("ttft.p99<200ms", {"fast": 99}, "undecided"),
        ("ttft.p99<200ms", {"fast": 100}, "met"),
        ("ttft.p50<125ms", {"fast": 2}, "missed"),
        ("ttft_s.p50 <= 0.125", {"fast": 2}, "met"),
        ("itl.p95<200ms", {"fast": 5}, "met"),
        ("itl.p95<200ms", {"fast": 18, "failed": 2}, "missed"),
        ("user_tokens_per_s.p95>5", {"fast": 18, "failed": 2}, "missed"),
        ("user_tokens_per_s.p5>5", {"fast": 20}, "met"),
        ("user_tokens_per_s.p5>5", {"fast": 19}, "undecided"),
        ("latency.mean<1s,total.max<1s", {"fast": 20}, "met"),
        ("latency.mean<1s", {"fast": 20, "failed": 1}, "missed"),
        ("latency.mean<1s,errors<5%", {"fast": 20, "failed": 1}, "met"),
        ("errors.overload<1", {"fast": 20, "failed": 1}, "missed"),
        ("system_tokens_per_s>9,output_tokens_per_s>5,requests>=20,users<2", {"fast": 20}, "met"),
        ("output_tokens_per_s>9", {"fast": 20}, "missed"),
    ],
)
def test_verdicts(text, requests, outcome):
    assert Objective.parse(text).judge(mix(**requests)).outcome == outcome


def test_goodput_counts_only_requests_that_keep_every_limit():
    got = mix(fast=6, slow=2, failed=2)
    verdict = Objective.parse("ttft.p95<200ms,itl.p95<200ms").judge(got)
    assert (verdict.good_requests, verdict.goodput_tokens_per_s) == (6, 30 / got.duration_s)


def test_waiting_in_the_client_counts_against_the_objective():
    got = level([record(n + 1, user=None, due=n) for n in range(20)], rate=1)
    assert Objective.parse("ttft.p95<1s").judge(got).outcome == "missed"


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("", "like ttft.p95<2s"),
        ("ttft.p95", "like ttft.p95<2s"),
        ("speed.p95<2", "one of ttft_s"),
        ("ttft<2s", "name a statistic"),
        ("ttft.p100<2s", "name a statistic"),
        ("ttft.p0<2s", "name a statistic"),
        ("ttft.p95<2kg", "unit"),
        ("output_tokens_per_s.p50>1", "no statistics"),
        ("errors.other<1", "validation"),
    ],
)
def test_a_wrong_objective_says_what_is_accepted(text, hint):
    with pytest.raises(SettingsError, match=hint):
        Objective.parse(text)


def simulated(users, slots):
    """Past its slots the server gets no faster, and everyone waits."""
    ttft = 0.125 if users <= slots else 0.125 + 0.625 * (users / slots - 1) + 0.25
    return level([record((n // users) * (ttft + 0.5), ttft, 0.125, user=n % users) for n in range(20 * users)], users)


def run(choose, slots, objective=None):
    levels = []
    while not isinstance(users := choose(levels), str):
        levels.append(simulated(users, slots))
        levels[-1].slo = objective and objective.judge(levels[-1])
    return levels, users


def test_a_sweep_doubles_until_throughput_stops_rising():
    levels, reason = run(lambda levels: next_in_sweep(levels, 1024), slots=4)
    assert [each.users for each in levels] == [1, 2, 4, 8, 16]
    assert "throughput" in reason
    levels, reason = run(lambda levels: next_in_sweep(levels, 5), slots=100)
    assert [each.users for each in levels] == [1, 2, 4, 5]
    assert "--max-users" in reason


@pytest.mark.parametrize(
    ("text", "slots", "most"),
    [
        *(("ttft.p95<200ms", slots, slots) for slots in (1, 2, 5, 13, 16)),
        ("ttft.p95<200ms,output_tokens_per_s>70", 11, 11),  # 8 users are too few and 16 too many
        ("ttft.p95<100ms", 4, None),
        ("output_tokens_per_s>1000", 4, None),
    ],
)
def test_the_search_finds_the_most_users(text, slots, most):
    objective = Objective.parse(text)
    levels, _ = run(lambda levels: next_in_search(levels, objective, 1024), slots, objective)
    found = answer(objective, results(sorted(levels, key=lambda each: each.users), hardware="a chip"))
    assert (found.met, found.users) == (most is not None, most)
    assert "on a chip" in found.headline
    assert found.limited_by.startswith(f"Limited by {text.partition(',')[0]}")
    assert most is None or f"at {most + 1} users" in found.limited_by
