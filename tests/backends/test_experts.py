"""Mixtures of experts on every instruction set and the GPU, against the reference backend."""

import numpy as np
import pytest

from support.blocks import random_blocks
from support.graphs import (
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
from tokenmill.ops.graph import Expert, Projection
from tokenmill.ops.weights import Encoding, Weight

pytestmark = pytest.mark.parametrize("target", TARGETS)

TOKENS, EXPERTS, WIDTH, INNER = 150, 7, 70, 97
ROWS = np.random.default_rng(0).standard_normal((TOKENS, WIDTH))
LOGITS = np.random.default_rng(1).standard_normal((TOKENS, EXPERTS)).round(1)  # rounded, so that some tie
SHAPES = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)


def random_experts(poisoned=()):
    random = np.random.default_rng(2)
    return [
        Expert(*(weight(random.standard_normal(shape) * (np.nan if index in poisoned else 0.1)) for shape in SHAPES))
        for index in range(EXPERTS)
    ]


def mixture(experts, top_k=2, renormalize=True, logits=LOGITS, residual=True):
    graph = new_graph()
    x = feed(graph, ROWS)
    options = {"activation": "silu", "top_k": top_k, "renormalize": renormalize, "add_to": x if residual else None}
    graph.experts(x, feed(graph, logits), experts, **options)
    return graph


def encodings(experts, dtypes, delta_ratio=0.0):
    """`dtypes` are those of gate, up and down."""
    pairs = (pair for each in experts for pair in zip((each.gate, each.up, each.down), dtypes, strict=True))
    return {matrix: Encoding(dtype, delta_ratio=delta_ratio) for matrix, dtype in pairs}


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
        (inner,) = graph.linear(
            feed(graph, ROWS), Projection(expert.gate), Projection(expert.up), activation="silu", gated=True
        )
        graph.linear(inner, Projection(expert.down))
        tokens = np.flatnonzero(LOGITS.argmax(1) == index)
        assert_repeats(target, mixed[tokens], outputs(load(backend_for(target), graph, held), tokens), has_halves=True)


@pytest.mark.parametrize("dtypes", [("MXFP4", "MXFP4", "MXFP4"), ("IQ2_XXS", "INT4_G128", "IQ3_S")])
def test_experts_run_on_stored_blocks(target, dtypes):
    random = np.random.default_rng(3)

    def matrix(dtype):
        raw, values = random_blocks(random, dtype, 256, 256, spread=0.001)
        return Weight("test", None, values.shape, MemoryTensor(values.shape, dtype, raw))

    graph, experts = new_graph(), [Expert(*map(matrix, dtypes)) for _ in range(3)]
    x, logits = feed(graph, random.standard_normal((6, 256)) / 10), feed(graph, random.standard_normal((6, 3)))
    graph.experts(x, logits, experts, activation="silu", top_k=2, renormalize=True)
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
    graph.experts(x, logits, random_experts(), activation="silu", top_k=2, renormalize=True)
    runner = load(backend_for(target), graph)
    assert runner.encode(encoder_batch([range(5)])).shape == (0, WIDTH)
    assert runner.weight_bytes_read == 0
