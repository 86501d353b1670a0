"""Products with weights. They give raw sums, [parts, rows, width], which the next kernel adds up as it reads them.

A short step is bound by reading the weights. Those are unpacked in registers and are the tensor cores' tall operand, so
that 16 tokens cost no more than one. A matrix has too few tiles to occupy a GPU, so its columns are dealt out to
several parts. A long step is bound by arithmetic, and expands packed weights for cuBLAS.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import FUSED, ceil_div, dot, loop, power_of_two
from tokenmill.backends.cuda.kernels.tuning import TUNING
from tokenmill.backends.cuda.kernels.unpack import load_delta, load_span, read_rows
from tokenmill.backends.cuda.memory import EXPANDED_ELEMENTS
from tokenmill.backends.cuda.weights.matrix import Matrix

_MAX_INPUT_TILE = 64 * 128  # tokens times columns
# Without a limit on a thread's registers, ptxas spills some to fit a fourth program into a multiprocessor.
_NARROW_TILE_REGISTERS = 168  # With so many, three programs fit.
_MAX_REGISTERS = 255


class Routes(NamedTuple):
    """Which rows go to which expert. A pair is one of a row's choices: rank · rows + row."""

    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, rows], as many as the count
    shares: Tensor  # [pairs]


@triton.jit(do_not_specialize=["input_rows", "parts", "capacity"])
def _product(
    x, x_stride, input_rows, data, delta_starts, deltas, height, width, outputs, sums, part_stride, sums_stride, parts,
    experts, counts, pairs, capacity, biases,
    form: tl.constexpr, span: tl.constexpr, tile_outputs: tl.constexpr, tile_tokens: tl.constexpr,
):  # fmt: skip
    """With experts, the matrix is theirs stacked, `outputs` rows each, and the grid's last axis picks one of them."""
    part = tl.program_id(1) % parts
    columns = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)
    rows = tl.program_id(2) * outputs + tl.minimum(columns, outputs - 1)
    count = input_rows
    if experts is not None:
        expert = tl.load(experts + tl.program_id(2))
        count = tl.load(counts + expert)
    for first in loop(tl.program_id(1) // parts * tile_tokens, count, tl.num_programs(1) // parts * tile_tokens):
        tokens = first + tl.arange(0, tile_tokens)
        live = tokens < count
        if experts is not None:
            tokens = tl.load(pairs + expert * capacity + tokens, live, other=0)
        inputs = x + (tokens % input_rows).to(tl.int64)[None, :] * x_stride
        total = tl.full((tile_outputs, tile_tokens), 0, tl.float32)
        for index in loop(part, (width + span - 1) // span, parts):
            along = index * span + tl.arange(0, span)[:, None]
            activations = tl.load(inputs + along, live[None, :] & (along < width), other=0.0)
            total = dot(load_span(data, height, width, rows, index, form, span, activations.dtype), activations, total)
        if deltas is not None:
            starts, ends = tl.load(delta_starts + rows), tl.load(delta_starts + rows + 1)
            for entry in loop(part, tl.max(ends - starts), parts):
                column, delta = load_delta(deltas, starts + entry, ends)
                total += delta[:, None] * tl.load(inputs + column[:, None], live[None, :], other=0.0).to(tl.float32)
        if biases is not None:
            total += tl.load(biases + rows)[:, None]
        places = part * part_stride + tokens.to(tl.int64)[None, :] * sums_stride + columns[:, None]
        tl.store(sums + places, total, live[None, :] & (columns < outputs)[:, None])


def multiply(x: Tensor, matrices: Sequence[Matrix], dtype: torch.dtype, processors: int) -> Tensor:
    """The matrices' products side by side. They are float32, or `dtype` where that costs nothing."""
    parts = min(_parts(len(x), matrix, processors) for matrix in matrices)
    if parts > 1 or any(matrix.operand_dtype != dtype for matrix in matrices):
        dtype = torch.float32
    sums = x.new_empty((parts, len(x), sum(matrix.rows for matrix in matrices)), dtype=dtype)
    if not len(x):
        return sums
    for matrix, share in zip(matrices, sums.split([matrix.rows for matrix in matrices], 2), strict=True):
        operand = x.to(matrix.operand_dtype)
        if not matrix.form:
            _multiply_floats(operand, matrix.data, share[0])
        elif _is_expanded(len(x), matrix):
            _multiply_expanded(operand, matrix, share[0])
        else:
            _launch(operand, matrix, share, len(x))
    return sums


def multiply_routed(
    x: Tensor, stack: Matrix, biases: Tensor | None, experts: Tensor, routes: Routes, sums: Tensor
) -> None:
    """Fills the pairs in `sums` that go to `experts`, whose matrices `stack` holds. `x` has rows, or pairs.

    `sums` has a single part, so the `biases`, one for each row of the stack, are added here.
    """
    usual_tokens = ceil_div(sums.shape[1], len(routes.counts))
    _launch(x.to(stack.operand_dtype), stack, sums, usual_tokens, experts, routes, biases)


def _is_expanded(tokens: int, matrix: Matrix) -> bool:
    return tokens > TUNING.max_unpacking_tokens and matrix.deltas is None


def _parts(tokens: int, matrix: Matrix, processors: int) -> int:
    if not matrix.form or tokens > TUNING.max_unpacking_tokens:
        return 1
    tiles = ceil_div(matrix.rows, TUNING.product_outputs) * max(1, tokens // 32)  # more tokens make more sums to write
    wanted = power_of_two(ceil_div(TUNING.product_programs * processors, tiles))
    return min(wanted, TUNING.max_product_parts, power_of_two(matrix.form.spans(matrix.columns) + 1) // 2)


def _launch(
    x: Tensor,
    matrix: Matrix,
    sums: Tensor,
    tokens: int,
    experts: Tensor | None = None,
    routes: Routes | None = None,
    biases: Tensor | None = None,
) -> None:
    parts, _, outputs = sums.shape
    span = matrix.form.span if matrix.form else 128 // matrix.data.itemsize
    tile_tokens = min(max(16, power_of_two(tokens)), _MAX_INPUT_TILE // max(128, span))
    is_widest = tile_tokens * span == _MAX_INPUT_TILE  # It gives up a stage to fit 99 KiB of shared memory.
    registers = _NARROW_TILE_REGISTERS if tile_tokens == 16 and span <= 128 else _MAX_REGISTERS
    grid = ceil_div(outputs, TUNING.product_outputs), parts * ceil_div(tokens, tile_tokens), matrix.rows // outputs
    routing = (experts, routes.counts, routes.pairs, routes.pairs.shape[1]) if routes else (None, None, None, 0)
    _product[grid](
        x, x.stride(0), len(x), matrix.data, matrix.delta_starts, matrix.deltas, matrix.rows, matrix.columns, outputs,
        sums, sums.stride(0), sums.stride(1), parts, *routing, biases,
        matrix.form, span, TUNING.product_outputs, tile_tokens,
        num_warps=TUNING.product_warps, num_stages=TUNING.product_stages - is_widest, maxnreg=registers, **FUSED,
    )  # fmt: skip


def _multiply_expanded(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    step = max(1, EXPANDED_ELEMENTS // matrix.columns // 256) * 256
    room = x.new_empty((min(step, matrix.rows), matrix.columns))
    for start in range(0, matrix.rows, step):
        _multiply_floats(x, read_rows(matrix, room[: matrix.rows - start], None, start), out[:, start : start + step])


def _multiply_floats(x: Tensor, weights: Tensor, out: Tensor) -> None:
    if x.is_cpu:  # PyTorch has float32 sums of 16-bit operands only on a GPU
        out.copy_(x.float() @ weights.float().T)
    elif out.dtype == x.dtype:
        torch.mm(x, weights.T, out=out)
    else:
        torch.mm(x, weights.T, out_dtype=out.dtype, out=out)
