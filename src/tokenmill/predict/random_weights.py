"""Stands in for a checkpoint's tensors. A kernel's time depends on shapes and types, as long as values are ordinary."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.weights import FLOAT_TYPES
from tokenmill.quant import STORED_TYPES, block_values, dequantize, row_bytes

_SPREAD = 0.015  # Trained matrices have about this standard deviation.
_STOCK_FLOATS = 1 << 22
_KEPT_BLOCKS = 64


@dataclass(frozen=True)
class RandomMatrix:
    """Has values that a backend can hold as `held_as`, which is a type of the files or one of Tokenmill's own."""

    shape: tuple[int, ...]
    held_as: str
    seed: int

    @property
    def dtype(self) -> str:
        return self.held_as if self.held_as in STORED_TYPES and self.held_as not in FLOAT_TYPES else "F32"

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        random, count = np.random.default_rng([self.seed, start]), (stop - start) * self.shape[1]
        if self.dtype == "F32":
            # Drawing every value would take longer than all the timing.
            values = _floats()[random.integers(_STOCK_FLOATS // 2) :]
            values = values[:count] if count <= len(values) else np.resize(values, count)
            return values.view(np.uint8).reshape(stop - start, -1)
        blocks = _blocks(self.dtype)
        return blocks[random.integers(len(blocks), size=count // block_values(self.dtype))].reshape(stop - start, -1)


@dataclass(frozen=True)
class ConstantVector:
    shape: tuple[int, ...]
    value: float
    dtype: str = "F32"

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.full((1, *self.shape), self.value, np.float32).view(np.uint8)


@cache
def _floats() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(_STOCK_FLOATS, np.float32) * np.float32(_SPREAD)


@cache
def _blocks(dtype: str) -> NDArray[np.uint8]:
    """Draws random bytes, and keeps the blocks whose scales happen to give ordinary values. That suits every type."""
    shape = _STOCK_FLOATS // block_values(dtype), row_bytes(dtype, block_values(dtype))
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with np.errstate(all="ignore"):
        spreads = np.sqrt(np.square(dequantize(blocks, dtype).astype(np.float64)).mean(axis=1))
        distances = np.nan_to_num(np.abs(np.log(spreads / _SPREAD)), nan=np.inf)
    return blocks[np.argsort(distances)[:_KEPT_BLOCKS]]
