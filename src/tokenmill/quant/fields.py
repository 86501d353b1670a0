"""Reads the kinds of field that blocks are made of. Every function takes bytes as [blocks, bytes]."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Codes = NDArray[np.integer[Any]]  # Codes are uint8 too, but NumPy's annotations lose that in a shift.
Floats = NDArray[np.float32]
Levels = tuple[int, ...]  # It says what each of 16 codes stands for.

# The levels of the IQ4 types are closer together near zero, where most weights lie.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Parts(NamedTuple):
    """Holds the fields of some blocks, each as [blocks, n]. A value is scale · (code - zero) + base.

    There is one scale, and in some types one base, for each group of codes. If a block has factors, its scales are to
    be multiplied by the first and its bases by minus the second.
    """

    codes: Codes
    scales: NDArray[Any]
    bases: NDArray[Any] | None = None
    factors: NDArray[Any] | None = None
    zero: int = 0
    levels: Levels = ()  # If there are any, a code is the index of the level that takes its place.

    def values(self) -> Floats:
        """Computes the values, as [blocks, groups, values of a group]."""
        if self.levels:
            levels = np.array(self.levels, np.float32)[self.codes]
        else:
            levels = np.subtract(self.codes, self.zero, dtype=np.float32)
        factors = np.array([[1, -1]], np.float32) if self.factors is None else self.factors.astype(np.float32)
        values: Floats = (factors[:, :1] * self.scales)[:, :, None] * levels.reshape(*self.scales.shape, -1)
        return values if self.bases is None else values - (factors[:, 1:] * self.bases)[:, :, None]


def halves(blocks: Bytes, offset: int, count: int = 1) -> NDArray[np.float16]:
    return blocks[:, offset : offset + 2 * count].view("<f2")


def unpack(packed: Bytes, bits: int, run: int) -> Bytes:
    """Extracts codes of `bits` bits, as [blocks, codes].

    The lowest bits of `run` bytes hold `run` consecutive codes, their next bits the following `run` codes, and so on
    until those bytes are used up.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes = (packed.reshape(len(packed), -1, 1, run) >> shifts) & np.uint8((1 << bits) - 1)
    return codes.reshape(len(packed), -1)
