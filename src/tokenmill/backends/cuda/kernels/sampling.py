"""Draws a token from each row of logits: exactly, over the whole vocabulary, and without sorting. One program a row.

A filter first copies what clears a cheap, safe floor into a list, in the order of the ids. It then finds its threshold
by bisection on that list, which is usually a single tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import FUSED, ceil_div, loop, power_of_two
from tokenmill.backends.cuda.kernels.tuning import TUNING
from tokenmill.ops.batch import NO_TOKEN, SAMPLING_ROW

_DRAW_WORDS = tl.constexpr(SAMPLING_ROW.itemsize // 4)
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _tile(values, start, count, tile: tl.constexpr):
    places = start + tl.arange(0, tile)
    return places, tl.load(values + places, places < count, other=-_INFINITY)


@triton.jit
def _weigh(x, highest, inverse):
    """At the temperature 1 / inverse. With an inverse of 0 every token weighs 1, so a mass is a count."""
    return tl.where(x == -_INFINITY, 0.0, tl.exp((x - highest) * inverse))


@triton.jit
def _peaks(values, count, tile: tl.constexpr, short: tl.constexpr):
    """The highest value in each of `short` lanes, and whether all values are finite."""
    peaks, poison = tl.full((tile,), -_INFINITY, tl.float32), tl.full((tile,), 0, tl.float32)
    for start in loop(0, count, tile):
        places, x = _tile(values, start, count, tile)
        peaks, poison = tl.maximum(peaks, x), poison + tl.where(places < count, x * 0, 0.0)
    return tl.max(tl.reshape(peaks, (tile // short, short)), 0), tl.sum(poison) == 0


@triton.jit
def _mass(values, count, highest, inverse, tile: tl.constexpr):
    """And the first place of the highest value."""
    masses, firsts = tl.full((tile,), 0, tl.float32), tl.full((tile,), 1 << 30, tl.int32)
    for start in loop(0, count, tile):
        places, x = _tile(values, start, count, tile)
        masses += _weigh(x, highest, inverse)
        firsts = tl.where(x == highest, tl.minimum(firsts, places), firsts)
    return tl.sum(masses), tl.min(firsts)


@triton.jit
def _threshold(values, count, low, highest, inverse, target, tile: tl.constexpr):
    """The last of the fewest best values that weigh `target`, and how many equal to it they hold. None is under `low`.

    Each turn moves one end of the range to a value that occurs, so it ends whatever the weights are.
    """
    high, above = highest, tl.full((), 0, tl.float32)
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where((low <= pivot) & (pivot < high), pivot, low)
        mass, over, under = tl.full((), 0, tl.float32), high, low
        for start in loop(0, count, tile):
            x = _tile(values, start, count, tile)[1]
            mass += tl.sum(tl.where(x > pivot, _weigh(x, highest, inverse), 0.0))
            over = tl.minimum(over, tl.min(tl.where(x > pivot, x, _INFINITY)))
            under = tl.maximum(under, tl.max(tl.where(x > pivot, -_INFINITY, x)))
        enough = mass >= target
        low, high, above = tl.where(enough, over, low), tl.where(enough, high, under), tl.where(enough, above, mass)
    ties = tl.ceil(tl.div_rn(target - above, tl.maximum(_weigh(high, highest, inverse), 1e-30)))
    return high, tl.minimum(tl.maximum(ties, 1.0), 1e9).to(tl.int32)


@triton.jit
def _list_from(row, count, floor, values, ids, tile: tl.constexpr):
    """Lists the row's values from `floor` up, and gives their number."""
    kept = tl.full((), 0, tl.int32)
    tl.debug_barrier()
    for start in loop(0, count, tile):
        places, x = _tile(row, start, count, tile)
        keep = (x >= floor) & (x > -_INFINITY)
        targets = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(values + targets, x, keep)
        tl.store(ids + targets, places, keep)
        kept += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()
    return kept


@triton.jit
def _keep_best(values, ids, count, floor, highest, inverse, target, tile: tl.constexpr):
    """Cuts the list down to the fewest best that weigh `target`, and gives their number."""
    last, ties = _threshold(values, count, floor, highest, inverse, target, tile)
    kept = tl.full((), 0, tl.int32)
    for start in loop(0, count, tile):
        places, x = _tile(values, start, count, tile)
        tokens, tied = tl.load(ids + places, places < count), ((x == last) & (places < count)).to(tl.int32)
        keep = (x > last) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))
        targets = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.debug_barrier()  # the list shrinks in place
        tl.store(values + targets, x, keep)
        tl.store(ids + targets, tokens, keep)
        kept, ties = kept + tl.sum(keep.to(tl.int32)), ties - tl.sum(tied)
    tl.debug_barrier()
    return kept


@triton.jit
def _list_top(row, count, peaks, highest, wanted, values, ids, tile: tl.constexpr, short: tl.constexpr):
    """Lists the `wanted` best. Gives their number, fewer if the rest are barred, and a floor under them."""
    floor, target = tl.full((), -_INFINITY, tl.float32), tl.cast(wanted, tl.float32)
    if wanted <= short:  # the k-th best of any sample is a floor for the k-th best of all
        tl.store(values + tl.arange(0, short), peaks)
        tl.debug_barrier()
        floor = _threshold(values, short, tl.min(peaks), highest, 0.0, target, short)[0]
    kept = _list_from(row, count, floor, values, ids, tile)
    return _keep_best(values, ids, kept, floor, highest, 0.0, target, short), floor


@triton.jit
def _bar_below(values, count, floor, tile: tl.constexpr):
    for start in loop(0, count, tile):
        places, x = _tile(values, start, count, tile)
        tl.store(values + places, tl.where(x < floor, -_INFINITY, x), places < count)
    tl.debug_barrier()


@triton.jit
def _walk(values, count, highest, inverse, uniform, tile: tl.constexpr):
    """The place at which the running mass passes `uniform` of the whole."""
    total, best = _mass(values, count, highest, inverse, tile)
    remaining, start, found = uniform * total.to(tl.float64), tl.full((), 0, tl.int32), tl.full((), -1, tl.int32)
    while (found < 0) & (start < count):
        places, x = _tile(values, start, count, tile)
        weights = _weigh(x, highest, inverse)
        mass = tl.sum(weights).to(tl.float64)
        if remaining < mass:
            passed = (tl.cumsum(weights, 0) > remaining.to(tl.float32)) & (weights > 0)
            found = tl.minimum(tl.min(tl.where(passed, places, count)), tl.max(tl.where(weights > 0, places, -1)))
        remaining, start = remaining - mass, start + tile
    return tl.where(found < 0, best, found)  # rounding may leave a crumb


@triton.jit
def _sample_token(row, count, peaks, highest, draw, values, ids, tile: tl.constexpr, short: tl.constexpr):
    uniform, top_k = tl.load(draw.to(tl.pointer_type(tl.float64))), tl.load(draw + 4)
    inverse = 1 / tl.maximum(tl.load(draw + 2).to(tl.float32, bitcast=True), 1e-30)
    top_p = tl.load(draw + 3).to(tl.float32, bitcast=True)
    min_p = tl.load(draw + 5).to(tl.float32, bitcast=True)
    has_top_k = (top_k > 0) & (top_k < count)
    if has_top_k | (top_p < 1) | (min_p > 0):
        if has_top_k:
            kept, floor = _list_top(row, count, peaks, highest, top_k, values, ids, tile, short)
            total = _mass(values, kept, highest, inverse, short)[0]
        else:
            total = _mass(row, count, highest, inverse, tile)[0]
            # Even all tokens this light together weigh less than what top-p cuts off.
            least = tl.where(top_p < 1, (1 - top_p) * total / count / 2, min_p)
            floor = highest + tl.minimum(tl.log(least) / inverse, 0.0)
            kept = _list_from(row, count, floor, values, ids, tile)
        if top_p < 1:
            if kept <= short:
                kept = _keep_best(values, ids, kept, floor, highest, inverse, top_p * total, short)
            else:
                kept = _keep_best(values, ids, kept, floor, highest, inverse, top_p * total, tile)
        if min_p > 0:
            _bar_below(values, kept, highest + tl.log(min_p) / inverse, short)
        token = tl.load(ids + _walk(values, kept, highest, inverse, uniform, short))
    else:
        token = _walk(row, count, highest, inverse, uniform, tile)
    return token


@triton.jit(do_not_specialize=["is_adjusted"])
def _draw(
    logits, adjusted, is_adjusted, count, draws, values, ids, room, tokens, token_logits, log_totals,
    tile: tl.constexpr, short: tl.constexpr,
):  # fmt: skip
    output = tl.program_id(0).to(tl.int64)
    own, row, draw = logits + output * count, adjusted + output * count, draws + output * _DRAW_WORDS
    peaks, finite = _peaks(own, count, tile, short)
    highest = tl.max(peaks)
    total, token = _mass(own, count, highest, 1.0, tile)
    tl.store(log_totals + output, tl.where(finite, highest + tl.log(total), float("nan")))
    if is_adjusted:
        peaks = _peaks(row, count, tile, short)[0]
        highest = tl.max(peaks)
        token = _mass(row, count, highest, 1.0, tile)[1]
    given = tl.load(draw + 6)
    if finite & (given < 0) & (highest > -_INFINITY) & (tl.load(draw + 2).to(tl.float32, bitcast=True) > 0):
        token = _sample_token(
            row, count, peaks, highest, draw, values + output * room, ids + output * room, tile, short
        )
    token = tl.where(finite, tl.where(given >= 0, given, tl.where(highest > -_INFINITY, token, _NO_TOKEN)), 0)
    tl.store(tokens + output, token)
    tl.store(token_logits + output, tl.load(own + tl.where(token < 0, count - 1, token)))


@triton.jit(do_not_specialize=["wanted"])
def _best(
    logits, ranked, count, log_totals, wanted, values, ids, room, best_ids, best_values, best_logits,
    tile: tl.constexpr, short: tl.constexpr,
):  # fmt: skip
    output = tl.program_id(0).to(tl.int64)
    row, log_total, kept = ranked + output * count, tl.load(log_totals + output), tl.full((), 0, tl.int32)
    values, ids = values + output * room, ids + output * room
    if log_total == log_total:
        peaks = _peaks(row, count, tile, short)[0]
        kept = _list_top(row, count, peaks, tl.max(peaks), wanted, values, ids, tile, short)[0]
    for start in loop(0, wanted, short):
        places, x = _tile(values, start, kept, short)
        tokens, targets = tl.load(ids + places, places < kept, other=0), output * wanted + places
        tl.store(best_ids + targets, tokens, places < wanted)
        tl.store(best_values + targets, x, places < wanted)
        tl.store(best_logits + targets, tl.load(logits + output * count + tokens), places < wanted)


@triton.jit(do_not_specialize=["count"])
def _carry(token_ids, count, drawn, tile: tl.constexpr):
    places = tl.program_id(0) * tile + tl.arange(0, tile)
    given = tl.load(token_ids + places, places < count, other=0)
    tl.store(token_ids + places, tl.maximum(tl.load(drawn + (-1 - given), given < 0, other=0), 0), given < 0)


def draw(logits: Tensor, adjusted: Tensor, draws: Tensor, tokens: Tensor, own: Tensor, log_totals: Tensor) -> None:
    """Fills each row's token, that token's own logit, and the log of the row's total: NaN unless all are finite."""
    lists, tiles = _room(logits)
    _draw[(len(logits),)](
        logits, adjusted, int(adjusted is not logits), logits.shape[1], draws, *lists, tokens, own, log_totals, *tiles,
        num_warps=16, **FUSED,
    )  # fmt: skip


def find_best(logits: Tensor, ranked: Tensor, log_totals: Tensor, ids: Tensor, values: Tensor, own: Tensor) -> None:
    """Fills [rows, n] with the best by `ranked`, in the order of their ids: ids, those values, and their own logits."""
    lists, tiles = _room(logits)
    _best[(len(logits),)](
        logits, ranked, logits.shape[1], log_totals, len(ids) // len(logits), *lists, ids, values, own, *tiles,
        num_warps=16, **FUSED,
    )  # fmt: skip


def carry_tokens(token_ids: Tensor, drawn: Tensor) -> None:
    """Replaces each ~n by `drawn[n]`."""
    _carry[(ceil_div(len(token_ids), 256),)](token_ids, len(token_ids), drawn, 256, **FUSED)


def _room(logits: Tensor) -> tuple[tuple[Tensor, Tensor, int], tuple[int, int]]:
    """The lists with their stride, and the tiles for a row and for a list."""
    tile = min(TUNING.sampling_tile, max(32, power_of_two(logits.shape[1])))
    shape = len(logits), max(tile, logits.shape[1])
    return (logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int32), shape[1]), (tile, min(tile, 1024))
