"""Attention within whole sequences and across to a source, on every instruction set and the GPU."""

import numpy as np
import pytest

from support.graphs import (
    REFERENCE,
    SCORING_VARIANTS,
    TARGETS,
    assert_repeats,
    backend_for,
    batch_of,
    encoder_batch,
    feed,
    feed_heads,
    load,
    new_graph,
    scoring_of,
)
from tokenmill.ops.graph import Scoring

pytestmark = pytest.mark.parametrize("target", TARGETS)

TOKENS = 600
SEQUENCES = [np.random.default_rng(n).integers(0, TOKENS, n) for n in (17, 1, 530, 16, 97)]
TARGETS = [np.arange(n) + 7 for n in (3, 40, 130, 1, 17)]


def encoder_graph(heads, kv_heads, head_dim, variant):
    graph = new_graph(kv_heads, head_dim, layers=0)
    graph.attention(
        *feed_heads(graph, TOKENS, heads), scoring=scoring_of(variant, heads, head_dim), layer=0, causal=False
    )
    return graph


def encode(backend, graph, sequences, **arrays):
    return load(backend, graph, blocks=0).encode(encoder_batch(sequences, **arrays))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "variant"),
    [(3, 3, 32, "plain"), (2, 2, 100, "plain"), *((4, 2, 20, variant) for variant in SCORING_VARIANTS)],
)
def test_an_encoder_equals_the_reference(target, heads, kv_heads, head_dim, variant):
    graph = encoder_graph(heads, kv_heads, head_dim, variant)
    np.testing.assert_allclose(
        *(encode(each, graph, SEQUENCES) for each in (backend_for(target), REFERENCE)), atol=2e-5
    )


@pytest.mark.parametrize("variant", ["plain", "distance bias", "all"])
def test_an_encoder_does_not_depend_on_neighbours_or_threads(target, variant):
    graph = encoder_graph(2, 2, 32, variant)
    alone = np.concatenate([encode(backend_for(target, threads=3), graph, [sequence]) for sequence in SEQUENCES])
    assert_repeats(target, encode(backend_for(target, threads=1), graph, SEQUENCES), alone)


def test_a_sequence_that_overflows_harms_no_other(target):
    rows = np.random.default_rng(2).standard_normal((6, 32))
    rows[5] = np.nan
    graph = new_graph(1, 32, layers=0)
    x = feed(graph, rows)
    graph.attention(x, x, x, scoring=Scoring(0.2), layer=0, causal=False)
    backend = backend_for(target, threads=1)
    np.testing.assert_array_equal(encode(backend, graph, [[5] * 70, range(5)])[70:], encode(backend, graph, [range(5)]))


@pytest.mark.parametrize("rows", [[], [20, 0, 17]])
def test_an_encoder_gives_only_the_selected_rows(target, rows):
    graph = encoder_graph(1, 1, 16, "plain")
    every_row = encode(backend_for(target), graph, SEQUENCES)
    graph.select_outputs(graph.ops[-1].outputs[0])
    runner = load(backend_for(target), graph, blocks=0)
    np.testing.assert_array_equal(runner.encode(encoder_batch(SEQUENCES, output_rows=rows)), every_row[rows])
    assert [trace.name for trace in runner.traces()] == ["embed"] * 3 + ["attention", "select"]


def cross_graph(head_dim):
    """Two layers with different keys, so that mixing them up shows."""
    graph = new_graph(2, head_dim, layers=2)
    graph.encoder = new_graph(2, head_dim, layers=2)
    _, key, value = feed_heads(graph.encoder, TOKENS, 2)
    graph.encoder.store_source(key, value, layer=0)
    graph.encoder.store_source(value, key, layer=1)
    x = feed(graph, np.random.default_rng(3).standard_normal((TOKENS, 4 * head_dim)))
    for layer in range(2):
        x = graph.cross_attention(x, layer=layer, scale=head_dim**-0.5)
    return graph


def translate(runner, sources, targets, first_position=0):
    """Encodes the sources into scattered blocks, then decodes the targets in one step."""
    counts = np.array([-(-len(source) // 16) for source in sources])
    blocks = np.random.default_rng(len(sources)).permutation(96)[: counts.sum()].astype(np.int32)
    assert runner.encode(encoder_batch(sources, block_table=blocks)).size == 0
    batch = batch_of([(target, first_position, [0] * 10) for target in targets])
    starts = batch.block_table.size + counts.cumsum() - counts
    batch.sources = np.stack([[*map(len, sources)], starts], axis=1, dtype=np.int32)
    batch.block_table = np.hstack([batch.block_table, blocks[None]])
    return runner.run(batch).logits


@pytest.mark.parametrize("kv_cache", ["F32", "F16"])
@pytest.mark.parametrize("head_dim", [20, 64])
def test_cross_attention_equals_the_reference(target, kv_cache, head_dim):
    runners = (load(each, cross_graph(head_dim), kv_cache=kv_cache) for each in (backend_for(target), REFERENCE))
    np.testing.assert_allclose(*(translate(runner, SEQUENCES, TARGETS) for runner in runners), atol=2e-5)


@pytest.mark.parametrize("kv_cache", ["F32", "F16", "Q8"])
def test_cross_attention_does_not_depend_on_chunks_neighbours_or_threads(target, kv_cache):
    graph = cross_graph(32)
    together = translate(load(backend_for(target, threads=1), graph, kv_cache=kv_cache), SEQUENCES, TARGETS)
    runner = load(backend_for(target, threads=3), graph, kv_cache=kv_cache)
    alone = [
        translate(runner, [source], [piece], first)
        for source, target in zip(SEQUENCES, TARGETS, strict=True)
        for first, piece in ((0, target[:1]), (1, target[1:]))
        if len(piece)
    ]
    assert_repeats(target, np.concatenate(alone), together)


@pytest.mark.parametrize("sources", [[], [[0, 0]], [[17, 0]], [[1, -1]], [[1, 1]]])
def test_a_missing_or_misplaced_source_is_refused(target, sources):
    batch = batch_of([([0], 0, [0])])
    batch.sources = np.array(sources, np.int32)
    with pytest.raises(ValueError, match="source"):
        load(backend_for(target), cross_graph(16)).run(batch)


def test_attention_after_a_selection_is_refused(target):
    graph = new_graph(layers=0)
    x = graph.select_outputs(feed(graph, np.ones((4, 16))))
    graph.attention(x, x, x, scoring=Scoring(1), layer=0, causal=False)
    with pytest.raises(ValueError, match="a row for every token"):
        encode(backend_for(target), graph, [range(4)], output_rows=[0])
