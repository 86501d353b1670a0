"""What several kernels use, and the few things that Triton's interpreter needs done differently."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
COMPILED = tl.constexpr(not INTERPRETED)  # for use within kernels
# Every launch takes these options. Later Tritons no longer fuse a multiplication and an addition unless they are asked.
FUSED = {"enable_fp_fusion": True}


def _interpreted_range(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    """The interpreter's own fails on bounds that are not constants, from NumPy 2.4 on."""
    while start < stop:
        yield start
        start = start + step


loop = _interpreted_range if INTERPRETED else tl.range


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def power_of_two(value: int) -> int:
    """The least that is no smaller."""
    return 1 << max(0, value - 1).bit_length()


def tile_rows(rows: int, columns: int) -> int:
    """For one program of a kernel that streams rows. The interpreter pays by the program, a GPU wants many."""
    return min(power_of_two(rows), max(1, (1 << 16) // columns)) if INTERPRETED else max(1, 1024 // columns)


@triton.jit
def dot(left, right, sums):
    if COMPILED and left.dtype != tl.float32:
        sums = tl.dot(left, right, sums)
    else:  # the interpreter has no BF16 arithmetic
        sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="ieee")
    return sums


@triton.jit
def spread(fields, times: tl.constexpr):
    """[rows, n] -> [rows, n · times], each value repeated."""
    rows: tl.constexpr = fields.shape[0]
    count: tl.constexpr = fields.shape[1]
    return tl.reshape(tl.broadcast_to(fields[:, :, None], (rows, count, times)), (rows, count * times))


@triton.jit
def soft_cap(x, cap: tl.constexpr):
    """cap · tanh(x / cap). Near zero the exponentials cancel, and a series takes over."""
    ratio = x / cap
    square, decay = ratio * ratio, tl.exp(-2 * tl.abs(ratio))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.09, series, tl.where(x < 0, -cap, cap) * (1 - decay) / (1 + decay))


@triton.jit
def sum_parts(pointers, mask, part_stride, parts: tl.constexpr):
    """Adds up a split product. The order is fixed, so that the same step gives the same bits."""
    total = tl.load(pointers, mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, parts):
        total += tl.load(pointers + part * part_stride, mask, other=0.0).to(tl.float32)
    return total
