"""Describes tensors that still lie in a file."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class StoredTensor(Protocol):
    """A stored tensor is read in slices of rows, so that loading never holds a second copy of the model.

    A row runs along the last axis; a vector is one row.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The outermost axis comes first, as in NumPy."""

    @property
    def dtype(self) -> str:
        """For weights, this is one of the types in tokenmill.quant, such as BF16 or Q4_0."""

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Reads the stored bytes, as [stop - start, bytes per row]. Several threads may call it at once."""


@dataclass(frozen=True)
class Quantization:
    """This is what a config.json says about its quantised weights. It sizes a model whose tensors are not at hand."""

    dtype: str  # The attention and feed-forward matrices have this type.
    experts_only: bool = False
    spare_tensors: tuple[str, ...] = ()  # These patterns match tensors that the quantiser adds and no model needs.
