"""Turns packed weights (weights/formats.py) into floats.

Integer-to-float conversion is too slow to keep up with memory. A code put under the exponent of 1024 is already the
F16 for 1024 + code, so two weights cost a shift, a logic operation, a subtraction and a multiply-add between them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import ceil_div, loop, spread, tile_rows
from tokenmill.backends.cuda.weights.matrix import Matrix
from tokenmill.quant.fields import IQ4_LEVELS

FLOAT_SPAN = 128
_LOW_LEVELS, _HIGH_LEVELS = map(tl.constexpr, (IQ4_LEVELS + 128).astype("u1").view("<i8").tolist())


@triton.jit
def _section(data, cells, cell, first_word: tl.constexpr, dtype: tl.constexpr, count: tl.constexpr):
    """`count` values for each of the given cells. A cell is one span of one row."""
    start = (data + cells.to(tl.int64) * first_word).to(tl.pointer_type(dtype))
    return tl.load(start + cell[:, None] * count + tl.arange(0, count)[None, :])


@triton.jit
def _plane(data, cells, cell, bits: tl.constexpr, width: tl.constexpr):
    """This plane's share of each code, as [rows, 64] with a code in each half of a word."""
    below: tl.constexpr = bits - bits % (2 * width)  # the bits that wider planes hold
    rows: tl.constexpr = cell.shape[0]
    words = tl.reshape(_section(data, cells, cell, 4 * below, tl.uint32, 4 * width), (rows, width, 1, 4))
    shifts = (tl.arange(0, 16 // width) * width).to(tl.uint32)[None, None, :, None]
    return tl.reshape((words >> shifts) << below & (((1 << width) - 1 << below) * 0x10001), (rows, 64))


@triton.jit
def _level(index):
    return (tl.where(index < 8, _LOW_LEVELS, _HIGH_LEVELS) >> (index % 8 * 8).to(tl.int64)).to(tl.uint32) & 255


@triton.jit
def _codes(data, cells, cell, form: tl.constexpr):
    """F16 [rows, span], less the format's zero."""
    rows: tl.constexpr = cell.shape[0]
    twins = tl.full((rows, 64), 0, tl.uint32)
    for power in tl.static_range(4):
        if form.bits & (1 << power):
            twins |= _plane(data, cells, cell, form.bits, 1 << power)
    if form.paired:
        both = tl.reshape(twins, (rows, 16, 1, 4))
        second = both * 187 >> 11 & 0xF000F  # a division by 11, exact up to 120
        is_first = tl.arange(0, 2)[None, None, :, None] == 0
        twins = tl.reshape(tl.where(is_first, both - 11 * second, second), (rows, 128))
    if form.nonlinear:
        twins = _level(twins & 15) | _level(twins >> 16) << 16
    twins |= 0x64006400
    halves = tl.join(twins.to(tl.uint16), (twins >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)
    return tl.reshape(halves, (rows, form.span)) - (1024.0 + form.zero)


@triton.jit
def _scaling(data, cells, cell, form: tl.constexpr):
    """Each group's scale and base, in float32. The base means nothing in a format that has none."""
    dtype: tl.constexpr = tl.uint16 if form.compact else tl.int8 if form.has_factors else tl.float16
    fields = _section(data, cells, cell, form.code_words, dtype, form.groups)
    if form.compact:
        bits = fields.to(tl.uint32)
        scales = ((bits >> 7 << 19) + (103 << 23)).to(tl.float32, bitcast=True)
        zeros = (bits & 127 | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        bases = scales * (zeros * (-form.max_code / 128))
    else:
        scales = fields.to(tl.float32)
        bases = scales
        if form.has_bases:
            bases = _section(data, cells, cell, form.code_words + form.scale_words, dtype, form.groups).to(tl.float32)
        if form.has_factors:
            factors = _section(data, cells, cell, form.words - 1, tl.uint32, 1)
            scales *= factors.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
            bases *= -(factors >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return scales, bases


@triton.jit
def load_span(data, height, width, rows, index, form: tl.constexpr, span: tl.constexpr, dtype: tl.constexpr):
    """[rows, span] of a matrix of any type. Columns past its width are finite, and no more."""
    if form is None:
        columns = index * span + tl.arange(0, span)[None, :]
        weights = tl.load(data + rows.to(tl.int64)[:, None] * width + columns, columns < width, other=0.0).to(dtype)
    else:
        cells, cell = tl.cast((width + span - 1) // span * height, tl.int32), index * height + rows
        scales, bases = _scaling(data, cells, cell, form)
        weights = _codes(data, cells, cell, form).to(dtype) * spread(scales.to(dtype), form.group)
        if form.compact or form.has_bases:
            weights += spread(bases.to(dtype), form.group)
    return weights


@triton.jit
def load_delta(deltas, places, ends):
    """The column and the value of the entries at these places; zeros at or past their ends."""
    entries = tl.load(deltas + places, places < ends, other=0)
    return entries >> 16 & 0xFFFF, entries.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["count", "offset"])
def _read_rows(
    data, delta_starts, deltas, height, width, indices, count, offset, addend, addend_stride, out,
    scale: tl.constexpr, form: tl.constexpr, span: tl.constexpr, dtype: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0) * tile + tl.arange(0, tile)
    rows = tl.minimum(places, count - 1)
    if indices is not None:
        rows = tl.load(indices + rows)
    rows += offset
    columns = tl.program_id(1) * span + tl.arange(0, span)[None, :]
    values = load_span(data, height, width, rows, tl.program_id(1), form, span, dtype)
    if deltas is not None:
        starts, ends = tl.load(delta_starts + rows), tl.load(delta_starts + rows + 1)
        for entry in loop(0, tl.max(ends - starts), 1):
            column, delta = load_delta(deltas, starts + entry, ends)
            values += tl.where(column[:, None] == columns, delta[:, None], 0.0).to(dtype)
    mask = (places < count)[:, None] & (columns < width)
    if scale != 1:
        values *= scale
    if addend is not None:
        values += tl.load(addend + places.to(tl.int64)[:, None] * addend_stride + columns, mask)
    tl.store(out + places.to(tl.int64)[:, None] * width + columns, values, mask)


def read_rows(
    matrix: Matrix, out: Tensor, indices: Tensor | None, offset: int, scale: float = 1, addend: Tensor | None = None
) -> Tensor:
    """out[i] = scale · matrix[indices[i] + offset] + addend[i]. Without indices, they are 0, 1, 2 and so on."""
    span = matrix.form.span if matrix.form else FLOAT_SPAN
    tile = tile_rows(len(out), span if indices is not None else span // 4)
    # For a product, round just as the kernel for short steps does.
    dtype = tl.float16 if indices is None and out.dtype == torch.float16 else tl.float32
    _read_rows[ceil_div(len(out), tile), ceil_div(matrix.columns, span)](
        matrix.data, matrix.delta_starts, matrix.deltas, matrix.rows, matrix.columns, indices, len(out), offset,
        addend, 0 if addend is None else addend.stride(0), out, scale, matrix.form, span, dtype, tile,
    )  # fmt: skip
    return out
