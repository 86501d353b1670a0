import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.sampling.strategies import StrategySampler
from tokenmill.sampling.strategies.fsd import RepetitionModel
from tokenmill.types.strategy import STRATEGY_NAMES, Strategy

HISTORY = [1, 2, 3, 2, 4, 1, 2]
CURVE = [0.4, 0.25, 0.15, 0.1, 0.06, 0.04]
SAMPLES = 1500


def sampler(name, *, seed=0, temperature=1.0, history=(), banned=(), end=(), **parameters):
    return StrategySampler(
        Strategy(name, parameters),
        temperature=temperature,
        seed=seed,
        prompt_ids=list(history),
        banned_ids=frozenset(banned),
        end_ids=frozenset(end),
    )


def choose(sampler, probabilities, ids=None):
    count = sampler.num_candidates
    ids = np.array(range(len(probabilities)) if ids is None else ids, np.int32)[:count]
    return int(ids[sampler.choose(ids, np.log(np.array(probabilities, np.float32))[:count] + 7)])


def assert_sampled_in_proportion(tokens, weights):
    counts = Counter(tokens)
    assert set(counts) == set(weights)
    for token, weight in weights.items():
        share = weight / sum(weights.values())
        assert abs(counts[token] - share * len(tokens)) <= 4 * math.sqrt(len(tokens) * share * (1 - share))


@pytest.mark.parametrize(
    ("name", "parameters", "kept"),
    [
        ("greedy", {}, [0]),
        ("top_k", {"max_k": 3}, [0, 1, 2]),
        ("top_k", {"pool_size": 2}, [0, 1]),
        ("top_p", {"top_p": 0.7}, [0, 1, 2]),  # sums: 0.4, 0.65, 0.8
        ("top_p", {"top_p": 0.99, "max_k": 4}, [0, 1, 2, 3]),
        ("top_p", {"top_p": 0.1, "min_k": 2}, [0, 1]),
        ("top_p", {"top_p": 0.8, "pool_size": 3}, [0, 1]),  # the pool is renormalised: 0.5, 0.8125
        ("min_p", {"min_p": 0.2}, [0, 1, 2, 3]),  # at least 0.08
        ("tfs", {"z": 0.5}, [0, 1, 2]),  # curvature 5, 5, 1, 2 of 13; without the first: 0.385, 0.462, 0.615
        ("tfs", {"z": 0.4}, [0, 1]),
        ("typical", {"p": 0.5}, [1, 2]),  # entropy 1.525, so the order is 1, 2, 0; without the first: 0.15, 0.55
        ("typical", {"p": 0.6}, [1, 2, 0]),
        ("mirostat", {"tau": 1.5}, [0, 1, 2]),  # at most 3 bits, so at least 0.125
    ],
)
def test_first_token_follows_the_worked_distribution(name, parameters, kept):
    tokens = [choose(sampler(name, seed=seed, **parameters), CURVE) for seed in range(SAMPLES)]
    assert_sampled_in_proportion(tokens, {token: CURVE[token] for token in kept})


@pytest.mark.parametrize(("name", "kept"), [("top_k", 8), ("top_p", 8), ("min_p", 50), ("mirostat", 50), ("tfs", 46)])
def test_default_caps_on_a_flat_distribution(name, kept):
    one = sampler(name)
    assert {choose(one, [0.01] * 100) for _ in range(SAMPLES)} == set(range(kept))


def test_temperature_reshapes_the_distribution():
    one = sampler("top_k", temperature=0.5, max_k=3)
    assert_sampled_in_proportion([choose(one, CURVE) for _ in range(SAMPLES)], {i: CURVE[i] ** 2 for i in range(3)})


def test_mirostat_lowers_its_bound_after_a_surprising_token():
    # The bound starts at 2 bits, which admits the first two tokens. Token 0 then has 0.78 bits and token 1 has 1.26,
    # so the bound moves to 2.22 or to 1.74, and 1.74 is below the 1.89 bits that token 1 has in the pool.
    curve = [0.38, 0.27, 0.2, 0.15]
    pairs = set()
    for seed in range(200):
        one = sampler("mirostat", seed=seed, tau=1, eta=1)
        pairs.add((choose(one, curve), choose(one, curve)))
    assert pairs == {(0, 0), (0, 1), (1, 0)}


def test_fsd_worked_vector():
    model = RepetitionModel(HISTORY, 3, 0.9)
    assert [model.penalty(v) for v in (3, 4, 1, 5)] == pytest.approx([0.481429, 0.314286, 0.285714, 0], abs=1e-6)
    p, ids = [0.4, 0.3, 0.2, 0.1], [3, 4, 1, 5]
    assert choose(sampler("fsd", history=HISTORY), p, ids) == 5
    assert choose(sampler("fsd", history=HISTORY, k=3), p, ids) == 4
    assert choose(sampler("fsd", history=HISTORY, alpha=0), p, ids) == 3
    assert choose(sampler("fsd", history=[3]), p, ids) == 3  # too short a history for a penalty


def penalty_by_scanning(history, token, n, beta):
    if len(history) < max(n - 1, 1):
        return 0
    penalty, r = 0, 1
    for i in range(n - 1, -1, -1):
        context = history[len(history) - i :]
        successors = [history[at + i] for at in range(len(history) - i) if history[at : at + i] == context]
        if c := successors.count(token):
            penalty += r * beta * c / (len(successors) + 1) if i else r * c / len(successors)
            r *= 1 - beta
    return penalty


@given(st.lists(st.integers(0, 3), max_size=20), st.lists(st.integers(0, 3), max_size=20), st.integers(1, 5))
def test_incremental_counts_equal_a_scan_of_the_history(prompt, output, n):
    model = RepetitionModel(prompt, n, 0.7)
    for token in output:
        model.append(token)
    expected = [penalty_by_scanning(prompt + output, token, n, 0.7) for token in range(5)]
    assert [model.penalty(token) for token in range(5)] == pytest.approx(expected)


def test_fsd_counts_its_own_output():
    one = sampler("fsd", history=[8, 9])
    assert [choose(one, [0.35, 0.33, 0.32]) for _ in range(3)] == [0, 1, 2]


def test_random_fsd_is_half_top_p_and_half_fsd():
    p, ids = [0.4, 0.3, 0.2, 0.1], [3, 4, 1, 5]
    tokens = [choose(sampler("random_fsd", seed=seed, history=HISTORY, top_p=0.8), p, ids) for seed in range(SAMPLES)]
    assert_sampled_in_proportion(tokens, {3: 0.4, 4: 0.3, 1: 0.2, 5: 0.9})


def test_random_fsd_samples_for_ten_tokens_only():
    drawn_at = set()
    for seed in range(40):
        one = sampler("random_fsd", seed=seed, alpha=0)
        drawn_at |= {position for position in range(20) if choose(one, CURVE) != 0}
    assert drawn_at == set(range(10))


def test_end_tokens_are_bypassed_a_limited_number_of_times():
    one = sampler("top_k", temperature=0.01, end=[0, 1], eos_bypassing_max=2)
    assert [choose(one, CURVE) for _ in range(3)] == [2, 2, 0]
    assert choose(sampler("greedy", end=[0], eos_bypassing_max=2), CURVE) == 0


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_temperature_zero_takes_the_likeliest_allowed_token(name):
    one = sampler(name, temperature=0, history=[1, 1, 1], banned=[0])
    assert {choose(one, [0.4, 0.2, 0.2, 0.2]) for _ in range(30)} == {1}


@pytest.mark.filterwarnings("error")
@given(
    st.sampled_from(STRATEGY_NAMES),
    st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=60),
    st.sampled_from([0, 1e-9, 0.7, 1e9]),
)
def test_any_logits_give_a_candidate_and_the_seed_decides_which(name, logits, temperature):
    logits = np.array(sorted(logits, reverse=True), np.float32)
    ids = np.arange(len(logits), dtype=np.int32)
    first, second = (sampler(name, seed=5, temperature=temperature) for _ in range(2))
    for _ in range(3):
        assert 0 <= first.choose(ids, logits) == second.choose(ids, logits) < len(logits)
