"""Finds a tower's weights, and brings those that are stored in another form into the one that the ops take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenmill.model.tensors import TensorFinder
from tokenmill.model.views import Computed, Picked
from tokenmill.ops.graph import Projection
from tokenmill.ops.weights import Weight
from tokenmill.quant import dequantize
from tokenmill.spec import ModelSpec
from tokenmill.types.tensor import StoredTensor


def read_values(tensor: StoredTensor) -> NDArray[np.float32]:
    return dequantize(tensor.read_rows(0, math.prod(tensor.shape[:-1])), tensor.dtype).reshape(tensor.shape)


@dataclass(frozen=True)
class Bounds:
    """The least and the greatest value, which are read when they are first needed."""

    tensors: tuple[StoredTensor, ...]

    @cached_property
    def values(self) -> list[float]:
        return [read_values(tensor).item() for tensor in self.tensors]


class TowerTensors(TensorFinder):
    def __init__(self, spec: ModelSpec, tensors: Mapping[str, StoredTensor], spare: tuple[str, ...] = ()) -> None:
        """The tensors that lack the tower's prefixes are the decoder's, and are left alone."""
        own = {name: tensor for name, tensor in tensors.items() if name.startswith(spec.tensors.prefixes)}
        super().__init__(spec.tensors, own, spare)
        self._config = spec.config

    def weight(self, role: str, layer: int | None, *shape: int, expert: int | None = None) -> Weight:
        weight, head_dim = super().weight(role, layer, *shape, expert=expert), self._config.head_dim
        if weight.tensor and self._config.patch_rope == "half_heads" and role.removesuffix("_norm") in ("query", "key"):
            # Each half of a head turns by itself. With its two middle quarters swapped, it turns as a whole head does.
            order = np.arange(shape[0]).reshape(-1, 2, 2, head_dim // 4).swapaxes(1, 2).ravel()
            return replace(weight, tensor=Picked(weight.tensor, order))
        return weight

    def patch_embedding(self) -> Projection:
        """Gives one matrix for a patch's pixels, each with its three colours. The frames' kernels add up."""
        config, role = self._config, "patch_embedding"
        width, pixels = config.width, config.patch_size**2
        kernels = [self.vector(role, None, width * 3 * config.patch_frames * pixels)]
        if self.has("second_frame_embedding", None):
            kernels.append(self.vector("second_frame_embedding", None, width * 3 * pixels))

        def rows(start: int, stop: int) -> NDArray[np.floating]:
            stored = np.stack([read_values(kernel.stored).reshape(width, -1)[start:stop] for kernel in kernels]).sum(0)
            if config.patch_order == "pixels":
                return np.asarray(stored)
            return np.asarray(stored.reshape(-1, 3, config.patch_frames, pixels).sum(2).mT.reshape(-1, 3 * pixels))

        shape = (width, 3 * pixels)
        bias = self.bias(role, None, width) if config.patch_bias else None
        return Projection(Weight(role, None, shape, Computed(shape, rows)), bias)

    def position_table(self) -> Weight:
        config, side = self._config, self._config.patch_positions_side
        shape = (side * side, config.width) if config.patch_positions == "grid" else (2, side, config.width)
        return self.weight("position_embedding", None, *shape)

    def bounds(self, matrix: Weight, side: str) -> Bounds:
        """They lie beside the matrix, under names such as q_proj.input_min."""
        stems = [name.removesuffix(".weight") for name in self._spellings(matrix.role, matrix.layer, "weight", None)]
        found = []
        for end in ("min", "max"):
            names = [f"{stem.removesuffix('.linear')}.{side}_{end}" for stem in stems]
            self._unused.difference_update(names)
            if tensors := [self._tensors[name] for name in names if name in self._tensors]:
                found.append(tensors[0])
            elif self._tensors:
                self._problems[f"{names[-1]} is missing"] = None
        return Bounds(tuple(found))

    def _spellings(self, role: str, layer: int | None, suffix: str, expert: int | None) -> list[str]:
        """A name may count the deepstack projectors, in place of the layers that they follow."""
        earlier = sum(each < (layer or 0) for each in self._config.deepstack_layers)
        return [name.replace("{deepstack}", str(earlier)) for name in super()._spellings(role, layer, suffix, expert)]
