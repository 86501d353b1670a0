"""Every weight format on every instruction set and the GPU, against the reference backend and the gguf package."""

import numpy as np
import pytest

from support.blocks import BLOCK_TYPES, gguf_values, random_blocks
from support.graphs import (
    NUMPY_TYPES,
    REFERENCE,
    TARGETS,
    MemoryTensor,
    assert_repeats,
    backend_for,
    feed,
    held_values,
    load,
    matrix_bytes,
    new_graph,
    outputs,
    weight,
)
from tokenmill.ops.graph import Projection
from tokenmill.ops.weights import Encoding, Weight

BITS = {"Q8": 8.5, "Q6": 6.5, "Q5": 5.5, "Q4": 4.5, "Q3H": 4, "Q3": 3.5, "Q2": 2.5}
ALL_TYPES = [*NUMPY_TYPES, *BITS, *BLOCK_TYPES]

pytestmark = pytest.mark.parametrize("target", TARGETS)


def random_matrix(random, dtype, rows, columns):
    """Makes a matrix that can be loaded as `dtype`. A stored type gets whole blocks of random bits."""
    if dtype not in BLOCK_TYPES:
        return weight(random.standard_normal((rows, columns), np.float32))
    raw, values = random_blocks(random, dtype, rows, columns)
    return stored_matrix(raw, dtype, values.shape)


def stored_matrix(raw, dtype, shape):
    return Weight("test", None, shape, MemoryTensor(shape, dtype, raw))


def exact_in_int8(random, tokens, columns):
    """Inputs that lose nothing as int8, so that a product can be held to float32's accuracy."""
    blocks = random.integers(-63, 64, (tokens, -(-columns // 32), 32)).astype(np.float32)
    blocks[..., 0], blocks[..., 1] = 127, 0
    blocks *= random.choice([-1, 1], (*blocks.shape[:2], 1)) * 2.0 ** random.integers(-9, -5, (*blocks.shape[:2], 1))
    return blocks.reshape(tokens, -1)[:, :columns]


def allowed_error(target, dtype, inputs, held):
    """A GPU unpacks to F16. A scale, a base, a product and a sum are each rounded, by 2^-11 of up to twice the peak."""
    if target != "cuda" or dtype in NUMPY_TYPES:
        return 2e-6 * (np.abs(inputs) @ np.abs(held).T)
    return 2.0**-9 * np.linalg.norm(inputs, axis=1)[:, None] * np.abs(held).max(1)


def product_runner(backend, inputs, matrix, encoding):
    graph = new_graph()
    graph.linear(feed(graph, inputs), Projection(matrix))
    return load(backend, graph, {matrix: encoding})


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_stored_blocks_keep_their_values(target, dtype):
    raw, expected = random_blocks(np.random.default_rng(0), dtype, 37, 800)
    matrix = stored_matrix(raw, dtype, expected.shape)
    np.testing.assert_array_equal(held_values(backend_for(target), matrix, Encoding(dtype)), expected)


def test_every_scale_of_mxfp4_is_kept_unless_it_is_subnormal(target):
    raw = np.random.default_rng(0).integers(0, 256, (253, 17), np.uint8)  # Larger scales overflow float32.
    raw[:, 0] = np.arange(253)
    held = held_values(backend_for(target), stored_matrix(raw, "MXFP4", (253, 32)), Encoding("MXFP4"))
    expected = gguf_values(raw, "MXFP4")
    np.testing.assert_array_equal(held[2:], expected[2:])
    assert np.abs(held[:2]).max() < 1e-37


@pytest.mark.parametrize("dtype", ["MXFP4", "NVFP4", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M"])
def test_narrow_types_stay_within_15_percent_of_their_stored_size(target, dtype):
    if target == "cuda" and dtype.startswith("IQ"):
        pytest.skip("a GPU widens the types that have a codebook")
    matrix = random_matrix(np.random.default_rng(0), dtype, 64, 2048)
    assert matrix_bytes(target, matrix, dtype) <= 1.15 * matrix.stored.raw.nbytes


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_stored_blocks_do_not_saturate_under_the_largest_inputs(target, dtype):
    raw, values = random_blocks(np.random.default_rng(11), dtype, 64, 256)
    inputs = np.array([[1] * 256, [-1] * 256], np.float32)
    runner = product_runner(backend_for(target), inputs, stored_matrix(raw, dtype, values.shape), Encoding(dtype))
    # An input may be rounded by 1/127, but all by the same amount. A sum that saturated would be off by far more.
    allowed = np.abs(inputs @ values.T) / 100 + allowed_error(target, dtype, inputs, values)
    assert np.all(np.abs(outputs(runner, range(2)) - inputs @ values.T) <= allowed)


@pytest.mark.parametrize("stored", NUMPY_TYPES)
@pytest.mark.parametrize("dtype", NUMPY_TYPES)
def test_floats_round_as_numpy_does(target, stored, dtype):
    random = np.random.default_rng(1)
    matrix = weight(random.standard_normal((35, 77)) * 10.0 ** random.integers(-9, 5, (35, 77)), stored)
    encoding = Encoding(dtype)
    np.testing.assert_array_equal(
        held_values(backend_for(target), matrix, encoding), held_values(REFERENCE, matrix, encoding)
    )


@pytest.mark.parametrize("dtype", ALL_TYPES)
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 1, 1), (3, 33, 45), (5, 192, 576), (67, 97, 960)])
def test_product_equals_the_reference(target, dtype, tokens, rows, columns):
    random = np.random.default_rng(2)
    matrix, encoding = random_matrix(random, dtype, rows, columns), Encoding(dtype)
    held = held_values(backend_for(target), matrix, encoding)
    inputs = exact_in_int8(random, tokens, matrix.shape[1])
    expected = outputs(product_runner(REFERENCE, inputs, weight(held), Encoding("F32")), range(tokens))
    found = outputs(product_runner(backend_for(target), inputs, matrix, encoding), range(tokens))
    assert np.all(np.abs(found - expected) <= allowed_error(target, dtype, inputs, held))


@pytest.mark.parametrize("dtype", ALL_TYPES)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(target, dtype):
    random = np.random.default_rng(3)
    matrix = random_matrix(random, dtype, 130, 300)
    inputs = random.standard_normal((70, matrix.shape[1]), np.float32)
    encoding = Encoding(dtype, delta_ratio=0.01)
    together = outputs(product_runner(backend_for(target, threads=3), inputs, matrix, encoding), range(70))
    alone = product_runner(backend_for(target, threads=1), inputs, matrix, encoding)
    for tokens in ([0], [69], [40, 3], [8, 1, 55], range(4), range(9, 16), range(17, 34)):
        assert_repeats(target, outputs(alone, tokens), together[list(tokens)])


@pytest.mark.parametrize("dtype", BITS)
def test_the_largest_codes_and_inputs_do_not_saturate(target, dtype):
    matrix, encoding = weight(np.ones((32, 64), np.float32)), Encoding(dtype)
    inputs = np.array([[1] * 64, [-1] * 64, [1, -1] * 32], np.float32)
    expected = inputs @ held_values(backend_for(target), matrix, encoding).T
    found = outputs(product_runner(backend_for(target), inputs, matrix, encoding), range(3))
    np.testing.assert_allclose(found, expected, rtol=1 / 127, atol=1e-5)


def test_rounding_the_input_costs_at_most_half_a_step(target):
    inputs = np.random.default_rng(4).standard_t(2, (9, 96)).astype(np.float32)
    identity = weight(np.eye(96, dtype=np.float32) * 127)
    found = outputs(product_runner(backend_for(target), inputs, identity, Encoding("Q8")), range(9)) / 127
    blocks = inputs.reshape(9, 3, 16, 2)
    steps = np.maximum(np.abs(blocks).max((2, 3)), np.abs(blocks.sum(3)).max(2)) / 127
    assert np.all(np.abs(found - inputs) <= 0.501 * steps.repeat(32, axis=1))


@pytest.mark.parametrize("dtype", ["Q8", "Q4", "F16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_input_that_is_not_finite_stays_visible_in_its_row_alone(target, dtype, poison):
    random = np.random.default_rng(5)
    inputs = random.standard_normal((2, 64), np.float32)
    inputs[0, 21] = poison
    found = outputs(
        product_runner(backend_for(target), inputs, random_matrix(random, dtype, 8, 64), Encoding(dtype)), range(2)
    )
    assert np.isfinite(found).tolist() == [[False] * 8, [True] * 8]


@pytest.mark.parametrize("dtype", BITS)
@pytest.mark.parametrize("magnitude", [1e-3, 1, 50])
def test_quantising_beats_min_max_within_its_bits(target, dtype, magnitude):
    values = np.random.default_rng(6).standard_t(8, (64, 576)).astype(np.float32) * np.float32(magnitude)
    matrix, encoding = weight(values), Encoding(dtype)
    ours, plain = (
        np.square(held_values(each, matrix, encoding) - values).mean() for each in (backend_for(target), REFERENCE)
    )
    assert ours < plain * (1.001 if dtype == "Q8" else 1)  # Q8 is that rule
    assert matrix_bytes(target, weight(values[:, :512]), dtype) * 8 == BITS[dtype] * 64 * 512


@pytest.mark.parametrize("dtype", BITS)
def test_flat_blocks_survive_quantising(target, dtype):
    values = np.array([[0] * 32 + [0.5] * 32 + [-3] * 32 + [1e-12] * 32], np.float32)
    np.testing.assert_allclose(
        held_values(backend_for(target), weight(values), Encoding(dtype)), values, rtol=0.02, atol=1e-7
    )


def test_columns_behind_a_large_gain_are_kept_more_exactly(target):
    values = np.random.default_rng(7).standard_normal((64, 256), np.float32)
    gain = weight(np.where(np.arange(256) % 32 == 5, 30, 1).astype(np.float32))
    plain, weighted = (
        held_values(backend_for(target), weight(values), Encoding("Q3", each)) - values for each in (None, gain)
    )
    assert np.square(weighted[:, 5::32]).mean() < np.square(plain[:, 5::32]).mean() / 2


def test_outliers_are_kept_and_take_part_in_the_product(target):
    random = np.random.default_rng(8)
    values = random.standard_t(3, (70, 200)).astype(np.float32)
    matrix, encoding = weight(values), Encoding("Q3", delta_ratio=0.01)
    plain, held = (held_values(backend_for(target), matrix, each) for each in (Encoding("Q3"), encoding))
    largest = np.abs(values) >= np.sort(np.abs(values), axis=None)[-10]
    np.testing.assert_allclose(held[largest], values[largest], rtol=1e-3)
    assert np.square(held - values).mean() < 0.75 * np.square(plain - values).mean()
    inputs = exact_in_int8(random, 4, 200)
    found = outputs(product_runner(backend_for(target), inputs, matrix, encoding), range(4))
    atol = allowed_error(target, "Q3", inputs, held).max() if target == "cuda" else 1e-4
    np.testing.assert_allclose(found, inputs @ held.T, atol=atol)


@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh", "relu", "relu2"])
@pytest.mark.parametrize("gated", [False, True])
def test_bias_activation_gate_and_residual(target, activation, gated):
    random = np.random.default_rng(9)
    graph = new_graph()
    x = feed(graph, random.standard_normal((6, 50)) * [[0.01], [0.1], [0.3], [1], [3], [30]])
    parts = [Projection(weight(random.standard_normal((75, 50))), weight(random.standard_normal(75))) for _ in range(2)]
    residual = feed(graph, random.standard_normal((6, 75)))
    graph.linear(x, *parts[: 1 + gated], activation=activation, gated=gated, add_to=residual)
    found, expected = (outputs(load(backend, graph), range(6)) for backend in (backend_for(target), REFERENCE))
    assert np.all(np.abs(found - expected) <= 2e-6 * np.abs(expected).max(1, keepdims=True))


def test_matrices_of_different_formats_share_one_op(target):
    random = np.random.default_rng(10)
    inputs = exact_in_int8(random, 5, 256)
    matrices = [random_matrix(random, dtype, 40, 256) for dtype in ("Q4_K", "F32", "Q6_K", "Q8_0")]
    for first in range(4):
        graph = new_graph()
        graph.select_outputs(graph.linear(feed(graph, inputs), *map(Projection, matrices))[first])
        found, expected = (outputs(load(backend, graph), range(5)) for backend in (backend_for(target), REFERENCE))
        np.testing.assert_allclose(
            found, expected, atol=(2.0**-9 if target == "cuda" else 2e-6) * np.abs(expected).max()
        )


@pytest.mark.parametrize(("scale", "soft_cap"), [(0.25, None), (1.0, 1.0), (3.0, 30.0)])
def test_a_product_is_scaled_and_capped_before_the_residual(target, scale, soft_cap):
    values = (np.logspace(-6, 4, 45) * np.array([[1], [-1]])).astype(np.float32)
    graph = new_graph()
    x = feed(graph, values)
    graph.linear(x, Projection(weight(np.eye(45))), scale=scale, soft_cap=soft_cap, add_to=x)
    scaled = values.astype(np.float64) * scale
    expected = values + (soft_cap * np.tanh(scaled / soft_cap) if soft_cap else scaled)
    for backend in (backend_for(target), REFERENCE):
        np.testing.assert_allclose(outputs(load(backend, graph), range(2)), expected, rtol=1e-6)
