"""Embeddings, norms, sums and gates on every instruction set and the GPU, against the reference backend."""

from dataclasses import replace

import numpy as np
import pytest

from support.graphs import (
    GATES,
    REFERENCE,
    TARGETS,
    backend_for,
    encoder_batch,
    feed,
    load,
    new_graph,
    outputs,
    weight,
)

pytestmark = pytest.mark.parametrize("target", TARGETS)


@pytest.mark.parametrize("width", [1, 33, 576, 960])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_norm_equals_the_reference(target, width, layer_norm):
    random = np.random.default_rng(3)
    graph = new_graph()
    x = feed(graph, (random.standard_normal((20, width)) + 2) * np.logspace(-4, 4, 20)[:, None])
    gain, bias = (weight(random.standard_normal(width)) for _ in range(2))
    graph.norm(x, gain, bias if layer_norm else None, subtract_mean=layer_norm, epsilon=1e-5)
    found, expected = (outputs(load(each, graph), range(20)) for each in (backend_for(target), REFERENCE))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("heads", "head_dim"), [(8, 20), (3, 64), (1, 33)])
@pytest.mark.parametrize("gain_base", [None, 0.0, 1.0])
def test_norm_per_head_without_a_gain_or_with_a_base(target, heads, head_dim, gain_base):
    random = np.random.default_rng(4)
    rows, stored_gain = random.standard_normal((20, heads, head_dim)), random.standard_normal(head_dim)
    graph = new_graph()
    gain = None if gain_base is None else replace(weight(stored_gain), base=gain_base)
    graph.norm(feed(graph, rows.reshape(20, -1)), gain, None, subtract_mean=False, epsilon=0, group=head_dim)
    expected = rows / np.sqrt(np.square(rows).mean(-1, keepdims=True)) * (stored_gain + gain_base if gain else 1)
    for backend in (backend_for(target), REFERENCE):
        np.testing.assert_allclose(outputs(load(backend, graph), range(20)), expected.reshape(20, -1), atol=1e-5)


@pytest.mark.parametrize("token_types", [[], [0, 1, 1, 0, 1]])
def test_embeddings_by_token_position_and_type_add_up(target, token_types):
    words, places, kinds = (np.random.default_rng(n).standard_normal((n, 37), np.float32) for n in (9, 5, 2))
    graph = new_graph()
    x = graph.embed(weight(places), "position", graph.embed(weight(words), "token", scale=12.5), offset=2)
    graph.add(x, graph.embed(weight(kinds), "token_type"))
    expected = words[[8, 0, 3, 3, 1]] * 12.5 + places[[2, 3, 4, 2, 3]] + kinds[token_types or [0] * 5]
    for backend in (backend_for(target), REFERENCE):
        found = load(backend, graph).encode(encoder_batch([[8, 0, 3], [3, 1]], token_types=token_types))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("length", "token_types", "message"),
    [(4, [], "embedding table"), (2, [0, 2], "embedding table"), (2, [-1, 0], "embedding table"), (2, [0], "types")],
)
def test_a_position_or_type_out_of_range_is_refused(target, length, token_types, message):
    graph = new_graph()
    graph.embed(weight(np.ones((2, 8))), "token_type", graph.embed(weight(np.ones((5, 8))), "position", offset=2))
    with pytest.raises(ValueError, match=message):
        load(backend_for(target), graph).encode(encoder_batch([[0] * length], token_types=token_types))


def assert_gives(target, graph, expected):
    for backend in (backend_for(target), REFERENCE):
        np.testing.assert_allclose(outputs(load(backend, graph), range(len(expected))), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("group", "gain_length"), [(20, 0), (20, 20), (64, 192), (1056, 3168)])
def test_norm_with_a_scale_and_a_gain_for_the_whole_row(target, group, gain_length):
    random, graph = np.random.default_rng(5), new_graph()
    rows, gain = random.standard_normal((4, 3, group)), random.standard_normal(gain_length)
    x = feed(graph, rows.reshape(4, -1))
    graph.norm(x, weight(gain) if gain_length else None, None, subtract_mean=False, epsilon=0, group=group, scale=0.3)
    normed = rows / np.sqrt(np.square(rows).mean(-1, keepdims=True)) * 0.3
    assert_gives(target, graph, (normed * (gain.reshape(-1, group) if gain_length else 1)).reshape(4, -1))


def test_a_scale_multiplies_both_terms_of_a_sum(target):
    (left, right), graph = np.random.default_rng(6).standard_normal((2, 5, 37)), new_graph()
    graph.add(feed(graph, left), feed(graph, right), scale=weight(np.array([0.7])))
    assert_gives(target, graph, (left + right) * 0.7)


@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize(("width", "gate_width"), [(1100, 1100), (37, 1)])
def test_a_gate_equals_its_formula(target, activation, width, gate_width):
    random, graph = np.random.default_rng(7), new_graph()
    gates, x, addend = (5 * random.standard_normal((9, columns)) for columns in (gate_width, width, width))
    gates[:2, 0] = 200, -200
    has_addend = gate_width == 1
    graph.gate(feed(graph, gates), feed(graph, x), activation, add_to=feed(graph, addend) if has_addend else None)
    assert_gives(target, graph, GATES[activation](gates, x) + addend * has_addend)


@pytest.mark.parametrize(("start", "width"), [(0, 100), (13, 37), (99, 1)])
def test_selected_columns_are_a_value_of_their_own(target, start, width):
    rows, graph = np.random.default_rng(8).standard_normal((5, 100)), new_graph()
    graph.norm(graph.select_columns(feed(graph, rows), start, width), None, None, subtract_mean=False, epsilon=0)
    kept = rows[:, start : start + width]
    assert_gives(target, graph, kept / np.sqrt(np.square(kept).mean(-1, keepdims=True)))


@pytest.mark.parametrize("columns", [50, 33])
def test_heads_are_multiplied_by_their_own_matrices_and_joined(target, columns):
    random, graph = np.random.default_rng(9), new_graph()
    first, second, matrices = (random.standard_normal(shape) for shape in ((19, 3, 7), (19, 3, 50), (3, 70, columns)))
    products = graph.head_linear(feed(graph, second.reshape(19, -1)), [*map(weight, matrices)])
    graph.join_heads(feed(graph, first.reshape(19, -1)), products, heads=3)
    expected = np.concatenate([first, np.einsum("thc,hoc->tho", second[:, :, -columns:], matrices)], axis=2)
    assert_gives(target, graph, expected.reshape(19, -1))
