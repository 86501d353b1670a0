"""Drawing tokens, against the reference backend, transformers' filters and worked values."""

import math
from fractions import Fraction

import numpy as np
import pytest

from support.graphs import REFERENCE, TARGETS, backend_for, batch_of, cpu, feed, load, new_graph

WITH_REFERENCE = ["reference", *TARGETS]


def sample(backend, logits, draws, num_candidates=0):
    """Each draw is (uniform, temperature, top_p, top_k, min_p, given token), on the same row of logits."""
    graph = new_graph()
    feed(graph, np.array([logits], np.float32))
    chunk = (np.zeros(len(draws)), 0, np.zeros(len(draws)))
    return load(backend, graph).run(batch_of([chunk], draws, num_candidates))


@pytest.mark.parametrize("target", WITH_REFERENCE)
@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "expected"),
    [
        (1, 1, 0, [0.1, 0.4, 0.2, 0.3]),
        (0.5, 1, 0, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1, 1, 2, [0, 4 / 7, 0, 3 / 7]),
        (1, 0.75, 0, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1, 0.75, 3, [0, 4 / 7, 0, 3 / 7]),  # top-p applies to what top-k leaves
        (1, 0, 0, [0, 1, 0, 0]),
        (0, 1, 0, [0, 1, 0, 0]),
        (1e-40, 1, 0, [0, 1, 0, 0]),
        (1e30, 1, 0, [0.25] * 4),
    ],
)
def test_even_draws_give_the_worked_distribution(target, temperature, top_p, top_k, expected):
    count = 1260 if target != "cuda" else math.lcm(*(Fraction(p).limit_denominator(30).denominator for p in expected))
    draws = [((i + 0.5) / count, temperature, top_p, top_k, 0, -1) for i in range(count)]
    tokens = sample(backend_for(target), np.log([0.1, 0.4, 0.2, 0.3]), draws).tokens
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / count, expected, atol=1e-9)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("vocabulary", "spread"), [(1, 1), (37, 0), (1001, 0.1), (50257, 4)])
def test_tokens_equal_the_reference(target, vocabulary, spread):
    random = np.random.default_rng(vocabulary)
    logits = np.round(random.standard_normal(vocabulary) * spread, 2)  # rounded, so that there are ties
    filters = [(t, p, k) for t in (0, 0.7, 1) for p in (0.31, 0.95, 1) for k in (0, 1, min(40, vocabulary))]
    filters = [(*each, 0) for each in filters] + [(*each, 0.3) for each in filters[9::2]] + [(1, 1, 0, 1)]
    draws = [(random.random(), *each, -1) for each in filters] + [(0, 0, 1, 0, 0, vocabulary - 1)]
    found, expected = (sample(each, logits, draws, min(50, vocabulary)) for each in (backend_for(target), REFERENCE))
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_array_equal(found.candidate_ids, expected.candidate_ids)
    np.testing.assert_array_equal(found.candidate_logits, expected.candidate_logits)
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-5)


@pytest.mark.parametrize(
    ("top_p", "top_k", "min_p"), [(0.9, 0, 0), (0.8, 20, 0), (1, 7, 0), (1, 0, 0.1), (0.9, 40, 0.2)]
)
def test_the_tokens_that_can_be_drawn_are_those_that_transformers_keeps(top_p, top_k, min_p):
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = np.random.default_rng(0).standard_normal(300).astype(np.float32) * 2
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 300)(None, torch.tensor(logits[None]) / 0.8))
    scores = MinPLogitsWarper(min_p)(None, scores)
    tokens = sample(cpu(), logits, [(i / 1500, 0.8, top_p, top_k, min_p, -1) for i in range(1500)]).tokens
    assert set(tokens) == set(np.flatnonzero(scores[0].isfinite()))


@pytest.mark.parametrize("target", WITH_REFERENCE)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_is_reported(target, poison):
    assert np.isnan(sample(backend_for(target), [0.5] * 40 + [poison], [(0.5, 1, 0.9, 5, 0, -1)], 3).logprobs).all()
