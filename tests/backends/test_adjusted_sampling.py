"""Bias, penalties and masks, against worked values and the reference backend."""

from dataclasses import replace

import numpy as np
import pytest

from support.graphs import REFERENCE, TARGETS, backend_for, batch_of, feed, load, new_graph
from tokenmill.ops.batch import ADJUSTMENT, NO_TOKEN, mask_words

WITH_REFERENCE = ["reference", *TARGETS]
GREEDY = (0, 0, 1, 0, 0, -1)


def sample(backend, logits, draws, adjustments=(), allowed=None, count=0):
    """`allowed` has the tokens that each masked output may take; `count` is of candidates, and of top tokens."""
    graph = new_graph()
    feed(graph, np.array([logits], np.float32))
    bits = np.zeros((len(allowed or {}), 32 * mask_words(len(logits))), np.uint8)
    for row, tokens in zip(bits, (allowed or {}).values(), strict=True):
        row[list(tokens)] = 1
    batch = replace(
        batch_of([(np.zeros(len(draws)), 0, np.zeros(len(draws)))], draws, count),
        num_top=count,
        adjustments=np.array(list(adjustments), ADJUSTMENT),
        masked_outputs=np.array(list(allowed or {}), np.int32),
        masks=np.packbits(bits, axis=1, bitorder="little").view(np.uint32),
    )
    return load(backend, graph).run(batch)


@pytest.mark.parametrize("target", WITH_REFERENCE)
def test_changes_decide_the_token_and_leave_log_probabilities_alone(target):
    logits = np.array([2, -1, 3, 0.5])
    own = logits - np.log(np.exp(logits).sum())
    changes = [(1, 1, 2, 0.25), (1, 2, 2, 0), (2, 2, 1, -np.inf), (3, 3, 1, 100)]
    found = sample(backend_for(target), logits, [GREEDY] * 5, changes, {3: [0, 1], 4: []}, count=4)
    assert found.tokens.tolist() == [2, 0, 0, 0, NO_TOKEN]
    np.testing.assert_allclose(found.logprobs[:4], own[[2, 0, 0, 0]], atol=1e-6)
    assert found.candidate_logits[1:4].tolist() == [
        [2, 1.5, 0.5, -1.75],
        [2, 0.5, -1, -np.inf],
        [2, -1, -np.inf, -np.inf],
    ]
    np.testing.assert_allclose(found.candidate_logprobs[1], own[[0, 2, 3, 1]], atol=1e-6)
    assert found.top_ids.tolist() == [[2, 0, 3, 1]] * 5
    np.testing.assert_allclose(found.top_logprobs, [own[[2, 0, 3, 1]]] * 5, atol=1e-6)


@pytest.mark.parametrize("target", WITH_REFERENCE)
@pytest.mark.parametrize(("temperature", "top_k", "share"), [(1, 0, 0.25), (1, 3, 0.25), (1e30, 0, 0.5)])
def test_the_allowed_tokens_share_all_the_probability_however_unlikely_they_were(target, temperature, top_k, share):
    draws = [((i + 0.5) / 16, temperature, 1, top_k, 0, -1) for i in range(16)]
    logits = [300, 0, 300, np.log(3)]
    tokens = sample(backend_for(target), logits, draws, allowed={output: [1, 3] for output in range(16)}).tokens
    assert (np.bincount(tokens, minlength=4) / 16).tolist() == [0, share, 0, 1 - share]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("vocabulary", [33, 1001])
def test_tokens_equal_the_reference(target, vocabulary):
    random = np.random.default_rng(vocabulary)
    logits = np.round(random.standard_normal(vocabulary) * 2, 1)
    draws = [(random.random(), t, p, k, 0, -1) for t in (0, 0.7, 1) for p in (0.61, 1) for k in (0, 9)]
    changes = [
        (output, token, random.choice([1, 1.3]), random.choice([0, -0.5, 4, -np.inf]))
        for output in range(0, len(draws), 2)
        for token in random.choice(vocabulary, 20, replace=False)
    ]
    allowed = {output: np.flatnonzero(random.random(vocabulary) < 0.7) for output in range(0, len(draws), 3)}
    found, expected = (sample(each, logits, draws, changes, allowed, 5) for each in (backend_for(target), REFERENCE))
    for exact in ("tokens", "candidate_ids", "top_ids"):
        np.testing.assert_array_equal(getattr(found, exact), getattr(expected, exact))
    for close in ("logprobs", "candidate_logits", "candidate_logprobs", "top_logprobs"):
        np.testing.assert_allclose(getattr(found, close), getattr(expected, close), atol=1e-5)
