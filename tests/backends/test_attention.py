"""Causal attention on every instruction set and the GPU, against the reference backend."""

from dataclasses import replace

import numpy as np
import pytest

from support.attention import BLOCKS, TOKENS, attention_graph, in_chunks
from support.graphs import (
    INSTRUCTION_SETS,
    REFERENCE,
    SCORING_VARIANTS,
    TARGETS,
    assert_repeats,
    backend_for,
    batch_of,
    feed,
    load,
    new_graph,
    outputs,
    rotary_of,
    weight,
)
from tokenmill.ops.cache import BLOCK_TOKENS, NO_BLOCK
from tokenmill.ops.graph import Rotary, Scoring

pytestmark = pytest.mark.parametrize("target", TARGETS)


@pytest.mark.parametrize("kv_cache", ["F32", "F16", "Q8"])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(3, 1, 64), (2, 2, 20), (7, 1, 100), (4, 2, 128)])
def test_attention_equals_the_reference(target, kv_cache, heads, kv_heads, head_dim):
    graph = attention_graph(heads, kv_heads, head_dim)
    found, expected = (
        in_chunks(load(each, graph, kv_cache=kv_cache), [250]) for each in (backend_for(target), REFERENCE)
    )
    close = np.abs(found - expected) < 2e-5
    if kv_cache == "Q8" and target in INSTRUCTION_SETS:
        # A CPU multiplies Q8 in integers, for which it rounds queries and weights to 16 bits. That must cost less than
        # an F16 cache does.
        exact, halves = (in_chunks(load(REFERENCE, graph, kv_cache=dtype), [250]) for dtype in ("F32", "F16"))
        close = np.abs(found - expected) < np.quantile(np.abs(halves - exact), 0.98)
    # Multiplying by a reciprocal and dividing can break a tie between two int8 codes differently.
    assert close.all() or (kv_cache == "Q8" and close.mean() > 0.98 and np.abs(found - expected).max() < 0.03)


@pytest.mark.parametrize(("dimensions", "adjacent"), [(64, False), (64, True), (24, False)])
def test_rotary_positions(target, dimensions, adjacent):
    graph = attention_graph(2, 1, 64, rotary=rotary_of(dimensions, adjacent))
    found, expected = (in_chunks(load(each, graph), [77]) for each in (backend_for(target), REFERENCE))
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("variant", SCORING_VARIANTS)
def test_each_rule_for_scores_equals_the_reference(target, variant):
    graph = attention_graph(4, 2, 20, variant)
    found, expected = (in_chunks(load(each, graph), [77, 530, 599]) for each in (backend_for(target), REFERENCE))
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_window_reads_nothing_before_it(target):
    rows = np.random.default_rng(2).standard_normal((TOKENS, 32))
    poisoned = np.where(np.arange(TOKENS)[:, None] < TOKENS - 70, np.nan, rows)
    last_rows = []
    for table in (rows, poisoned):
        graph = new_graph(1, 32)
        x = feed(graph, table)
        graph.attention(x, x, x, scoring=Scoring(0.2, window=70), layer=0)
        last_rows.append(in_chunks(load(backend_for(target), graph), [TOKENS - 1])[-1])
    assert np.isfinite(last_rows[1]).all()
    np.testing.assert_array_equal(*last_rows)


@pytest.mark.parametrize("window", [1, 21, 70])
def test_a_window_needs_no_block_that_it_has_passed(target, window):
    graph = attention_graph(4, 2, 20, window=window)
    whole = in_chunks(load(backend_for(target), graph), [77, 300, 599])
    graph.cache_groups = (replace(graph.cache_groups[0], kind="window", window=window),)
    runner, found = load(backend_for(target), graph), []
    for piece in np.split(np.arange(TOKENS), [77, 300, 599]):
        blocks = np.where(np.arange(40) < (piece[0] + 1 - window) // BLOCK_TOKENS, NO_BLOCK, BLOCKS[:40])
        found.append(runner.run(batch_of([(piece, piece[0], blocks)])).logits)
    np.testing.assert_array_equal(np.concatenate(found), whole)
    with pytest.raises(ValueError, match="outside the cache"):
        runner.run(batch_of([([0], 16, [0, NO_BLOCK])]))


@pytest.mark.parametrize("variant", ["magnitude", "long window", "all"])
@pytest.mark.parametrize("kv_cache", ["F32", "F16", "Q8"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 1), (2, 2), (5, 1)])
def test_attention_does_not_depend_on_chunks_neighbours_or_threads(target, kv_cache, heads, kv_heads, variant):
    graph = attention_graph(heads, kv_heads, 64, variant)
    whole = in_chunks(load(backend_for(target, threads=1), graph, kv_cache=kv_cache), [])
    runner = load(backend_for(target, threads=3), graph, kv_cache=kv_cache)
    assert_repeats(target, in_chunks(runner, [1, 2, 17, 255, 256, 257, 300, 509, 515, 598, 599]), whole)
    beside_another = runner.run(batch_of([(np.arange(50, 90), 0, BLOCKS[40:]), ([599], 599, BLOCKS[:40])])).logits
    assert_repeats(target, beside_another[-1], whole[-1])


@pytest.mark.parametrize("kv_cache", ["F32", "F16", "Q8"])
def test_what_a_block_held_before_has_no_effect(target, kv_cache):
    rows = np.random.default_rng(2).standard_normal((6, 32))
    rows[5] = np.nan
    graph = new_graph(1, 32)
    x = feed(graph, rows)
    graph.attention(x, x, x, scoring=Scoring(0.2), layer=0)
    runner = load(backend_for(target), graph, kv_cache=kv_cache)
    clean = outputs(runner, range(5))
    assert np.isnan(outputs(runner, [5] * 64)).all()
    np.testing.assert_array_equal(outputs(runner, range(5)), clean)


@pytest.mark.parametrize(
    ("chunk", "message"),
    [(([9], 0, [0]), "embedding table"), (([0], 0, [96]), "outside the cache"), (([0], 16, [0]), "block table")],
)
def test_an_index_out_of_range_is_refused_before_memory_is_touched(target, chunk, message):
    graph = new_graph()
    x = feed(graph, np.ones((4, 16)))
    graph.attention(x, x, x, scoring=Scoring(1), layer=0)
    with pytest.raises(ValueError, match=message):
        load(backend_for(target), graph).run(batch_of([chunk]))


@pytest.mark.parametrize(
    ("feature", "head_dim"),
    [("sinks", 20), ("sinks in a window", 64), ("query growth", 20), ("shared keys", 20), ("shared keys", 512)],
)
def test_sinks_query_growth_and_shared_keys_equal_their_formulas(target, feature, head_dim):
    random, tokens, heads = np.random.default_rng(3), 260, 2  # The last token's keys are cut into several parts.
    earlier_query, query = random.standard_normal((2, tokens, heads, head_dim))
    key, value = random.standard_normal((2, tokens, head_dim))
    sinks = np.array([6.0, -1.0]) if "sinks" in feature else None
    window, growth = 9 if "window" in feature else None, (0.4, 50) if feature == "query growth" else None
    frequency = np.float32(0.25)  # Only a head's first two dimensions turn.
    scoring = Scoring(head_dim**-0.5, Rotary(np.array([frequency]), True), window=window, query_growth=growth)

    graph = new_graph(1, head_dim)
    inputs = [feed(graph, each.reshape(tokens, -1)) for each in (query, key, value)]
    if feature == "shared keys":
        graph.attention(feed(graph, earlier_query.reshape(tokens, -1)), *inputs[1:], scoring=scoring, layer=0)
        del inputs[1:]
    graph.attention(*inputs, scoring=scoring, layer=0, sinks=None if sinks is None else weight(sinks))

    positions = np.arange(tokens)
    for x in (*query.swapaxes(0, 1), key):
        turned = (x[:, 0] + 1j * x[:, 1]) * np.exp(1j * positions * float(frequency))
        x[:, 0], x[:, 1] = turned.real, turned.imag
    scales = head_dim**-0.5 * (1 + 0.4 * np.log(1 + positions // 50) * bool(growth))
    behind = positions[:, None] - positions
    weights = np.exp(query.swapaxes(0, 1) @ key.T * scales[:, None]) * ((behind >= 0) & (behind < (window or tokens)))
    totals = weights.sum(2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    expected = (weights / totals @ value).swapaxes(0, 1).reshape(tokens, -1)
    for runner in (load(backend_for(target), graph), load(REFERENCE, graph)):
        pieces = np.split(positions, [77, tokens - 1])
        found = [runner.run(batch_of([(piece, piece[0], BLOCKS[:17])])).logits for piece in pieces]
        np.testing.assert_allclose(np.concatenate(found), expected, atol=2e-5)
