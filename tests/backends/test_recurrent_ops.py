"""Convolutions and recurrences on every backend, against their formulas in float64, however a sequence is cut."""

from dataclasses import replace

import numpy as np
import pytest

from support.graphs import TARGETS, assert_repeats, backend_for, batch_of, feed, load, weight
from tokenmill.ops.cache import BLOCK_TOKENS, JOURNAL_TOKENS, NO_BLOCK, BlockCopy, CacheGroup, blocks_for
from tokenmill.ops.graph import Graph

pytestmark = [
    pytest.mark.parametrize("target", [*TARGETS, "reference"]),
    pytest.mark.filterwarnings("ignore:invalid value encountered"),
]
every_kind = pytest.mark.parametrize("kind", ["convolution", "delta rule", "mamba"])

TOKENS, BLOCKS = 36, 6
POISON = TOKENS  # All inputs of this token are NaN.
PROMPT = np.arange(TOKENS)


def token_rows(values):
    return np.concatenate([values.reshape(TOKENS, -1), np.full((1, values[0].size), np.nan)])


def record_convolution(graph, random, layer, width=150, taps=4, is_bare=False):
    x, kernel, bias = (random.standard_normal(shape) for shape in ((TOKENS, width), (width, taps), width))
    vectors = weight(kernel.ravel()), None if is_bare else weight(bias)
    graph.convolution(feed(graph, token_rows(x)), *vectors, layer=layer, activation=None if is_bare else "silu")
    sums = np.stack([np.convolve(x[:, column], kernel[column, ::-1])[:TOKENS] for column in range(width)], axis=1)
    return sums if is_bare else (sums + bias) / (1 + np.exp(-sums - bias))


def record_recurrence(graph, random, layer, is_delta_rule, key_heads=(1, 0, 1), key_dim=21, value_dim=40):
    """The expected result comes from the parallel form, which weighs all pairs of tokens and has no state."""
    heads = len(key_heads)
    queries, keys = random.standard_normal((2, TOKENS, max(key_heads) + 1, key_dim)) * key_dim**-0.5
    values = random.standard_normal((TOKENS, heads, value_dim))
    times, rates = random.standard_normal((2, TOKENS, heads)) * 2
    times[5], times[20, 0] = -12, 40  # These reach both ends of the softplus.
    decay, step_bias, skip = -np.geomspace(2, 0.01, heads), *random.standard_normal((2, heads))
    inputs = (queries, keys, values, times, rates)[: 4 + is_delta_rule]
    graph.recurrence(
        *(feed(graph, token_rows(each)) for each in inputs),
        layer=layer,
        key_heads=key_heads,
        decay=weight(decay),
        step_bias=weight(step_bias),
        skip=None if is_delta_rule else weight(skip),
    )
    steps, expected = np.log1p(np.exp(times + step_bias)), []
    for head, key_head in enumerate(key_heads):
        query, key, value = queries[:, key_head], keys[:, key_head], values[:, head]
        logs = np.cumsum(steps[:, head] * decay[head])
        decays = np.tril(np.exp(np.minimum(logs[:, None] - logs, 0)))
        if is_delta_rule:
            rate = 1 / (1 + np.exp(-rates[:, head, None]))
            updates = np.linalg.solve(np.eye(TOKENS) + rate * np.tril(decays * (key @ key.T), -1), rate * value)
        else:
            updates = steps[:, head, None] * value
        expected.append((decays * (query @ key.T)) @ updates + (0 if is_delta_rule else skip[head] * value))
    return np.concatenate(expected, axis=1)


def stateful(target, kind, threads=2, **sizes):
    """Gives a runner and its expected result for PROMPT. The op's state lies behind another layer's and op's."""
    groups = CacheGroup(kind="full", layers=(0,), kv_heads=1, head_dim=16), CacheGroup(kind="recurrent", layers=(1, 2))
    graph, random = Graph(3, groups), np.random.default_rng(0)
    for layer in (1, 2):
        record_convolution(graph, random, layer, width=3, taps=2)
    if kind == "convolution":
        expected = record_convolution(graph, random, 2, **sizes)
    else:
        expected = record_recurrence(graph, random, 2, kind == "delta rule", **sizes)
    graph.size_states()
    return load(backend_for(target, threads), graph, blocks=BLOCKS), expected


def chunk(token_ids, first, block=1, settled=None, drafted=0, snapshots=()):
    """`snapshots` maps a number of tokens to the block that is to get the state after them."""
    end = first + len(token_ids)
    row = [dict(snapshots).get((entry + 1) * BLOCK_TOKENS, NO_BLOCK) for entry in range(blocks_for(end))]
    return (token_ids, first, row), (block, first if settled is None else settled, end - drafted)


def step(*chunks):
    batch = batch_of([tokens for tokens, _ in chunks])
    table = np.concatenate([np.zeros_like(batch.block_table), batch.block_table])
    return replace(batch, block_table=table, states=np.array([state for _, state in chunks], np.int32))


def run(runner, *chunks):
    return runner.run(step(*chunks)).logits


def assert_same(target, found, expected):
    """NumPy's sums depend on the shapes, so the reference backend has no more than the GPU's promise."""
    assert np.isfinite(expected).all()
    assert_repeats("cuda" if target == "reference" else target, found, expected)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("convolution", {}),
        ("convolution", {"width": 64, "taps": 3, "is_bare": True}),
        ("delta rule", {}),
        ("delta rule", {"key_heads": (0, 0), "key_dim": 128, "value_dim": 128}),
        ("mamba", {}),
        ("mamba", {"key_heads": (0, 1), "key_dim": 32, "value_dim": 7}),
    ],
)
def test_a_recurrent_op_equals_its_formula(target, kind, sizes):
    runner, expected = stateful(target, kind, **sizes)
    np.testing.assert_allclose(run(runner, chunk(PROMPT, 0)), expected, rtol=1e-5, atol=2e-5)


@every_kind
def test_a_state_does_not_depend_on_steps_neighbours_threads_or_what_its_block_held(target, kind):
    whole = run(stateful(target, kind, threads=1)[0], chunk(PROMPT, 0))
    runner, found = stateful(target, kind, threads=3)[0], []
    assert np.isnan(run(runner, chunk([POISON] * 12, 0, drafted=JOURNAL_TOKENS))).all()
    for index, piece in enumerate(np.split(PROMPT, [1, 2, 4, 22, 35])):
        before, after = chunk([POISON], index, block=0), chunk([POISON], index, block=2)
        found.append(run(runner, before, chunk(piece, piece[0]), after)[1:-1])
    assert_same(target, np.concatenate(found), whole)


@every_kind
def test_a_sequence_resumes_from_its_snapshots(target, kind):
    runner, _ = stateful(target, kind)
    # The first snapshot needs inputs from the step before its own.
    head, tail = run(runner, chunk(PROMPT[:15], 0)), run(runner, chunk(PROMPT[15:], 15, snapshots={16: 4, 32: 3}))
    runner.copy_blocks([BlockCopy("clone", 1, 4, 0)])
    resumed = run(runner, chunk(PROMPT[16:20], 16, block=0), chunk(PROMPT[32:], 32, block=3))
    assert_same(target, resumed, np.concatenate([head, tail])[[16, 17, 18, 19, 32, 33, 34, 35]])


@every_kind
def test_a_rejected_draft_leaves_no_trace(target, kind):
    runner, _ = stateful(target, kind)
    whole, first, settled = run(runner, chunk(PROMPT, 0, block=0)), 0, 0
    # Each step has so many sure tokens, then drafted ones that will be accepted, and then rejected ones.
    for sure, right, wrong in [(0, 2, 1), (3, 0, 8), (1, 8, 0), (1, 3, 5), (0, 1, 2), (10, 0, 0), (3, 2, 1), (2, 0, 0)]:
        end = first + sure + right
        tokens, due = [*PROMPT[first:end], *[POISON] * wrong], {16: 4, 32: 3}
        found = run(runner, chunk(tokens, first, settled=settled, drafted=right + wrong, snapshots=due))
        assert_same(target, found[: sure + right], whole[first:end])
        first, settled = end, first + sure
    # The first snapshot was taken among accepted tokens, and the second just before a draft.
    resumed = run(runner, chunk(PROMPT[16:19], 16, block=4), chunk(PROMPT[32:35], 32, block=3))
    assert_same(target, resumed, whole[[16, 17, 18, 32, 33, 34]])


@every_kind
def test_a_draft_may_take_several_steps(target, kind):
    """A draft model proposes one token in each step, and settles none of them."""
    runner, _ = stateful(target, kind)
    whole = run(runner, chunk(PROMPT[:12], 0, block=0))
    found = [run(runner, chunk(PROMPT[:6], 0))]
    found += [run(runner, chunk([6 + n], 6 + n, settled=6, drafted=n + 1)) for n in range(3)]
    run(runner, chunk([POISON], 9, settled=6, drafted=4))
    found.append(run(runner, chunk(PROMPT[9:12], 9, settled=6)))
    assert_same(target, np.concatenate(found), whole)


@every_kind
def test_a_step_writes_only_its_own_state(target, kind):
    """On a GPU these three tokens are padded to four, and padding has zeros for its indices."""
    runner, _ = stateful(target, kind)
    run(runner, chunk(PROMPT[:3], 0, block=0), chunk(PROMPT[:2], 0, block=2))
    before = [np.concatenate(runner.read_block(1, block)()) for block in (0, 2)]
    run(runner, chunk([POISON] * 3, 0, drafted=1))
    np.testing.assert_array_equal([np.concatenate(runner.read_block(1, block)()) for block in (0, 2)], before)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (chunk([0], 0, block=BLOCKS), "outside the cache"),
        (chunk([0], 15, snapshots={16: BLOCKS}), "outside the cache"),
        (chunk([0], JOURNAL_TOKENS + 1, settled=0), "journal"),
        (chunk([0], 2, settled=3), "journal"),
        (chunk([0] * 10, 0, drafted=JOURNAL_TOKENS + 1), "journal"),
        (chunk([0], 0, drafted=-1), "journal"),
    ],
)
def test_a_state_out_of_range_is_refused_before_memory_is_touched(target, wrong, message):
    if target == "reference":
        pytest.skip("NumPy checks its own indices")
    with pytest.raises(ValueError, match=message):
        run(stateful(target, "mamba")[0], wrong)
