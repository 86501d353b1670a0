"""The graph refers to weights by these descriptions. Their values are read only when a backend loads it."""

import math
from dataclasses import dataclass

from tokenmill.types.tensor import StoredTensor

FLOAT_TYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight is a matrix, [outputs, inputs], or a vector. Two ops that hold the same object share its memory."""

    role: str
    layer: int | None
    shape: tuple[int, ...]
    tensor: StoredTensor | None = None  # None in a graph made from a config alone, which cannot be loaded
    base: float = 0.0  # added to each element of a vector as it is loaded: Gemma stores its gains less 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored(self) -> StoredTensor:
        assert self.tensor is not None, "this graph was recorded without a checkpoint's tensors"
        return self.tensor


@dataclass(frozen=True)
class Encoding:
    """An encoding tells a backend how to hold one matrix."""

    dtype: str
    gain: Weight | None = None  # of the norm that feeds the matrix: errors matter more in columns with a large one
    delta_ratio: float = 0.0
    stored_type: str | None = None  # This is the matrix's type in its file, if that is quantised.
