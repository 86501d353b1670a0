"""Readies a step's heads for attention in one launch: rotates queries and keys, and puts keys and values in the cache.

A layer's cache is [blocks, 2, kv_heads, 16, head_dim], keys first. In Q8 the elements are codes plus 128, heads are
padded to whole groups of 32, and a second tensor has an F16 scale for each group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import FUSED, ceil_div, power_of_two, sum_parts, tile_rows
from tokenmill.backends.cuda.memory import KV_GROUP
from tokenmill.ops.cache import BLOCK_TOKENS

BLOCK = tl.constexpr(BLOCK_TOKENS)
GROUP = tl.constexpr(KV_GROUP)


class LayerCache(NamedTuple):
    elements: Tensor
    scales: Tensor | None = None


class Turns(NamedTuple):
    """A Rotary at the step's positions."""

    table: Tensor  # [tokens, 2 · pairs]: the cosines, then the sines
    adjacent_pairs: bool


@triton.jit
def cache_rows(table, slots, live, head, kv_heads: tl.constexpr):
    """Where keys lie, counted in heads of one token. Values lie kv_heads · BLOCK further on.

    A slot is a place in the block table times BLOCK, plus a place in that block. Without a table, blocks are in order.
    """
    slots = slots.to(tl.uint32)  # a signed division is several instructions
    blocks = (slots // BLOCK).to(tl.int32)
    if table is not None:
        blocks = tl.load(table + blocks, live, other=0)
    return (blocks.to(tl.int64) * 2 * kv_heads + head) * BLOCK + (slots % BLOCK).to(tl.int64)


@triton.jit
def _load_heads(source, tokens, head, dims, mask, turns, shape: tl.constexpr):
    pointer, part_stride, stride = source
    start = pointer + tokens.to(tl.int64) * stride + head * shape.head_dim
    x = sum_parts(start + dims, mask, part_stride, shape.parts)
    if turns is not None:
        pairs: tl.constexpr = shape.pairs
        if shape.adjacent_pairs:
            pair, partner, is_first = dims // 2, dims ^ 1, dims % 2 == 0
        else:
            pair, partner, is_first = dims % pairs, (dims + pairs) % (2 * pairs), dims < pairs
        turning = mask & (dims < 2 * pairs)
        cosines = tl.load(turns + tokens * 2 * pairs + pair, turning, other=1.0)
        sines = tl.load(turns + tokens * 2 * pairs + pairs + pair, turning, other=0.0)
        x = x * cosines + sum_parts(start + partner, turning, part_stride, shape.parts) * tl.where(
            is_first, -sines, sines
        )
    return x


@triton.jit
def _store_heads(x, elements, scales, rows, live, dims, head_dim: tl.constexpr):
    if scales is None:
        tl.store(elements + rows * head_dim + dims, x, live & (dims < head_dim))
    else:
        groups: tl.constexpr = (head_dim + GROUP - 1) // GROUP
        grouped = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP, GROUP))
        steps = (tl.max(tl.abs(grouped), 2) / 127 + tl.sum(grouped * 0, 2)).to(tl.float16)  # the sum keeps a NaN
        inverse = tl.where(steps > 0, 1 / steps.to(tl.float32), 0.0)[:, :, None]
        codes = tl.minimum(tl.maximum(grouped * inverse + 128.5, 1.0), 255.0).to(tl.int32)
        tl.store(elements + rows * groups * GROUP + dims, tl.reshape(codes, x.shape), live & (dims < groups * GROUP))
        group = tl.arange(0, x.shape[1] // GROUP)[None, :]
        tl.store(scales + rows * groups + group, steps, live & (group < groups))


@triton.jit(do_not_specialize=["count", "query_tiles", "key_tiles"])
def _prepare(
    query, key, value, count, query_tiles, key_tiles, turns, slots, table, queries, elements, scales,
    shape: tl.constexpr, tile: tl.constexpr, tile_dims: tl.constexpr,
):  # fmt: skip
    program, dims = tl.program_id(0), tl.arange(0, tile_dims)[None, :]
    if program < query_tiles:
        if queries is not None:
            flat = program * tile + tl.arange(0, tile)[:, None]
            mask = (flat < count * shape.heads) & (dims < shape.head_dim)
            x = _load_heads(query, flat // shape.heads, flat % shape.heads, dims, mask, turns, shape)
            tl.store(queries + flat.to(tl.int64) * shape.head_dim + dims, x, mask)
    elif slots is not None:
        flat = (program - query_tiles) % key_tiles * tile + tl.arange(0, tile)[:, None]
        tokens, head = flat // shape.kv_heads, flat % shape.kv_heads
        slot = tl.load(slots + tokens, tokens < count, other=-1)
        rows, mask = cache_rows(table, slot, slot >= 0, head, shape.kv_heads), (slot >= 0) & (dims < shape.head_dim)
        if program < query_tiles + key_tiles:
            x = _load_heads(key, tokens, head, dims, mask, turns, shape)
        else:
            x = _load_heads(value, tokens, head, dims, mask, None, shape)
            rows += shape.kv_heads * BLOCK
        _store_heads(x, elements, scales, rows, slot >= 0, dims, shape.head_dim)


@dataclass(frozen=True)
class _Shape:
    heads: int
    kv_heads: int
    head_dim: int
    parts: int
    pairs: int
    adjacent_pairs: bool


def prepare_heads(
    sources: Sequence[Tensor],
    queries: Tensor | None,
    turns: Turns | None,
    cache: LayerCache,
    slots: Tensor | None,
    table: Tensor | None,
    head_dim: int,
) -> None:
    """`sources` are the query if `queries` is to be filled, then the key and the value if there are `slots`.

    Each is [parts, tokens, width]. A negative slot marks padding.
    """
    query, key, value = sources[0], sources[-min(2, len(sources))], sources[-1]
    parts, count, _ = query.shape
    heads, kv_heads = query.shape[2] // head_dim, cache.elements.shape[2]
    rotation = (turns.table.shape[1] // 2, turns.adjacent_pairs) if turns else (0, False)
    tile_dims = max(KV_GROUP, power_of_two(head_dim))
    tile = tile_rows(count * heads, 2 * tile_dims)
    query_tiles = 0 if queries is None else ceil_div(count * heads, tile)
    key_tiles = 0 if slots is None else ceil_div(count * kv_heads, tile)
    _prepare[(query_tiles + 2 * key_tiles,)](
        *((each, each.stride(0), each.stride(1)) for each in (query, key, value)), count, query_tiles, key_tiles,
        turns and turns.table, slots, table, queries, *cache,
        _Shape(heads, kv_heads, head_dim, parts, *rotation), tile, tile_dims, **FUSED,
    )  # fmt: skip
