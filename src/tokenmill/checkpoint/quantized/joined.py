"""Builds the tensors that read a matrix's codes and scales together, and give rows of a type in tokenmill.quant."""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.quantized.table import UnsupportedError, misshapen
from tokenmill.errors import ModelError
from tokenmill.quant import block_values, dequantize, row_bytes
from tokenmill.quant.fields import Bytes, Floats
from tokenmill.types.tensor import StoredTensor

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class JoinedTensor:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[int, int], NDArray[Any]]  # It gives the rows' bytes in any shape and as any NumPy type.

    def read_rows(self, start: int, stop: int) -> Bytes:
        if not 0 <= start <= stop <= (rows := math.prod(self.shape[:-1])):
            raise IndexError(f"rows {start} to {stop} of a tensor with {rows}")
        if start == stop:
            return np.empty((0, row_bytes(self.dtype, self.shape[-1])), np.uint8)
        return np.ascontiguousarray(self.read(start, stop)).reshape(stop - start, -1).view(np.uint8)


_in_use = threading.local()


class WhileLoading(Generic[T]):
    """Shares what every slice of one matrix needs, such as a whole tensor that is stored transposed.

    Reading it for each slice would take quadratic time, and keeping it would leave a second copy of the model in
    memory. So each thread holds on to the last value that it asked for, and a value goes when no thread holds it.
    """

    def __init__(self, read: Callable[[], T]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._holder: Callable[[], Callable[[], T] | None] = lambda: None

    def __call__(self) -> T:
        with self._lock:
            if (holder := self._holder()) is None:
                holder = cache(self._read)  # Unlike most values, this wrapper can be referred to weakly.
                self._holder = weakref.ref(holder)
            _in_use.holder = holder
            return holder()


def read_all(tensor: StoredTensor) -> Bytes:
    return tensor.read_rows(0, math.prod(tensor.shape[:-1]))


def read_scales(tensor: StoredTensor) -> Floats:
    """Reads a whole tensor of scales as [rows, columns]. A scale of one byte is the exponent of a power of two."""
    if tensor.dtype in ("U8", "F8_E8M0"):
        return np.ldexp(np.float32(1), read_all(tensor).astype(np.int32) - 127)
    return dequantize(read_all(tensor), tensor.dtype)


def split_codes(packed: NDArray[Any], bits: int) -> Bytes:
    """Gives a byte to each code of 4 or 8 bits along the last axis, where the lowest bits come first."""
    stored = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return stored
    wide = stored.astype("<u2")
    codes: Bytes = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return codes


def _in_gguf_order(packed: Bytes, group: int) -> Bytes:
    """Safetensors puts neighbouring FP4 codes into a byte. GGUF pairs the two halves of each group."""
    halves = split_codes(packed, 4).view("<u8").reshape(-1, 2, group // 16)
    paired: Bytes = np.ascontiguousarray(halves[:, 0] | halves[:, 1] << 4).view(np.uint8)
    return paired


@cache
def _e4m3_values() -> Floats:
    import ml_dtypes

    return np.asarray(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn), np.float32)


def fp8_matrix(name: str, codes: StoredTensor, scales: StoredTensor, block: tuple[int, int] | None) -> JoinedTensor:
    """Joins E4M3 codes with scales for the whole matrix, for each row, or for blocks. `name` is that of the scales."""
    if len(codes.shape) < 2:
        raise misshapen(name, scales)
    *stack, rows, columns = codes.shape
    if math.prod(scales.shape) == 1 and not stack:
        grid: tuple[int, ...] = (1, 1)
    else:
        grid = (*scales.shape[len(stack) :], 1, 1)[:2]
    if math.prod(scales.shape) != math.prod((*stack, *grid)):
        raise misshapen(name, scales)
    # Only the config can tell the size of blocks that do not divide the matrix, where the last ones are cut short.
    if not block or grid != (-(-rows // block[0]), -(-columns // block[1])):
        if rows % grid[0] or columns % grid[1]:
            raise misshapen(name, scales)
        block = rows // grid[0], columns // grid[1]
    block_rows, block_columns = block
    all_scales = WhileLoading(lambda: read_scales(scales).reshape(-1, *grid))

    def read(start: int, stop: int) -> Floats:
        matrices, within = np.divmod(np.arange(start, stop), rows)
        own = all_scales()[matrices, within // block_rows]
        values = _e4m3_values().take(codes.read_rows(start, stop))
        values *= own.repeat(min(block_columns, columns), axis=1)[:, :columns]
        return values

    return JoinedTensor(codes.shape, "FP8", read)


def mxfp4_matrix(codes: StoredTensor, scales: StoredTensor) -> JoinedTensor:
    """The scales are [..., rows, blocks]. The codes are [..., rows, blocks, 16], or have the last two axes in one."""
    pieces = scales.shape[-1] if len(codes.shape) > len(scales.shape) else 1

    def read(start: int, stop: int) -> Bytes:
        packed = _in_gguf_order(codes.read_rows(start * pieces, stop * pieces), 32)
        return np.hstack([scales.read_rows(start, stop).reshape(-1, 1), packed])

    return JoinedTensor((*scales.shape[:-1], 32 * scales.shape[-1]), "MXFP4", read)


def nvfp4_matrix(name: str, codes: StoredTensor, scales: StoredTensor) -> JoinedTensor:
    """Joins codes, [rows, columns / 2], with their E4M3 scales, [rows, columns / 16]."""
    rows, columns = codes.shape[0], 2 * codes.shape[1]
    if columns % block_values("NVFP4"):
        raise UnsupportedError(f"{name!r} has {columns} columns, which is no multiple of {block_values('NVFP4')}")

    def read(start: int, stop: int) -> Bytes:
        own = scales.read_rows(start, stop).reshape(-1, 4)
        if own.max() >= 0x7F:
            raise ModelError(f"{name!r} has scales that are negative or not numbers. Download or quantise it again.")
        return np.hstack([own, _in_gguf_order(codes.read_rows(start, stop), 16).reshape(len(own), -1)])

    return JoinedTensor((rows, columns), "NVFP4", read)


def with_global_scale(name: str, nvfp4: StoredTensor, scale: StoredTensor, *, divides: bool = False) -> JoinedTensor:
    """Adds the scale that an NVFP4 matrix has as a whole. A stack of matrices has one for each."""
    if len(nvfp4.shape) < 2 or math.prod(scale.shape) != math.prod(nvfp4.shape[:-2]):
        raise misshapen(name, scale)

    def read(start: int, stop: int) -> Bytes:
        factors = read_scales(scale).reshape(-1, 1, 1)[np.arange(start, stop) // nvfp4.shape[-2]]
        blocks = nvfp4.read_rows(start, stop).reshape(stop - start, nvfp4.shape[-1] // block_values("NVFP4"), -1)
        factor_bytes = (1 / factors if divides else factors).view(np.uint8)
        return np.concatenate([factor_bytes.repeat(blocks.shape[1], axis=1), blocks], axis=2)

    return JoinedTensor(nvfp4.shape, "NVFP4_SCALED", read)


@dataclass(frozen=True)
class Integers:
    """A weight of such a matrix is scale · (code - zero), with the scale and the zero of its column's group."""

    codes: Callable[[int, int], Bytes]  # It gives the rows from `start` to `stop`, with a byte for each code.
    scales: Floats  # The scales and the zeros have the shape [rows, groups].
    zeros: Bytes
    groups: NDArray[np.int32] | None = None  # This is each column's group, if the file lists them.


def integer_type(bits: int, group: int | None, act_order: bool) -> str:
    """Act-order scatters each group's columns over the row, so that no block of neighbours shares a scale."""
    if bits == 8:
        return "INT8"
    if act_order:
        return "INT4_ACT_ORDER"
    if group and group % 32:
        raise UnsupportedError(f"its groups have {group} weights, which is no multiple of 32")
    return "INT4_G32" if group and group % 128 else "INT4_G128"


def integer_matrix(
    name: str, shape: tuple[int, int], bits: int, group: int, act_order: bool, read_parts: Callable[[], Integers]
) -> JoinedTensor:
    columns = shape[1]
    dtype = integer_type(bits, math.gcd(group, columns), act_order)

    def read_checked_parts() -> tuple[Integers, NDArray[np.integer[Any]]]:
        parts, in_order = read_parts(), np.arange(columns) // group
        groups = in_order if parts.groups is None else parts.groups
        is_sound = 0 <= groups.min() <= groups.max() < parts.scales.shape[1]
        if not (is_sound if act_order else np.array_equal(groups, in_order)):
            raise ModelError(f"The g_idx of {name!r} does not suit the quantization_config. Download both again.")
        return parts, groups

    shared = WhileLoading(read_checked_parts)

    def read(start: int, stop: int) -> NDArray[Any]:
        parts, groups = shared()
        codes, firsts = parts.codes(start, stop), groups[:: block_values(dtype)]
        scales, zeros = parts.scales[start:stop].take(firsts, axis=1), parts.zeros[start:stop].take(firsts, axis=1)
        if block_values(dtype) == 1:
            return np.asarray(np.subtract(codes, zeros, dtype=np.float32) * scales)
        # An F16 or BF16 scale leaves the lowest bits of a float32 free. An F32 scale changes by under 2 millionths.
        words = (scales.view(np.uint32) >> 4 << 4 | zeros).reshape(-1, 1)
        return np.hstack([words.view(np.uint8), codes.reshape(len(words), -1)])

    return JoinedTensor(shape, dtype, read)
