"""Attention over a paged cache (heads.py), with a running softmax.

The heads that share a KV head lie next to each other among a program's queries, so that they read it once. A prompt is
cut into tall tiles. A decoding sequence has a short tile, and when those are too few to occupy the GPU, their keys are
dealt out to parts that a second kernel merges. All lengths are read on the device, so a CUDA graph fits any of them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import (
    FUSED,
    INTERPRETED,
    ceil_div,
    dot,
    loop,
    power_of_two,
    soft_cap,
    spread,
    tile_rows,
)
from tokenmill.backends.cuda.kernels.heads import BLOCK, GROUP, LayerCache, cache_rows
from tokenmill.backends.cuda.kernels.tuning import TUNING

SHORT_TILE = 16
# A tile is its sequence's first row, its tokens and their first position; its own first query, counted in tokens times
# sharing heads; then the table start and the number of keys, of the sequence itself and of its source.
TILE_FIELDS = 8
_TILE_FIELDS = tl.constexpr(TILE_FIELDS)
_LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Rules:
    """The constants of an Attention op."""

    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    cross: bool
    scale: float
    soft_cap: float | None
    window: int | None
    reach: int  # of the distance bias
    growth_rate: float  # These two are the Scoring's query growth. The rate is 0 without one.
    growth_period: int


@triton.jit
def _load_cached(elements, scales, rows, live, dims, head_dim: tl.constexpr, dtype: tl.constexpr):
    """Zeros where not live: a block may still hold another sequence's NaN."""
    if scales is None:
        cached = tl.load(elements + rows * head_dim + dims, live & (dims < head_dim), other=0.0).to(dtype)
    else:
        groups: tl.constexpr = (head_dim + GROUP - 1) // GROUP
        group = tl.arange(0, dims.shape[1] // GROUP)[None, :]
        steps = tl.load(scales + rows * groups + group, live & (group < groups), other=0.0)
        codes = tl.load(elements + rows * groups * GROUP + dims, live & (dims < groups * GROUP), other=0)
        levels = (codes.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - 1152.0  # as in unpack.py
        cached = levels.to(dtype) * spread(steps.to(dtype), GROUP)
    return cached


@triton.jit
def _score(products, distances, head, slopes, distance_bias, rules: tl.constexpr):
    """In powers of two."""
    scores = products * (rules.scale * _LOG2_E)
    if rules.soft_cap is not None:
        scores = soft_cap(scores, rules.soft_cap * _LOG2_E)
    if slopes is not None:
        scores -= tl.load(slopes + head) * _LOG2_E * tl.abs(distances)
    if distance_bias is not None:
        place = tl.minimum(tl.maximum(distances, -rules.reach), rules.reach) + rules.reach
        scores += tl.load(distance_bias + head * (2 * rules.reach + 1) + place) * _LOG2_E
    if rules.window:
        scores = tl.where(tl.abs(distances) < rules.window, scores, -float("inf"))
    return scores


@triton.jit(do_not_specialize=["part_rows"])
def _attend(
    queries, elements, scales, table, tiles, lookahead, slopes, distance_bias, sinks, out, log_totals, part_rows,
    rules: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr, tile_dims: tl.constexpr,
):  # fmt: skip
    sharing: tl.constexpr = rules.heads // rules.kv_heads
    kv_head, part = tl.program_id(0) % rules.kv_heads, tl.program_id(1)
    # Backwards, since a prompt's last tiles take longest.
    tile = tiles + (tl.num_programs(0) - 1 - tl.program_id(0)) // rules.kv_heads * _TILE_FIELDS
    first_row, count, first_position, first = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    table_start, end = tl.load(tile + (6 if rules.cross else 4)), tl.load(tile + (7 if rules.cross else 5))

    flat, dims = first + tl.arange(0, tile_queries)[:, None], tl.arange(0, tile_dims)[None, :]
    tokens, head = flat // sharing, kv_head * sharing + flat % sharing
    places, mask = (first_row + tokens).to(tl.int64) * rules.heads + head, (tokens < count) & (dims < rules.head_dim)
    query = tl.load(queries + places * rules.head_dim + dims, mask, other=0.0)

    start = 0
    own_end = first_position + tokens + 1
    if lookahead is not None:
        own_end += tl.load(lookahead + first_row + tokens, tokens < count, other=0)
        end = tl.minimum(end, tl.max(own_end))
    elif rules.causal:
        end = tl.minimum(end, first_position + (first + tile_queries - 1) // sharing + 1)
    if rules.window:
        start = tl.maximum(0, first_position + first // sharing - rules.window + 1)
    last_seen = tl.minimum(own_end, end) - 1 if rules.causal else end - 1

    highest = tl.full((tile_queries,), -1e30, tl.float32)
    total = tl.full((tile_queries,), 0, tl.float32)
    if sinks is not None:  # The first part starts as if it had seen one key, whose value is zeros.
        sink = tl.load(sinks + kv_head * sharing + (first + tl.arange(0, tile_queries)) % sharing) * _LOG2_E
        highest, total = tl.where(part == 0, sink, highest), tl.where(part == 0, 1.0, total)
    result = tl.full((tile_queries, tile_dims), 0, tl.float32)
    for first_key in loop(start + part * tile_keys, end, tl.num_programs(1) * tile_keys):
        positions = first_key + tl.arange(0, tile_keys)
        live = (positions < end)[:, None]
        rows = cache_rows(table, table_start * BLOCK + positions, positions < end, kv_head, rules.kv_heads)[:, None]
        keys = _load_cached(elements, scales, rows, live, dims, rules.head_dim, query.dtype)
        scores = dot(query, tl.trans(keys), tl.full((tile_queries, tile_keys), 0, tl.float32))
        if rules.growth_rate != 0:
            scores *= 1 + rules.growth_rate * tl.log(1.0 + (first_position + tokens) // rules.growth_period)
        scores = _score(scores, positions[None, :] - (first_position + tokens), head, slopes, distance_bias, rules)
        scores = tl.where(positions[None, :] <= last_seen, scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        highest, total = new_highest, total * decay + tl.sum(weights, 1)
        values = _load_cached(elements, scales, rows + rules.kv_heads * BLOCK, live, dims, rules.head_dim, query.dtype)
        result = dot(weights.to(query.dtype), values, result * decay[:, None])

    places += part * part_rows
    tl.store(out + places * rules.head_dim + dims, result / tl.where(total == 0, 1.0, total)[:, None], mask)
    if log_totals is not None:
        tl.store(log_totals + places, (highest + tl.log2(total))[:, None], tokens < count)


@triton.jit(do_not_specialize=["count"])
def _merge(
    results, log_totals, out, count,
    parts: tl.constexpr, head_dim: tl.constexpr, tile: tl.constexpr, tile_dims: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * tile + tl.arange(0, tile))[:, None]
    places, dims = tl.arange(0, parts)[None, :] * count + tl.minimum(rows, count - 1), tl.arange(0, tile_dims)
    logs = tl.load(log_totals + places)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    each = tl.load(results + places[:, :, None] * head_dim + dims[None, None, :], (dims < head_dim)[None, None, :])
    merged = tl.sum(each * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + rows * head_dim + dims[None, :], merged, (rows < count) & (dims < head_dim)[None, :])


def tall_tile(head_dim: int, dtype: torch.dtype) -> int:
    return max(SHORT_TILE, TUNING.prefill_queries // _bulk(head_dim, dtype))


def _bulk(head_dim: int, dtype: torch.dtype) -> int:
    """By how much tiles must shrink to fit registers and shared memory. Float32 has no tensor cores to help it."""
    if INTERPRETED:  # pays by the tile
        return 1
    return max(1, power_of_two(head_dim) // 128) * (4 if dtype == torch.float32 else 1)


def _prefill_stages(head_bytes: int, has_table: bool, rules: Rules) -> int:
    """So few that their buffers fit the 99 KiB of shared memory that the smaller chips have."""
    if rules.reach:  # each stage would hold a whole tile of the distance bias
        return 1
    stages = min(TUNING.prefill_stages, 3) if head_bytes > 256 else TUNING.prefill_stages
    return stages if has_table else ceil_div(stages, 2)  # looking up blocks takes every other stage


def attend(
    queries: Tensor,
    cache: LayerCache,
    table: Tensor | None,
    short_tiles: Tensor,
    tall_tiles: Tensor,
    lookahead: Tensor | None,
    biases: tuple[Tensor | None, Tensor | None, Tensor | None],
    rules: Rules,
    out: Tensor,
    processors: int,
) -> None:
    """`biases` are the slopes, the distance bias and the sinks. Rows that no tile covers are left as they come."""
    count, tile_dims = len(out) * rules.heads, max(GROUP.value, power_of_two(rules.head_dim))
    has_slopes = biases[0] is not None  # Their distances are as many as the scores, and need registers too.
    tile_keys = max(16, TUNING.attention_keys // _bulk(rules.head_dim, queries.dtype) // (1 + has_slopes))

    def launch(tiles: Tensor, height: int, results: Tensor, log_totals: Tensor | None, warps: int, stages: int) -> None:
        _attend[len(tiles) * rules.kv_heads, 1 if log_totals is None else len(log_totals)](
            queries, *cache, table, tiles, lookahead, *biases, results, log_totals, count,
            rules, height, tile_keys, tile_dims, num_warps=warps, num_stages=stages, **FUSED,
        )  # fmt: skip

    if len(tall_tiles):
        height = tall_tile(rules.head_dim, queries.dtype)
        warps = 8 if height * tile_dims >= 128 * 128 or rules.reach else 4
        stages = _prefill_stages(tile_dims * cache.elements.itemsize, table is not None, rules)
        launch(tall_tiles, height, out, None, warps, stages)
    if not len(short_tiles):
        return
    wanted = power_of_two(ceil_div(TUNING.decode_programs * processors, len(short_tiles) * rules.kv_heads))
    parts = 1 if len(tall_tiles) else min(wanted, TUNING.max_decode_parts)
    if parts == 1:
        launch(short_tiles, SHORT_TILE, out, None, TUNING.decode_warps, TUNING.decode_stages)
        return
    results = out.new_empty((parts, count, rules.head_dim), dtype=torch.float32)
    log_totals = results.new_empty((parts, count))
    launch(short_tiles, SHORT_TILE, results, log_totals, TUNING.decode_warps, TUNING.decode_stages)
    tile = tile_rows(count, parts * tile_dims)
    _merge[(ceil_div(count, tile),)](results, log_totals, out, count, parts, rules.head_dim, tile, tile_dims, **FUSED)
