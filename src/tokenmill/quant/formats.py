"""This table of stored types is the only place that gives the sizes of their blocks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.quant import blocks, codebook_blocks, fp4_blocks, superblocks
from tokenmill.quant.fields import Bytes, Floats, Parts


class _Format(NamedTuple):
    block_values: int
    block_bytes: int
    decode: Callable[[Bytes], Floats | Parts]  # It takes [blocks, block_bytes].
    file_bits: float | None = None  # This is a weight's usual size in its file, where that is not made of these blocks.


def _float32(raw: Bytes) -> Floats:
    return raw.view("<f4")


def _bfloat16(raw: Bytes) -> Floats:
    return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)


_FORMATS = {
    "F32": _Format(1, 4, _float32),
    "F16": _Format(1, 2, lambda raw: raw.view("<f2").astype(np.float32)),
    "BF16": _Format(1, 2, _bfloat16),
    "Q8_0": _Format(32, 34, blocks.q8_0),
    "Q5_1": _Format(32, 24, blocks.q5_1),
    "Q5_0": _Format(32, 22, blocks.q5_0),
    "Q4_1": _Format(32, 20, blocks.q4_1),
    "Q4_0": _Format(32, 18, blocks.q4_0),
    "IQ4_NL": _Format(32, 18, blocks.iq4_nl),
    "Q6_K": _Format(256, 210, superblocks.q6_k),
    "Q5_K": _Format(256, 176, superblocks.q5_k),
    "Q4_K": _Format(256, 144, superblocks.q4_k),
    "Q3_K": _Format(256, 110, superblocks.q3_k),
    "Q2_K": _Format(256, 84, superblocks.q2_k),
    "IQ4_XS": _Format(256, 136, superblocks.iq4_xs),
    "IQ3_S": _Format(256, 110, codebook_blocks.iq3_s),
    "IQ3_XXS": _Format(256, 98, codebook_blocks.iq3_xxs),
    "IQ2_S": _Format(256, 82, codebook_blocks.iq2_s),
    "IQ2_XS": _Format(256, 74, codebook_blocks.iq2_xs),
    "IQ2_XXS": _Format(256, 66, codebook_blocks.iq2_xxs),
    "IQ1_M": _Format(256, 56, codebook_blocks.iq1_m),
    "IQ1_S": _Format(256, 50, codebook_blocks.iq1_s),
    "MXFP4": _Format(32, 17, fp4_blocks.mxfp4),
    "NVFP4": _Format(64, 36, fp4_blocks.nvfp4),
    # Files keep the codes and the scales of the remaining types in separate tensors. tokenmill.checkpoint joins them
    # into these blocks as it reads, so that their rows and columns can be cut like those of any other type.
    "NVFP4_SCALED": _Format(64, 40, fp4_blocks.nvfp4_scaled, file_bits=4.5),
    "INT4_G128": _Format(128, 132, blocks.int4, file_bits=4 + 20 / 128),
    "INT4_G32": _Format(32, 36, blocks.int4, file_bits=4 + 20 / 32),
    "FP8": _Format(1, 4, _float32, file_bits=8),
    "INT8": _Format(1, 4, _float32, file_bits=8),
    "INT4_ACT_ORDER": _Format(1, 4, _float32, file_bits=4 + 20 / 128),
}
STORED_TYPES = tuple(_FORMATS)
# No backend holds these types. Their rows are read as float32, and converted as those of a checkpoint of floats are.
CONVERTED_TYPES = ("FP8", "INT8", "INT4_ACT_ORDER")


def _format(dtype: str) -> _Format:
    if dtype not in _FORMATS:
        raise ModelError(f"Weights of type {dtype} are not supported. Use a model stored as {', '.join(_FORMATS)}.")
    return _FORMATS[dtype]


def block_values(dtype: str) -> int:
    """Gives the number of values in a block. A stored row can be cut only at multiples of it."""
    return _format(dtype).block_values


def file_bits(dtype: str) -> float:
    """Gives the bits that a weight takes in its file, with its share of the scales."""
    stored = _format(dtype)
    return stored.file_bits or 8 * stored.block_bytes / stored.block_values


def row_bytes(dtype: str, columns: int) -> int:
    """Gives the stored size of a row of `columns` values."""
    stored = _format(dtype)
    if columns % stored.block_values:
        raise ModelError(f"A row of {columns} values does not divide into {dtype} blocks of {stored.block_values}.")
    return columns // stored.block_values * stored.block_bytes


def as_blocks(raw: Bytes, dtype: str) -> Bytes:
    """Reshapes stored rows from [rows, bytes] to [rows, blocks, bytes of a block]."""
    return np.ascontiguousarray(raw).reshape(len(raw), -1, _format(dtype).block_bytes)


def dequantize(raw: Bytes, dtype: str) -> Floats:
    """Turns stored rows, [rows, bytes], into float32 [rows, columns]. For F32 the result is a view of `raw`."""
    stored = _format(dtype)
    rows, width = raw.shape
    if width % stored.block_bytes:
        raise ModelError(f"A row of {width} bytes does not divide into {dtype} blocks of {stored.block_bytes} bytes.")
    columns = width // stored.block_bytes * stored.block_values
    if raw.size == 0:
        return np.empty((rows, columns), np.float32)
    decoded = _decode(raw, stored)
    return (decoded.values() if isinstance(decoded, Parts) else decoded).reshape(rows, columns)


def take_apart(raw: Bytes, dtype: str) -> Parts:
    """Splits rows of a block type into codes and scales, for a backend to lay out as it likes."""
    parts = _decode(raw, _format(dtype))
    assert isinstance(parts, Parts), "floats have no parts"
    return parts


def _decode(raw: Bytes, stored: _Format) -> Floats | Parts:
    return stored.decode(np.ascontiguousarray(raw).reshape(-1, stored.block_bytes))
