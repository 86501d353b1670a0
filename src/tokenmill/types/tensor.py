"""A tensor that still lies in a file."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class StoredTensor(Protocol):
    """Read in slices of rows, so that loading never holds a second copy of the model.

    A row runs along the last axis; a vector is one row.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """Outermost axis first, as in NumPy."""

    @property
    def dtype(self) -> str:
        """F32, F16, BF16, or a GGUF block type such as Q4_0."""

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """The stored bytes, [stop - start, bytes per row]. Safe to call from several threads."""
