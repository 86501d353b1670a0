"""Image features, coordinates and looking ahead, on every instruction set and on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

from support.attention import BLOCKS, TOKENS, attention_graph
from support.graphs import (
    REFERENCE,
    TARGETS,
    assert_repeats,
    backend_for,
    batch_of,
    encoder_batch,
    feed,
    feed_heads,
    load,
    new_graph,
)
from tokenmill.ops.batch import ImageInputs
from tokenmill.ops.graph import Rotary, Scoring

pytestmark = pytest.mark.parametrize("target", TARGETS)

RANDOM = np.random.default_rng(0)
ROTARY = Rotary(np.float32(0.5) ** np.arange(12, dtype=np.float32), adjacent_pairs=False, axes=(0, 1, 2) * 4)
COORDINATES = RANDOM.integers(0, 50, (TOKENS, 3), np.int32)
LOOKAHEAD = np.zeros(TOKENS, np.int32)
for start, end in ((5, 12), (240, 300), (300, 520)):
    LOOKAHEAD[start:end] = np.arange(end - start)[::-1]


def attend(backend, graph, borders=(), **arrays):
    runner, logits = load(backend, graph), []
    for piece in np.split(np.arange(TOKENS), borders):
        images = ImageInputs(**{name: array[piece] for name, array in arrays.items()})
        logits.append(runner.run(replace(batch_of([(piece, piece[0], BLOCKS[:40])]), images=images)).logits)
    return np.concatenate(logits)


@pytest.mark.parametrize("window", [None, 100])
def test_attention_with_images_equals_the_reference_however_it_is_cut(target, window):
    graph = attention_graph(4, 2, 32, rotary=ROTARY, looks_ahead=True, window=window)
    arrays = {"coordinates": COORDINATES, "lookahead": LOOKAHEAD}
    whole = attend(backend_for(target), graph, **arrays)
    np.testing.assert_allclose(whole, attend(REFERENCE, graph, **arrays), atol=2e-5)
    assert_repeats(target, attend(backend_for(target), graph, [3, 240, 300, 521], **arrays), whole)
    for name, array in arrays.items():
        assert np.abs(whole - attend(backend_for(target), graph, **{name: array})).max() > 0.01


def test_text_beside_an_image_gets_the_bits_that_it_has_alone(target):
    graph = attention_graph(4, 2, 32, rotary=ROTARY, looks_ahead=True)
    positions = np.arange(TOKENS, dtype=np.int32).repeat(3).reshape(-1, 3)
    beside = attend(backend_for(target), graph, coordinates=positions, lookahead=0 * LOOKAHEAD)
    assert_repeats(target, beside, attend(backend_for(target), graph))


def test_short_steps_of_one_size_each_follow_their_own_inputs(target):
    """A GPU replays one CUDA graph for them, whether the step that it captured had an image or not."""
    graph = new_graph(2, 32)
    query, *key_and_value = feed_heads(graph, 12, 4)
    scoring = Scoring(0.3, ROTARY, looks_ahead=True)
    graph.attention(graph.image_rows(query), *key_and_value, scoring=scoring, layer=0)
    ahead, features = np.int32([2, 1, 0]), RANDOM.standard_normal((1, 128), np.float32)
    steps = [
        ImageInputs(),
        ImageInputs(coordinates=COORDINATES[:3], lookahead=ahead),
        ImageInputs(np.int32([1]), features),
        ImageInputs(coordinates=COORDINATES[3:6]),
    ]
    ours, reference = load(backend_for(target), graph), load(REFERENCE, graph)
    for tokens, images in zip(np.arange(12).reshape(4, 3), steps, strict=True):
        batch = replace(batch_of([(tokens, tokens[0], BLOCKS[:1])]), images=images)
        np.testing.assert_allclose(ours.run(batch).logits, reference.run(batch).logits, atol=2e-5)


def test_a_token_cannot_see_past_its_chunk(target):
    with pytest.raises(ValueError, match="too far ahead"):
        attend(backend_for(target), attention_graph(4, 2, 32, looks_ahead=True), [250], lookahead=LOOKAHEAD)


def test_features_replace_rows_or_are_added_to_them(target):
    table, features = RANDOM.standard_normal((20, 40), np.float32), RANDOM.standard_normal((3, 80), np.float32)
    graph, rows = new_graph(1, 32, layers=0), np.array([1, 2, 19], np.int32)
    replaced = graph.image_rows(feed(graph, table))
    graph.add(graph.image_rows(replaced, start=40, adds=True), graph.image_rows(40, start=20))
    expected = table.copy()
    expected[rows] = features[:, :40] + features[:, 40:] + features[:, 20:60]
    for backend in (backend_for(target), REFERENCE):
        runner, batch = load(backend, graph, blocks=0), encoder_batch([range(20)])
        np.testing.assert_array_equal(runner.encode(replace(batch, images=ImageInputs(rows, features))), expected)
        np.testing.assert_array_equal(runner.encode(batch), table)
