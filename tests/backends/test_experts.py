"""Mixtures of experts on every instruction set and the GPU, against the reference backend."""

import numpy as np
import pytest

from support.blocks import random_blocks
from support.graphs import (
    GATES,
    REFERENCE,
    TARGETS,
    MemoryTensor,
    assert_repeats,
    backend_for,
    encoder_batch,
    feed,
    load,
    matrix_bytes,
    new_graph,
    outputs,
    weight,
)
from tokenmill.ops.graph import Expert, Projection, Routing
from tokenmill.ops.weights import Encoding, Weight

pytestmark = pytest.mark.parametrize("target", TARGETS)

TOKENS, EXPERTS, WIDTH, INNER = 150, 7, 70, 97
ROWS = np.random.default_rng(0).standard_normal((TOKENS, WIDTH))
LOGITS = np.random.default_rng(1).standard_normal((TOKENS, EXPERTS)).round(1)  # rounded, so that some tie
SHAPES = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
TOP_TWO = Routing(top_k=2, renormalize=True)


def expert_of(matrices):
    return Expert(*map(Projection, matrices))


def random_experts(poisoned=()):
    random = np.random.default_rng(2)
    return [
        expert_of(weight(random.standard_normal(shape) * (np.nan if index in poisoned else 0.1)) for shape in SHAPES)
        for index in range(EXPERTS)
    ]


def mixture(experts, top_k=2, renormalize=True, logits=LOGITS, residual=True):
    graph = new_graph()
    x = feed(graph, ROWS)
    routing = Routing(top_k=top_k, renormalize=renormalize)
    graph.experts(x, feed(graph, logits), experts, activation="silu", routing=routing, add_to=x if residual else None)
    return graph


def encodings(experts, dtypes, delta_ratio=0.0):
    """`dtypes` are those of gate, up and down."""
    pairs = (pair for each in experts for pair in zip(each.projections, dtypes, strict=True))
    return {each.matrix: Encoding(dtype, delta_ratio=delta_ratio) for each, dtype in pairs}


@pytest.mark.parametrize(("top_k", "renormalize"), [(1, False), (2, True), (3, False), (EXPERTS, True)])
def test_experts_equal_the_reference(target, top_k, renormalize):
    graph = mixture(random_experts(), top_k, renormalize, residual=renormalize)
    found, expected = (outputs(load(each, graph), range(TOKENS)) for each in (backend_for(target), REFERENCE))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("dtypes", [("Q8", "Q8", "Q8"), ("Q4", "Q5", "Q3H")])
def test_a_quantised_expert_is_exactly_its_two_products(target, dtypes):
    experts = random_experts()
    held = encodings(experts, dtypes, delta_ratio=0.01)
    mixed = outputs(load(backend_for(target), mixture(experts, top_k=1, residual=False), held), range(TOKENS))
    for index, expert in enumerate(experts):
        graph = new_graph()
        (inner,) = graph.linear(feed(graph, ROWS), *expert.widening, activation="silu", gated=True)
        graph.linear(inner, expert.down)
        tokens = np.flatnonzero(LOGITS.argmax(1) == index)
        assert_repeats(target, mixed[tokens], outputs(load(backend_for(target), graph, held), tokens), has_halves=True)


@pytest.mark.parametrize("dtypes", [("MXFP4", "MXFP4", "MXFP4"), ("IQ2_XXS", "INT4_G128", "IQ3_S")])
def test_experts_run_on_stored_blocks(target, dtypes):
    random = np.random.default_rng(3)

    def matrix(dtype):
        raw, values = random_blocks(random, dtype, 256, 256, spread=0.001)
        return Weight("test", None, values.shape, MemoryTensor(values.shape, dtype, raw))

    graph, experts = new_graph(), [expert_of(map(matrix, dtypes)) for _ in range(3)]
    x, logits = feed(graph, random.standard_normal((6, 256)) / 10), feed(graph, random.standard_normal((6, 3)))
    graph.experts(x, logits, experts, activation="silu", routing=TOP_TWO)
    found, expected = (outputs(load(each, graph), range(6)) for each in (backend_for(target), REFERENCE))
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected), "a CPU rounds activations to 8 bits"


@pytest.mark.parametrize("dtypes", [("F32", "F32", "F32"), ("Q4", "F16", "Q8")])
def test_experts_do_not_depend_on_the_batch_or_threads(target, dtypes):
    experts = random_experts()
    graph, held = mixture(experts, top_k=4), encodings(experts, dtypes)
    whole = outputs(load(backend_for(target, threads=1), graph, held), range(TOKENS))
    runner = load(backend_for(target, threads=3), graph, held)
    pieces = np.split(np.arange(TOKENS), [1, 2, 5, 40])
    assert_repeats(target, np.concatenate([outputs(runner, piece) for piece in pieces]), whole, "F16" in dtypes)


def test_a_step_reads_only_the_chosen_experts(target):
    tokens = [3, 4]
    chosen = set(np.argsort(-LOGITS[tokens], kind="stable")[:, :2].ravel())
    clean = load(backend_for(target), mixture(random_experts()))
    runner = load(backend_for(target), mixture(random_experts(poisoned=set(range(EXPERTS)) - chosen)))
    np.testing.assert_array_equal(outputs(runner, tokens), outputs(clean, tokens))
    expert_bytes = sum(matrix_bytes(target, weight(np.ones(shape)), "F32") for shape in SHAPES)
    assert runner.weight_bytes_read == len(chosen) * expert_bytes
    assert np.isnan(outputs(runner, range(TOKENS))).any()
    assert runner.weight_bytes_read == EXPERTS * expert_bytes


@pytest.mark.parametrize("column", [0, EXPERTS - 1])
def test_a_router_that_overflows_spoils_only_its_own_row(target, column):
    logits = LOGITS.copy()
    logits[1, column] = np.nan
    found, clean = (
        outputs(load(backend_for(target), mixture(random_experts(), logits=x)), range(3)) for x in (logits, LOGITS)
    )
    assert np.isnan(found[1]).all()
    np.testing.assert_array_equal(found[[0, 2]], clean[[0, 2]])


def test_experts_with_no_rows_read_nothing(target):
    graph = new_graph()
    x, logits = (graph.select_outputs(feed(graph, rows)) for rows in (ROWS, LOGITS))
    graph.experts(x, logits, random_experts(), activation="silu", routing=TOP_TWO)
    runner = load(backend_for(target), graph)
    assert runner.encode(encoder_batch([range(5)])).shape == (0, WIDTH)
    assert runner.weight_bytes_read == 0


def choose(logits, routing, bias, scales):
    """Gives one row's experts with their weights."""
    scores = 1 / (1 + np.exp(-logits)) if routing.sigmoid else np.exp(logits) / np.exp(logits).sum()
    merits = scores + bias
    groups = sorted(np.split(np.arange(len(logits)), routing.groups), key=lambda own: -sum(sorted(merits[own])[-2:]))
    chosen = sorted(np.concatenate(groups[: routing.top_groups]), key=lambda each: -merits[each])[: routing.top_k]
    total = scores[chosen].sum() if routing.renormalize else 1
    return {each: scores[each] / total * routing.scale * scales[each] for each in chosen}


@pytest.mark.parametrize(
    ("rules", "extras", "activation"),
    [
        ({"sigmoid": True, "groups": 4, "top_groups": 2, "scale": 2.5}, {"selection bias"}, "silu"),
        ({"sigmoid": True, "renormalize": False}, {"selection bias", "no gate"}, "relu2"),
        ({"sigmoid": True}, {"low logits", "biases", "no gate"}, "relu2"),
        ({"groups": 3, "top_groups": 1, "renormalize": False}, {"expert scales"}, "silu"),
        ({}, {"biases"}, "clamped_swiglu"),
    ],
)
def test_routers_and_kinds_of_expert_equal_their_formulas(target, rules, extras, activation):
    random, count, rows = np.random.default_rng(4), 12, ROWS[:20]
    logits = random.standard_normal((len(rows), count)) - 20 * ("low logits" in extras)
    bias = random.standard_normal(count) * 0.3 * ("selection bias" in extras)
    scales = random.uniform(0.5, 2, count) ** ("expert scales" in extras)
    routing = Routing(
        **{"top_k": 3, "renormalize": True} | rules,
        selection_bias=weight(bias) if "selection bias" in extras else None,
        expert_scales=weight(scales) if "expert scales" in extras else None,
    )
    has_biases, has_gate = "biases" in extras, "no gate" not in extras
    arrays = [
        [(random.standard_normal(shape) / 2, random.standard_normal(shape[0]) * has_biases) for shape in SHAPES]
        for _ in range(count)
    ]
    projections = [[Projection(weight(m), weight(b) if has_biases else None) for m, b in each] for each in arrays]
    experts, graph = [Expert(gate if has_gate else None, up, down) for gate, up, down in projections], new_graph()
    graph.experts(feed(graph, rows), feed(graph, logits), experts, activation=activation, routing=routing)

    expected = np.zeros_like(rows)
    for row, x in enumerate(rows):
        for expert, share in choose(logits[row], routing, bias, scales).items():
            *widening, (down, down_bias) = arrays[expert]
            gate, up = (matrix @ x + own_bias for matrix, own_bias in widening)
            inner = GATES[activation](gate, up) if has_gate else GATES[activation](up, 1)
            expected[row] += share * (down @ inner + down_bias)
    for backend in (backend_for(target), REFERENCE):
        found = outputs(load(backend, graph), range(len(rows)))
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_a_sigmoid_router_that_overflows_spoils_only_its_own_row(target):
    logits, graph = LOGITS[:3].copy(), new_graph()
    logits[1, 3] = np.nan
    routing = Routing(top_k=2, renormalize=True, sigmoid=True, selection_bias=weight(np.zeros(EXPERTS)))
    graph.experts(feed(graph, ROWS), feed(graph, logits), random_experts(), activation="silu", routing=routing)
    assert np.isnan(outputs(load(backend_for(target), graph), range(3))).mean(1).tolist() == [0, 1, 0]
