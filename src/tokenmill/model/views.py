"""Parts and rearrangements of stored tensors that are themselves read in slices."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.quant import dequantize, row_bytes
from tokenmill.types.tensor import StoredTensor

_TRANSPOSE_ROWS = 128  # few enough for the strided copy to stay in cache


@dataclass(frozen=True)
class Part:
    """`length` rows of a matrix, or elements of a vector, from `start` on."""

    whole: StoredTensor
    start: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, *self.whole.shape[1:])

    @property
    def dtype(self) -> str:
        return self.whole.dtype

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        if len(self.shape) > 1:
            return self.whole.read_rows(self.start + start, self.start + stop)
        first, end = (row_bytes(self.dtype, count) for count in (self.start, self.start + self.length))
        return self.whole.read_rows(start, stop)[:, first:end]


@dataclass(frozen=True)
class Columns:
    """`length` columns of a matrix, from `start` on. Both must be whole blocks of its type."""

    whole: StoredTensor
    start: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.whole.shape[0], self.length)

    @property
    def dtype(self) -> str:
        return self.whole.dtype

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        first, end = (row_bytes(self.dtype, count) for count in (self.start, self.start + self.length))
        return np.ascontiguousarray(self.whole.read_rows(start, stop)[:, first:end])


@dataclass(frozen=True)
class Transposed:
    """Of a matrix of floats."""

    original: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.original.shape[::-1]

    @property
    def dtype(self) -> str:
        return self.original.dtype

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        columns = self.shape[1]
        rows = np.empty((stop - start, columns), f"u{row_bytes(self.dtype, 1)}")
        for first in range(0, columns, _TRANSPOSE_ROWS):
            end = min(columns, first + _TRANSPOSE_ROWS)
            rows[:, first:end] = self.original.read_rows(first, end).view(rows.dtype)[:, start:stop].T
        return rows.view(np.uint8)


@dataclass(frozen=True, eq=False)
class Picked:
    """The given rows of a matrix, or elements of a vector of floats."""

    whole: StoredTensor
    indices: NDArray[np.int64]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.indices), *self.whole.shape[1:])

    @property
    def dtype(self) -> str:
        return self.whole.dtype

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        if len(self.shape) == 1:
            return self.whole.read_rows(0, 1).reshape(self.whole.shape[0], -1)[self.indices].reshape(1, -1)
        wanted = self.indices[start:stop]
        first, end = int(wanted.min()), int(wanted.max()) + 1
        if end - first <= 4 * len(wanted):  # One read beats thousands, where every other row is wanted.
            return self.whole.read_rows(first, end)[wanted - first]
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        return np.concatenate([self.whole.read_rows(int(run[0]), int(run[-1]) + 1) for run in runs])


@dataclass(frozen=True)
class Reshaped:
    """The same rows, under other leading axes."""

    original: StoredTensor
    shape: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return self.original.dtype

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.original.read_rows(start, stop)


@dataclass(frozen=True)
class Flattened:
    """All elements of a small tensor, as one vector."""

    original: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (math.prod(self.original.shape),)

    @property
    def dtype(self) -> str:
        return self.original.dtype

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.original.read_rows(0, math.prod(self.original.shape[:-1])).reshape(1, -1)


@dataclass(frozen=True)
class Computed:
    """A matrix whose rows `compute(start, stop)` gives."""

    shape: tuple[int, ...]
    compute: Callable[[int, int], NDArray[np.floating]]
    dtype = "F32"

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.compute(start, stop), np.float32).view(np.uint8)


def unit_rows(matrix: StoredTensor) -> Computed:
    def compute(start: int, stop: int) -> NDArray[np.floating]:
        rows = dequantize(matrix.read_rows(start, stop), matrix.dtype)
        return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))

    return Computed(matrix.shape, compute)


def negative_exponential(vector: StoredTensor) -> Computed:
    return Computed(vector.shape, lambda start, stop: -np.exp(dequantize(vector.read_rows(start, stop), vector.dtype)))


def transposed_values(matrix: StoredTensor) -> Computed:
    """Unlike `Transposed`, this takes a matrix of any type. It must be small, since every slice reads all of it."""

    def rows(start: int, stop: int) -> NDArray[np.floating]:
        return dequantize(matrix.read_rows(0, matrix.shape[0]), matrix.dtype).T[start:stop]

    return Computed(matrix.shape[::-1], rows)
