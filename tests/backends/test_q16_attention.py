"""The Q16 cache, which only a CPU has. Its yardstick is the error that an F16 cache makes on the same inputs."""

import numpy as np
import pytest

from support.attention import BLOCKS, TOKENS, attention_graph, in_chunks
from support.graphs import (
    INSTRUCTION_SETS,
    REFERENCE,
    SCORING_VARIANTS,
    batch_of,
    cpu,
    feed,
    feed_heads,
    load,
    new_graph,
    outputs,
    rotary_of,
    weight,
)
from tokenmill.ops.graph import Scoring

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)

LARGE_CHANNELS = [3, 40, 67, 104]


def assert_as_exact_as_f16(isa, graph):
    exact, halves = (in_chunks(load(REFERENCE, graph, kv_cache=dtype), []) for dtype in ("F32", "F16"))
    found = in_chunks(load(cpu(isa), graph, kv_cache="Q16"), [250, 599])
    assert np.linalg.norm(found - exact) <= np.linalg.norm(halves - exact)


@pytest.mark.parametrize("shape", [(3, 1, 64), (2, 2, 20), (7, 1, 100), (4, 2, 128), (2, 1, 256), (1, 1, 576)])
def test_every_size_of_head(isa, shape):
    assert_as_exact_as_f16(isa, attention_graph(*shape))


@pytest.mark.parametrize("variant", SCORING_VARIANTS)
def test_every_rule_for_scores(isa, variant):
    assert_as_exact_as_f16(isa, attention_graph(4, 2, 20, variant))


@pytest.mark.parametrize("kind", ["noise", "bias"])
def test_keys_with_a_few_channels_a_hundred_times_the_rest(isa, kind):
    """Qwen2's come from a bias."""
    random = np.random.default_rng(4)
    query, key, value = random.standard_normal((3, TOKENS, 128))
    key[:, LARGE_CHANNELS] = key[:, LARGE_CHANNELS] * 100 if kind == "noise" else key[:, LARGE_CHANNELS] + 100
    graph = new_graph(1, 128)
    graph.attention(*(feed(graph, rows) for rows in (query, key, value)), scoring=Scoring(128**-0.5), layer=0)
    assert_as_exact_as_f16(isa, graph)


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize("shares_keys", [False, True])
def test_large_gains_of_the_keys_that_meet_small_gains_of_the_queries(isa, adjacent, shares_keys):
    """Qwen3's come from its norms. Without balancing, Q16's error here is several times F16's."""
    channels = [2, 3, 40, 41] if adjacent else LARGE_CHANNELS
    gain = np.ones(128)
    gain[channels] = 100
    graph = new_graph(1, 128)
    query, key, value = feed_heads(graph, TOKENS, 2)
    scoring = Scoring(0.2, rotary_of(128, adjacent))

    def normed(x, gain):
        return graph.norm(x, weight(gain), None, subtract_mean=False, epsilon=1e-6, group=128)

    graph.attention(normed(query, 1 / gain), normed(key, gain), value, scoring=scoring, layer=0)
    if shares_keys:
        graph.attention(normed(query, 0.7 / gain), scoring=scoring, layer=0)
    assert_as_exact_as_f16(isa, graph)


@pytest.mark.parametrize("kv_cache", ["Q16", "Q8"])
@pytest.mark.parametrize("size", [0, 1e-25, 1, 1e4])
@pytest.mark.parametrize("head_dim", [2, 128, 576])
def test_the_largest_sums_do_not_overflow(isa, kv_cache, size, head_dim):
    """Equal rows give the largest score that their length allows, and equal weights on the largest codes."""
    graph = new_graph(1, head_dim)
    x = feed(graph, np.full((TOKENS, head_dim), size))
    graph.attention(x, x, x, scoring=Scoring(1.0), layer=0)
    expected = in_chunks(load(REFERENCE, graph, kv_cache=kv_cache), [])
    np.testing.assert_allclose(in_chunks(load(cpu(isa), graph, kv_cache=kv_cache), []), expected, rtol=2.0**-11)


def test_a_key_that_points_along_the_query_wins(isa):
    """A score that wrapped around would be the lowest instead of the highest."""
    rows = np.random.default_rng(5).choice([-1.0, 1.0], (40, 128))
    graph = new_graph(1, 128)
    x = feed(graph, rows)
    graph.attention(x, x, x, scoring=Scoring(1.0), layer=0)
    np.testing.assert_allclose(outputs(load(cpu(isa), graph, kv_cache="Q16"), range(40)), rows, rtol=1e-5)


@pytest.mark.parametrize("variant", ["magnitude", "long window", "all"])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(3, 1, 64), (2, 2, 100), (8, 1, 128)])
def test_it_does_not_depend_on_chunks_neighbours_or_threads(isa, heads, kv_heads, head_dim, variant):
    graph = attention_graph(heads, kv_heads, head_dim, variant)
    whole = in_chunks(load(cpu(isa, threads=1), graph, kv_cache="Q16"), [])
    runner = load(cpu(isa, threads=3), graph, kv_cache="Q16")
    np.testing.assert_array_equal(in_chunks(runner, [1, 2, 17, 255, 256, 257, 300, 509, 515, 598, 599]), whole)
    beside_another = runner.run(batch_of([(np.arange(50, 90), 0, BLOCKS[40:]), ([599], 599, BLOCKS[:40])])).logits
    np.testing.assert_array_equal(beside_another[-1], whole[-1])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_broken_value_shows_and_leaves_nothing_behind(isa, poison):
    rows = np.random.default_rng(2).standard_normal((6, 32))
    rows[5, 7] = poison
    graph = new_graph(1, 32)
    x = feed(graph, rows)
    graph.attention(x, x, x, scoring=Scoring(0.2), layer=0)
    runner = load(cpu(isa), graph, kv_cache="Q16")
    clean = outputs(runner, range(5))
    assert not np.isfinite(outputs(runner, [5] * 64)).all(axis=1).any()
    np.testing.assert_array_equal(outputs(runner, range(5)), clean)


def test_a_window_reads_nothing_before_it(isa):
    rows = np.random.default_rng(2).standard_normal((TOKENS, 32))
    poisoned = np.where(np.arange(TOKENS)[:, None] < TOKENS - 70, np.nan, rows)
    last_rows = []
    for table in (rows, poisoned):
        graph = new_graph(1, 32)
        x = feed(graph, table)
        graph.attention(x, x, x, scoring=Scoring(0.2, window=70), layer=0)
        last_rows.append(in_chunks(load(cpu(isa), graph, kv_cache="Q16"), [TOKENS - 1])[-1])
    assert np.isfinite(last_rows[1]).all()
    np.testing.assert_array_equal(*last_rows)
