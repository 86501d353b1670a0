"""This table of stored types is the only place that gives the sizes of their blocks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.errors import ModelError
from tokenmill.quant import blocks, superblocks
from tokenmill.quant.fields import Bytes, Floats, Parts


class _Format(NamedTuple):
    block_values: int
    block_bytes: int
    decode: Callable[[Bytes], Floats | Parts]  # It takes [blocks, block_bytes].


def _bfloat16(raw: Bytes) -> Floats:
    return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)


_FORMATS = {
    "F32": _Format(1, 4, lambda raw: raw.view("<f4")),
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
}
STORED_TYPES = tuple(_FORMATS)


def _format(dtype: str) -> _Format:
    if dtype not in _FORMATS:
        raise ModelError(f"Weights of type {dtype} are not supported. Use a model stored as {', '.join(_FORMATS)}.")
    return _FORMATS[dtype]


def block_values(dtype: str) -> int:
    """Gives the number of values in a block. A stored row can be cut only at multiples of it."""
    return _format(dtype).block_values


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
