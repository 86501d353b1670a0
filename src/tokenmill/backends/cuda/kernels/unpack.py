"""Turns packed weights (weights/formats.py) into floats.

Integer-to-float conversion is too slow to keep up with memory. A code put under the exponent of 1024 is already the
F16 for 1024 + code, so two weights cost a shift, a logic operation, a subtraction and a multiply-add between them.

Between the loads and the product there are only constants, views and element-wise operations. Triton then unpacks in
the registers that the tensor cores read; a single `tl.arange` there sends every weight through shared memory instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import COMPILED, FUSED, ceil_div, loop, spread, tile_rows
from tokenmill.backends.cuda.weights.matrix import Matrix

FLOAT_SPAN = 128
# ((twins & mask | 1024) - origin) · scale + base, on both halves at once. Left alone, the compiler pairs up halves
# of different words, and spends two more instructions on each pair to shuffle them.
_SCALE_TWINS = tl.constexpr("""{
    .reg .b32 levels, origin, scale, base;
    lop3.b32 levels, $1, $2, 0x64006400, 0xEA;
    mov.b32 origin, {$3, $3};
    mov.b32 scale, {$4, $4};
    mov.b32 base, {$5, $5};
    sub.rn.f16x2 levels, levels, origin;
    fma.rn.f16x2 $0, levels, scale, base;
}""")


@triton.jit
def _section(data, cells, cell, first_word: tl.constexpr, dtype: tl.constexpr, count: tl.constexpr):
    """Loads `count` values for each of the given cells. A cell is one span of one row."""
    start = (data + cells.to(tl.int64) * first_word).to(tl.pointer_type(dtype))
    return tl.load(start + cell[:, None] * count + tl.arange(0, count)[None, :])


@triton.jit
def _alternate(first, second):
    """Joins two of [rows, n] into [rows, 2n], taking four columns of each in turn."""
    rows: tl.constexpr = first.shape[0]
    count: tl.constexpr = first.shape[1]
    both = tl.reshape(tl.join(first, second), (rows, count // 4, 4, 2))
    return tl.reshape(tl.permute(both, (0, 1, 3, 2)), (rows, 2 * count))


@triton.jit
def _plane(data, cells, cell, form: tl.constexpr, width: tl.constexpr):
    """Loads this plane's bits of each code as [rows, 64] twins, which are words with a code in each half."""
    below: tl.constexpr = form.bits - form.bits % (2 * width)  # the bits that wider planes hold
    words = _section(data, cells, cell, 4 * below, tl.uint32, 4 * width)
    for halving in tl.static_range(4):
        if 8 >> halving >= width:
            words = _alternate(words, words >> (8 >> halving))
    if not form.is_plain:
        words = words << below & (((1 << width) - 1 << below) * 0x10001)
    return words


@triton.jit
def _level(index, form: tl.constexpr):
    words = tl.where(index < 8, form.level_words[0], form.level_words[1])
    return (words >> (index % 8 * 8).to(tl.int64)).to(tl.uint32) & 255


@triton.jit
def _levels(data, cells, cell, form: tl.constexpr):
    """Gives [rows, span / 2] twins. In a plain format, the bits above each code are yet to be cleared."""
    twins = tl.full((cell.shape[0], 64), 0, tl.uint32)
    for power in tl.static_range(4):
        if form.bits & (1 << power):
            twins |= _plane(data, cells, cell, form, 1 << power)
    if form.paired:
        second = twins * 187 >> 11 & 0xF000F  # a division by 11, exact up to 120
        twins = _alternate(twins - 11 * second, second)
    if form.has_levels:
        twins = _level(twins & 15, form) | _level(twins >> 16, form) << 16
    return twins


@triton.jit
def _halves(twins):
    halves = tl.join(twins.to(tl.uint16), (twins >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)
    return tl.reshape(halves, (twins.shape[0], 2 * twins.shape[1]))


@triton.jit
def _scale(twins, scales, bases, form: tl.constexpr):
    """Computes the weights, in the type of the scales."""
    mask = tl.full(twins.shape, (form.max_code if form.is_plain else 255) * 0x10001, tl.uint32)
    if COMPILED and scales.dtype == tl.float16:
        origin = tl.full(twins.shape, 1024 + form.zero, tl.float16)
        operands = [twins, mask, origin, spread(scales, form.group // 2), spread(bases, form.group // 2)]
        weights = _halves(tl.inline_asm_elementwise(_SCALE_TWINS, "=r,r,r,h,h,h", operands, tl.uint32, True, 1))
    else:
        levels = (_halves(twins & mask | 0x64006400) - (1024.0 + form.zero)).to(scales.dtype)
        weights = levels * spread(scales, form.group) + spread(bases, form.group)
    return weights


@triton.jit
def _compact_scaling(fields, max_code: tl.constexpr, dtype: tl.constexpr):
    """A field's top 9 bits are a float of 5 and 4 bits from 2^-24 up, which read as F16 is 512 times too large."""
    if dtype == tl.float16:  # overflows for scales from 128 up, which makes the logits not finite
        scales = (fields >> 1 & 0x7FC0).to(tl.float16, bitcast=True) * (1 / 512)
    else:
        scales = ((fields.to(tl.uint32) >> 7 << 19) + (127 - 24 << 23)).to(tl.float32, bitcast=True)
    zeros = (fields & 127 | 0x6400).to(tl.float16, bitcast=True) - 1024.0
    return scales, scales * (zeros.to(dtype) * (-max_code / 128))


@triton.jit
def _group_values(data, cells, cell, first_word: tl.constexpr, form: tl.constexpr, dtype: tl.constexpr):
    """Loads a section that has a number for each group, which are the scales or the bases."""
    if form.scale_type == "BF16":
        values = _section(data, cells, cell, first_word, tl.uint16, form.groups).to(tl.uint32) << 16
        values = values.to(tl.float32, bitcast=True)
    elif form.scale_type == "F32":
        values = _section(data, cells, cell, first_word, tl.float32, form.groups)
    elif form.scale_type == "I8":
        values = _section(data, cells, cell, first_word, tl.int8, form.groups)
    else:
        values = _section(data, cells, cell, first_word, tl.float16, form.groups)
    return values.to(dtype)


@triton.jit
def _scaling(data, cells, cell, form: tl.constexpr, dtype: tl.constexpr):
    """Gives each group's scale and base."""
    if form.compact:
        fields = _section(data, cells, cell, form.code_words, tl.uint16, form.groups)
        scales, bases = _compact_scaling(fields, form.max_code, dtype)
    else:
        scales = _group_values(data, cells, cell, form.code_words, form, dtype)
        bases = tl.full(scales.shape, 0, dtype)
        if form.has_bases:
            bases = _group_values(data, cells, cell, form.code_words + form.scale_words, form, dtype)
        if form.factor_type == "F32":  # Such a factor alone may be too small for F16.
            scales = (scales * _section(data, cells, cell, form.words - 1, tl.float32, 1)).to(dtype)
        elif form.factor_type == "F16":
            factors = _section(data, cells, cell, form.words - 1, tl.uint32, 1)
            scales *= factors.to(tl.uint16).to(tl.float16, bitcast=True).to(dtype)
            if form.has_bases:
                bases *= -(factors >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(dtype)
    return scales, bases


@triton.jit
def load_span(data, height, width, rows, index, form: tl.constexpr, span: tl.constexpr, dtype: tl.constexpr):
    """Loads [rows, span] of a matrix of any type. Columns past its width hold arbitrary finite values."""
    if form is None:
        columns = index * span + tl.arange(0, span)[None, :]
        weights = tl.load(data + rows.to(tl.int64)[:, None] * width + columns, columns < width, other=0.0).to(dtype)
    else:
        cells, cell = tl.cast((width + span - 1) // span * height, tl.int32), index * height + rows
        scales, bases = _scaling(data, cells, cell, form, dtype)
        weights = _scale(_levels(data, cells, cell, form), scales, bases, form)
    return weights


@triton.jit
def load_delta(deltas, places, ends):
    """Gives the column and the value of the entries at these places, and zeros at or past their ends."""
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
        addend, 0 if addend is None else addend.stride(0), out, scale, matrix.form, span, dtype, tile, **FUSED,
    )  # fmt: skip
    return out
