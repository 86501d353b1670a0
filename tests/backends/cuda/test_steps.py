"""What only the GPU's backend has: 16-bit values, split sums, buckets, replays, steps in flight and pools that move."""

from dataclasses import replace

import numpy as np
import pytest

from support.graphs import REFERENCE, batch_of, cuda, feed, load, new_graph, pools_for, rotary_of, weight
from tokenmill.backends.cuda.memory import block_bytes, matrix_bytes
from tokenmill.ops.backend import OverlappingRunner
from tokenmill.ops.cache import BlockCopy
from tokenmill.ops.graph import Projection, Scoring
from tokenmill.ops.weights import Encoding

WIDTH, VOCABULARY = 256, 40


def decoder(layers=1):
    """Wide enough for a packed product to be split."""
    random, graph = np.random.default_rng(0), new_graph(kv_heads=1, head_dim=32, layers=layers)

    def projection(rows, columns):
        return Projection(weight(random.standard_normal((rows, columns)) * columns**-0.5))

    def normed(x):
        return graph.norm(x, weight(random.uniform(0.5, 1.5, WIDTH)), None, subtract_mean=False, epsilon=1e-5)

    x = feed(graph, random.standard_normal((VOCABULARY, WIDTH)))
    for layer in range(layers):
        heads = graph.linear(normed(x), *(projection(rows, WIDTH) for rows in (64, 32, 32)))
        attended = graph.attention(*heads, scoring=Scoring(0.3, rotary_of(32)), layer=layer)
        (x,) = graph.linear(attended, projection(WIDTH, 64), add_to=x)
    gate, up = projection(32, WIDTH), projection(32, WIDTH)
    (inner,) = graph.linear(normed(graph.select_outputs(x)), gate, up, activation="silu", gated=True)
    graph.linear(inner, projection(VOCABULARY, 32))
    return graph


def held_as(graph, dtype):
    return {each: Encoding(dtype) for each in graph.weights() if len(each.shape) == 2}


def step(*chunks):
    """Greedy, with an output for each chunk's last token."""
    batch = batch_of(chunks)
    batch.sampling_rows["given_token"] = -1
    return replace(
        batch,
        output_rows=batch.chunks[:, 1].cumsum(dtype=np.int32) - 1,
        sampling_rows=batch.sampling_rows[: len(chunks)],
    )


def assert_near(found, expected, tolerance=1e-5):
    assert np.linalg.norm(found.logits - expected.logits) <= tolerance * np.linalg.norm(expected.logits)


@pytest.mark.parametrize(
    ("dtype", "kv_cache", "tolerance"),
    [("Q8", "Q8", 1e-2), ("BF16", "F16", 3e-2), pytest.param("F16", "F16", 4e-3, marks=pytest.mark.slow)],
)
def test_sixteen_bits_cost_only_their_rounding(dtype, kv_cache, tolerance):
    """The tolerance is eight roundings, and with the Q8 cache a few codes that those tip over."""
    graph, prompt = decoder(), np.arange(130) % VOCABULARY  # long enough for packed weights to be expanded
    ours, reference = (load(each, graph, held_as(graph, dtype), kv_cache) for each in (cuda(), REFERENCE))
    for batch in (step((prompt, 0, range(9)), ([3], 0, [20])), step(([5], 130, range(9)))):
        assert_near(ours.run(batch), reference.run(batch), tolerance)


def test_a_replay_serves_other_sequences_and_its_padding_touches_no_cache(monkeypatch):
    monkeypatch.setattr("tokenmill.backends.cuda.device.Interpreter.compiles", True)
    monkeypatch.setattr("tokenmill.backends.cuda.model_runner.BUCKETS", (4,))
    monkeypatch.setattr("tokenmill.backends.cuda.rehearsals._chunk_lengths", lambda _: [np.int32([19, 1])])
    graph = decoder()
    ours, reference = load(cuda(), graph), load(REFERENCE, graph)
    ours.warm_up(3)
    steps = [
        step(([1, 2, 3], 0, [0])),  # padding has zeros for its indices, and so would write to this block
        step(([4], 0, [7]), ([5], 0, [3]), ([6], 3, [0]), ([7], 0, [9])),
        step(([8], 4, [0]), ([9, 10], 1, [3])),
    ]
    ours.trace_every_step = True
    for batch in steps:
        assert_near(ours.run(batch), reference.run(batch))
    assert set(ours._replays._graphs) == {(4, False), (4, True)}
    for found, expected in zip(ours.traces(), reference.traces(), strict=True):
        assert found.name == expected.name
        np.testing.assert_allclose(found.excerpt, expected.excerpt, atol=1e-4)


def test_a_step_beyond_what_warming_up_captures_goes_without_a_graph(monkeypatch):
    monkeypatch.setattr("tokenmill.backends.cuda.rehearsals._chunk_lengths", lambda _: [])
    graph = decoder(layers=0)
    ours, reference = load(cuda(), graph), load(REFERENCE, graph)
    ours.warm_up(8)
    for prompts in (9, 13):  # Drafts can bring eight users to 72 rows, whose bucket holds 96.
        batch = step(*((range(block, block + 8), 0, [block]) for block in range(prompts)))
        assert_near(ours.run(batch), reference.run(batch))
    assert max(bucket for bucket, _ in ours._replays._graphs) == 96


def test_steps_in_flight_pass_their_tokens_on():
    graph = decoder(layers=0)
    ours, reference = load(cuda(), graph), load(REFERENCE, graph)
    assert isinstance(ours, OverlappingRunner)
    first = step(([1], 0, [0]), ([2], 0, [1]))
    waits = [ours.launch(first), *(ours.launch(step(([~1], 1, [1]), ([~0], 1, [0]))) for _ in range(3))]
    expected = reference.run(first)
    for wait in waits:
        assert_near(wait(), expected)
        assert expected.tokens[0] != expected.tokens[1]
        expected = reference.run(step(([expected.tokens[1]], 1, [1]), ([expected.tokens[0]], 1, [0])))
        assert sum(trace.seconds for trace in ours.traces()) > 0
    with pytest.raises(ValueError, match="carried"):
        ours.launch(step(([~2], 0, [0])))


@pytest.mark.parametrize("kv_cache", ["Q8", pytest.param("F32", marks=pytest.mark.slow)])
def test_blocks_on_the_device_and_the_host_survive_a_swap(kv_cache):
    graph = new_graph(head_dim=32, layers=2)
    x = feed(graph, np.random.default_rng(0).standard_normal((VOCABULARY, 32)))
    for layer in range(2):
        x = graph.attention(x, x, x, scoring=Scoring(0.05), layer=layer)
    graph.select_outputs(x)
    runner = load(cuda(), graph, kv_cache=kv_cache, blocks=1)
    runner.resize_pools(pools_for(graph, kv_cache, 4, swap_blocks=2, host_layers=frozenset({1})))
    block = block_bytes(graph.cache_groups[0], kv_cache)
    assert (runner.pool_bytes, runner.host_pool_bytes, runner.swap_bytes) == (2 * block, 2 * block, 2 * block)
    whole = runner.run(step(([1, 2, 3, 4], 0, [2])))
    runner.copy_blocks([BlockCopy("swap_out", 0, 2, 1)])
    stored = np.concatenate(runner.read_block(0, 2)())
    runner.run(step(([5, 6, 7, 8], 0, [2])))
    runner.copy_blocks([BlockCopy("swap_in", 0, 1, 3)])
    runner.write_block(0, 1, stored)
    for restored in (3, 1):
        assert_near(runner.run(step(([4], 3, [restored]))), whole)


def test_a_collective_gets_the_steps_own_rows_once(monkeypatch):
    monkeypatch.setattr("tokenmill.backends.cuda.device.Interpreter.compiles", True)
    monkeypatch.setattr("tokenmill.backends.cuda.rehearsals._chunk_lengths", lambda _: [np.int32([2])])
    seen, graph = [], new_graph()

    def double(inputs, outputs):
        seen.append(tuple(inputs[0].shape))
        outputs[0][:] = 2 * inputs[0]

    rows = np.random.default_rng(0).standard_normal((5, 7), np.float32)
    graph.select_outputs(*graph.collective(double, feed(graph, rows), widths=[7]))
    runner = load(cuda(), graph)
    runner.warm_up(4)
    np.testing.assert_array_equal(runner.run(step(([4, 0, 2], 0, [0]))).logits, 2 * rows[[2]])
    assert seen == [(3, 7)]


@pytest.mark.parametrize("dtype", ["BF16", "Q8", "Q5", "Q3H"])
def test_the_plan_knows_what_weights_take(dtype):
    graph, backend = decoder(), cuda()
    planned = sum(matrix_bytes(each, dtype) if len(each.shape) == 2 else 4 * each.size for each in graph.weights())
    assert load(backend, graph, held_as(graph, dtype)).weight_bytes == planned
