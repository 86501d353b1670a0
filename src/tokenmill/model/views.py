"""Parts and rearrangements of stored tensors that are themselves read in slices."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.quant import row_bytes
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
