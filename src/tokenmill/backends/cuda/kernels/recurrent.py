"""The ops with a recurrent state, whose layout ops/graph.py describes.

One program takes a whole chunk, for some columns of a convolution or one head of a recurrence, so no two programs share
any state. All lengths are read on the device, so a CUDA graph fits any of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import FUSED, ceil_div, loop, power_of_two
from tokenmill.backends.cuda.kernels.heads import BLOCK
from tokenmill.backends.cuda.kernels.rows import activate
from tokenmill.ops.cache import JOURNAL_TOKENS
from tokenmill.ops.graph import Convolution, Recurrence

# A chunk is its first row, its first position, its end and its table start, and then its row of Batch.states. Padding
# is all zeros, which makes a chunk without tokens.
CHUNK_FIELDS = 7
_CHUNK_FIELDS = tl.constexpr(CHUNK_FIELDS)
_JOURNAL = tl.constexpr(JOURNAL_TOKENS)
_CONVOLUTION_COLUMNS = 128
_STATE_FLOATS_PER_WARP = 2048  # A head's state stays in registers, 64 for each thread.


class States(NamedTuple):
    """Where one op finds the states of a step's chunks."""

    pool: Tensor  # [blocks, floats], from the op's own offset on
    chunks: Tensor  # [chunks · CHUNK_FIELDS]
    table: Tensor


@triton.jit
def _read_chunk(chunks):
    fields = chunks + tl.program_id(0) * _CHUNK_FIELDS
    first_row, first, end, table_start = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    block, settled, to_settle = tl.load(fields + 4), tl.load(fields + 5), tl.load(fields + 6)
    return first_row.to(tl.int64), first, end, table_start, block.to(tl.int64), settled, to_settle


@dataclass(frozen=True)
class _Ring:
    rows: int
    stride: int


@triton.jit
def _inputs_at(positions, mask, x, x_stride, first, kept, ring: tl.constexpr):
    """`x` points to the columns of position `first`. Earlier inputs come from the ring at `kept`, or are zeros."""
    own = tl.load(x + (positions - first).to(tl.int64) * x_stride, mask & (positions >= first), other=0.0)
    is_kept = mask & (positions < first) & (positions >= 0)
    return own + tl.load(kept + positions % ring.rows * ring.stride, is_kept, other=0.0)


@triton.jit
def _convolve(
    x, x_stride, kernel, bias, out, width, pool, block_stride, chunks, table,
    taps: tl.constexpr, activation: tl.constexpr, ring: tl.constexpr, tile: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    """A tile has at least as many rows as the ring."""
    first_row, first, end, table_start, block, settled, to_settle = _read_chunk(chunks)
    rows = tl.arange(0, tile)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    inside, own, kept = columns < width, x + first_row * x_stride + columns, pool + block * block_stride + columns

    for start in loop(first, end, tile):
        mask = inside & (start + rows < end)
        sums = tl.full((tile, tile_columns), 0, tl.float32)
        for tap in tl.static_range(taps):
            inputs = _inputs_at(start + rows + (tap + 1 - taps), mask, own, x_stride, first, kept, ring)
            sums += inputs * tl.load(kernel + columns * taps + tap, inside, other=0.0)
        if bias is not None:
            sums += tl.load(bias + columns, inside, other=0.0)
        tl.store(out + (first_row + start - first + rows) * width + columns, activate(sums, activation), mask)

    for entry in loop(settled // BLOCK, to_settle // BLOCK, 1):
        snapshot = tl.load(table + table_start + entry).to(tl.int64)
        if snapshot >= 0:
            latest, wanted = (entry + 1) * BLOCK - 1 - rows, inside & (rows < taps - 1)
            places = pool + snapshot * block_stride + columns + latest % ring.rows * ring.stride
            tl.store(places, _inputs_at(latest, wanted, own, x_stride, first, kept, ring), wanted)

    tl.debug_barrier()  # Every thread has now read what it needs of the old ring.
    newest = end - 1 - rows
    is_new = inside & (rows < ring.rows) & (newest >= first)
    new_inputs = tl.load(own + (newest - first).to(tl.int64) * x_stride, is_new)
    tl.store(kept + newest % ring.rows * ring.stride, new_inputs, is_new)


def convolve(op: Convolution, x: Tensor, vectors: Sequence[Tensor | None], states: States, out: Tensor) -> None:
    """`vectors` are the kernel and the bias. Rows that no chunk covers are left as they come."""
    ring, width = _Ring(*op.ring_shape), x.shape[1]
    _convolve[len(states.chunks) // CHUNK_FIELDS, ceil_div(width, _CONVOLUTION_COLUMNS)](
        x, x.stride(0), *vectors, out, width, states.pool, states.pool.stride(0), states.chunks, states.table,
        op.taps, op.activation, ring, power_of_two(ring.rows), _CONVOLUTION_COLUMNS, num_warps=8, **FUSED,
    )  # fmt: skip


@dataclass(frozen=True)
class _Head:
    """The sizes of a Recurrence's head, under the op's own names."""

    key_dim: int
    value_dim: int
    padded_value_dim: int
    entry_floats: int
    head_floats: int


@triton.jit
def _softplus(x):
    """Where adding 1 would round most of a small power away, a series takes over."""
    power = tl.exp(x)
    series = power * (1 - power * (1 / 2 - power * (1 / 3 - power / 4)))
    return tl.where(x > 20, x, tl.where(power < 0.02, series, tl.log(1 + power)))


@triton.jit
def _keep(state, tokens, to_settle, block, snapshots, pool, block_stride, places, mask):
    """Writes the state after so many tokens wherever it is due."""
    if tokens == to_settle:
        tl.store(pool + block * block_stride + places, state, mask)
    if (tokens % BLOCK == 0) & (tokens <= to_settle):
        snapshot = tl.load(snapshots + tokens // BLOCK - 1).to(tl.int64)
        if snapshot >= 0:
            tl.store(pool + snapshot * block_stride + places, state, mask)


@triton.jit
def _recur(
    queries, query_stride, keys, key_stride, values, value_stride, steps, step_stride, rates, rate_stride,
    key_heads, decays, step_biases, skips, out, out_stride, pool, block_stride, chunks, table,
    sizes: tl.constexpr, tile_keys: tl.constexpr, tile_values: tl.constexpr,
):  # fmt: skip
    first_row, first, end, table_start, block, settled, to_settle = _read_chunk(chunks)
    head, key_dims, value_dims = tl.program_id(1), tl.arange(0, tile_keys), tl.arange(0, tile_values)
    in_key, in_value = key_dims < sizes.key_dim, value_dims < sizes.value_dim
    key_columns = tl.load(key_heads + head) * sizes.key_dim + key_dims
    value_columns = head * sizes.value_dim + value_dims
    decay, step_bias = tl.load(decays + head), tl.load(step_biases + head)

    heads = pool + head * sizes.head_floats
    places, mask = key_dims[:, None] * sizes.padded_value_dim + value_dims[None, :], in_key[:, None] & in_value[None, :]
    journal = heads + block * block_stride + sizes.key_dim * sizes.padded_value_dim
    state = tl.full((tile_keys, tile_values), 0, tl.float32)
    if settled > 0:
        state = tl.load(heads + block * block_stride + places, mask, other=0.0)

    for position in loop(settled, first, 1):  # An earlier step has drafted these tokens, and they were accepted.
        noted = journal + position % _JOURNAL * sizes.entry_floats
        noted_update = tl.load(noted + value_dims, in_value, other=0.0)
        noted_key = tl.load(noted + sizes.padded_value_dim + key_dims, in_key, other=0.0)
        state *= tl.load(noted + sizes.padded_value_dim + sizes.key_dim)
        state += noted_key[:, None] * noted_update[None, :]
        _keep(state, position + 1, to_settle, block, table + table_start, heads, block_stride, places, mask)
    tl.debug_barrier()  # Every thread has now read the old journal.

    for position in loop(first, end, 1):
        row = first_row + position - first
        query = tl.load(queries + row * query_stride + key_columns, in_key, other=0.0)
        key = tl.load(keys + row * key_stride + key_columns, in_key, other=0.0)
        value = tl.load(values + row * value_stride + value_columns, in_value, other=0.0)
        step = _softplus(tl.load(steps + row * step_stride + head) + step_bias)
        factor = tl.exp(step * decay)
        state *= factor
        if rates is None:
            update = step * value
        else:
            rate = 1 / (1 + tl.exp(-tl.load(rates + row * rate_stride + head)))
            update = rate * (value - tl.sum(state * key[:, None], 0))
        state += key[:, None] * update[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skips is not None:
            result += tl.load(skips + head) * value
        tl.store(out + row * out_stride + value_columns, result, in_value)
        if position >= to_settle:
            entry = journal + position % _JOURNAL * sizes.entry_floats
            tl.store(entry + value_dims, update, in_value)
            tl.store(entry + sizes.padded_value_dim + key_dims, key, in_key)
            tl.store(entry + sizes.padded_value_dim + sizes.key_dim, factor)
        _keep(state, position + 1, to_settle, block, table + table_start, heads, block_stride, places, mask)


def recur(
    op: Recurrence, inputs: Sequence[Tensor], vectors: Sequence[Tensor | None], states: States, out: Tensor
) -> None:
    """`vectors` are the key heads, the decay, the step bias and the skip. Padding rows are left as they come."""
    sizes = _Head(op.key_dim, op.value_dim, op.padded_value_dim, op.entry_floats, op.head_floats)
    tile_keys, tile_values = power_of_two(op.key_dim), power_of_two(op.value_dim)
    sources = [each for x in inputs for each in (x, x.stride(0))]
    no_rates = () if op.is_delta_rule else (None, 0)
    _recur[len(states.chunks) // CHUNK_FIELDS, len(op.key_heads)](
        *sources, *no_rates, *vectors, out, out.stride(0), states.pool, states.pool.stride(0), states.chunks,
        states.table, sizes, tile_keys, tile_values,
        num_warps=min(16, max(4, tile_keys * tile_values // _STATE_FLOATS_PER_WARP)), **FUSED,
    )  # fmt: skip
