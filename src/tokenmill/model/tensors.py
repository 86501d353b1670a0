"""Finds each weight of a spec among a checkpoint's tensors."""

import copy
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import ModelError
from tokenmill.model.views import Flattened, Part, Picked, Reshaped, Transposed
from tokenmill.ops.graph import Projection
from tokenmill.ops.weights import Weight
from tokenmill.quant import STORED_TYPES, dequantize
from tokenmill.spec.schema import TensorNames
from tokenmill.types.tensor import StoredTensor

_MAX_LISTED = 12
_OLD_SUFFIXES = {"weight": "gamma", "bias": "beta"}  # of the norms in checkpoints that came from TensorFlow
# A matrix whose role begins so is quantised and profiled as the plain one.
_VARIANT = re.compile("^(cross|expert|shared|recurrent|latent)_")


class TensorFinder:
    """Notes every mismatch and goes on, so that `check` can list them all. With no tensors it only gives shapes."""

    def __init__(self, names: TensorNames, tensors: Mapping[str, StoredTensor], spare: tuple[str, ...] = ()) -> None:
        """`spare` has more patterns of tensors that may be left unused, beside those of the spec."""
        self._ignored = (*names.ignored, *spare)
        self._names, self._tensors = names, tensors
        self._stack = "decoder"
        self._first_layer = 0  # The names count the layers from this one.
        self._unused = set(tensors)
        self._problems: dict[str, None] = {}  # in order, and each once

    def for_encoder(self) -> "TensorFinder":
        """Looks under the encoder's names, and keeps its notes with this finder's."""
        finder = copy.copy(self)
        finder._stack = "encoder"
        return finder

    def for_mtp(self, layer: int) -> "TensorFinder":
        """Looks under the names of the MTP layer, which has this index, and keeps its notes with this finder's."""
        finder = copy.copy(self)
        if prefixes := self._names.mtp_prefixes:
            finder._names, finder._first_layer = replace(self._names, prefixes=prefixes), layer
        return finder

    def weight(self, role: str, layer: int | None, *shape: int, expert: int | None = None) -> Weight:
        transposed = role in self._names.transposed and len(shape) == 2
        tensor = self._find(role, layer, "weight", shape[::-1] if transposed else shape, expert)
        return Weight(_VARIANT.sub("", role), layer, shape, Transposed(tensor) if tensor and transposed else tensor)

    def bias(self, role: str, layer: int | None, length: int) -> Weight:
        return Weight(role, layer, (length,), self._find(role, layer, "bias", (length,)))

    def has(self, role: str, layer: int | None) -> bool:
        """Says whether the checkpoint stores this role. That decides between layouts which give the same graph."""
        return any(name in self._tensors for name in self._spellings(role, layer, "weight", None))

    def vector(self, role: str, layer: int | None, length: int, suffix: str = "weight") -> Weight:
        """The tensor may have any shape with so many elements, since formats differ in their axes of length 1."""
        return Weight(role, layer, (length,), self._find(role, layer, suffix, (length,), is_any_shape=True))

    def values(self, role: str, *shape: int) -> NDArray[np.float32]:
        """Reads a small table now. Ones stand in for one that is not there."""
        tensor = self.weight(role, None, *shape).tensor
        if tensor is None:
            return np.ones(shape, np.float32)
        return dequantize(tensor.read_rows(0, math.prod(shape[:-1])), tensor.dtype).reshape(shape)

    def split(
        self, role: str, layer: int, rows: Mapping[str, int], columns: int, biased: bool, groups: int = 1
    ) -> list[Projection]:
        """Gives the projections that one stored matrix holds on top of each other. `rows` has their roles and heights.

        With several groups, each group holds its share of every projection.
        """
        matrix = self.weight(role, layer, sum(rows.values()), columns)
        bias = self.bias(role, layer, matrix.shape[0]) if biased else None
        return split_projection(Projection(matrix, bias), rows, groups)

    def unstack(
        self, role: str, layer: int, count: int, rows: int, columns: int, *, biased: bool, transposed: bool
    ) -> list[Projection]:
        """Gives the matrices of a tensor that has three axes, each with its row of a tensor of biases."""
        height, width = (columns, rows) if transposed else (rows, columns)
        stack = self.weight(role, layer, count, height, width)
        flat = stack.tensor and Reshaped(stack.tensor, (count * height, width))
        biases = self.vector(role, layer, count * rows, "bias") if biased else None
        projections = []
        for index in range(count):
            stored = flat and Part(flat, index * height, height)
            matrix = Weight(stack.role, layer, (rows, columns), Transposed(stored) if stored and transposed else stored)
            projections.append(Projection(matrix, biases and part_of(biases, role, index * rows, rows)))
        return projections

    def ignore(self, role: str, layer: int | None = None) -> None:
        self._unused.difference_update(self._spellings(role, layer, "weight", None))

    def check(self) -> None:
        """An unused tensor is an error too: running without it would give wrong answers that read well."""
        unused = sorted(name for name in self._unused if not any(fnmatchcase(name, p) for p in self._ignored))
        if problems := [*self._problems, *(f"{name!r} has no place in this architecture" for name in unused)]:
            listed = "".join(f"\n  {problem}" for problem in problems[:_MAX_LISTED])
            more = f"\n  and {len(problems) - _MAX_LISTED} more" if len(problems) > _MAX_LISTED else ""
            raise ModelError(
                f"The model's tensors do not match its configuration:{listed}{more}\n"
                "Check that the weights and the config belong together, and that the config of a quantised model "
                "has its quantization_config."
            )

    def _spellings(self, role: str, layer: int | None, suffix: str, expert: int | None) -> list[str]:
        """Gives the possible names in order of preference. The last is the plainest."""
        roles, names = self._names.roles, []
        for key in (f"{self._stack}_{role}", role):
            endings = (_OLD_SUFFIXES[suffix], suffix)
            stems = [f"{stem}.{ending}" for stem in roles.get(key, ()) for ending in endings]
            if names := list(roles.get(f"{key}.{suffix}", stems)):
                break
        number = None if layer is None else layer - self._first_layer
        for field, value in (("{layer}", number), ("{expert}", expert), ("{stack}", self._stack)):
            names = [name.replace(field, str(value)) for name in names]
        return [prefix + name for name in names for prefix in self._names.prefixes]

    def _find(
        self,
        role: str,
        layer: int | None,
        suffix: str,
        shape: tuple[int, ...],
        expert: int | None = None,
        is_any_shape: bool = False,
    ) -> StoredTensor | None:
        if not self._tensors:
            return None
        spellings = self._spellings(role, layer, suffix, expert)
        name = next((name for name in spellings if name in self._tensors), None)
        if name is None:
            problem = f"{spellings[-1]} is missing" if spellings else f"the spec names no tensor for {role}.{suffix}"
            self._problems[problem] = None
            return None
        self._unused.difference_update(spellings)  # a tied tensor may be stored under each of its names
        tensor = self._tensors[name]
        if tensor.dtype not in STORED_TYPES:
            self._problems[f"{name} is stored as {tensor.dtype}, not as floats"] = None
            return None
        if (found := tuple(tensor.shape)) == shape:
            return tensor
        if is_any_shape and math.prod(found) == shape[0]:
            return Flattened(tensor)
        if found == (1, *shape) or shape == (1, *found):  # one row, stored as a matrix or as a vector
            return Reshaped(tensor, shape)
        self._problems[f"{name} has the shape {list(found)}, not {list(shape)}"] = None
        return None


def split_projection(whole: Projection, rows: Mapping[str, int], groups: int = 1) -> list[Projection]:
    """Takes a projection apart, as TensorFinder.split describes."""
    projections, start = [], 0
    for role, length in rows.items():
        place = (role, start, length, groups)
        projections.append(Projection(part_of(whole.matrix, *place), whole.bias and part_of(whole.bias, *place)))
        start += length
    return projections


def part_of(whole: Weight, role: str, start: int, length: int, groups: int = 1) -> Weight:
    tensor: StoredTensor | None = None
    if whole.tensor and groups == 1:
        tensor = Part(whole.tensor, start, length)
    elif whole.tensor:
        rows = np.arange(whole.shape[0]).reshape(groups, -1)
        tensor = Picked(whole.tensor, rows[:, start // groups : (start + length) // groups].ravel())
    return Weight(role, whole.layer, (length, *whole.shape[1:]), tensor)
