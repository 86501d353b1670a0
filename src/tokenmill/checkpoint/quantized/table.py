"""Gives the methods checked access to a quantization_config and to a checkpoint's tensors."""

import json
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from tokenmill.types.tensor import StoredTensor

T = TypeVar("T")

SCALE_TYPES = ("F32", "F16", "BF16")


class UnsupportedError(Exception):
    """The message is a clause that names the setting or the tensor."""


class Settings:
    """Wraps one JSON object of a quantization_config. A key whose value is null counts as absent."""

    def __init__(self, values: object) -> None:
        if not isinstance(values, dict):
            raise UnsupportedError(f"its settings have {json.dumps(values):.60} in place of an object")
        self._values: dict[str, Any] = values

    def get(self, key: str, default: object = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def choice(self, key: str, supported: Collection[T], default: T | None = None) -> T:
        """Strings match in any letter case, as they do in the quantisers' own loaders."""
        value = self.get(key, default)
        for each in supported:
            if each == (value.lower() if isinstance(value, str) else value):
                return each
        raise self.refuse(key, " or ".join(json.dumps(each) for each in supported))

    def group_size(self) -> int | None:
        """Gives None where a whole row is one group, which is written as -1 or not at all."""
        size = self.get("group_size", -1)
        if type(size) is not int or (size < 1 and size != -1):
            raise self.refuse("group_size", "a positive integer or -1")
        return None if size == -1 else size

    def block_size(self, key: str) -> tuple[int, int] | None:
        match self.get(key):
            case None:
                return None
            case [int(rows), int(columns)] if 0 < rows < 1 << 31 and 0 < columns < 1 << 31:
                return rows, columns
        raise self.refuse(key, "two positive integers")

    def refuse(self, key: str, wanted: str) -> UnsupportedError:
        return UnsupportedError(f"{key} is {json.dumps(self.get(key)):.60}, and must be {wanted}")


class TensorTable:
    """A method takes the parts of each matrix out of `tensors`, and puts the joined matrix in."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = dict(tensors)

    def stems(self, suffix: str, dtype: str | None = None) -> list[str]:
        """Lists the names that end so, without that ending."""
        return [
            name.removesuffix(suffix)
            for name, tensor in self.tensors.items()
            if name.endswith(suffix) and dtype in (None, tensor.dtype)
        ]

    def take(self, name: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None) -> StoredTensor:
        """An axis of `shape` that is None may have any length."""
        if (tensor := self.tensors.pop(name, None)) is None:
            raise UnsupportedError(f"it has no tensor {name!r}")
        if tensor.dtype not in dtypes:
            raise UnsupportedError(f"{name!r} is stored as {tensor.dtype!r:.40}, not as {' or '.join(dtypes)}")
        fits = shape is None or (
            len(shape) == len(tensor.shape)
            and all(wanted in (None, found) for wanted, found in zip(shape, tensor.shape, strict=True))
        )
        if 0 in tensor.shape or not fits:
            raise misshapen(name, tensor)
        return tensor

    def take_if_present(
        self, name: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None
    ) -> StoredTensor | None:
        return self.take(name, dtypes, shape) if name in self.tensors else None

    def put(self, name: str, tensor: StoredTensor) -> None:
        if name in self.tensors:
            raise UnsupportedError(f"it holds {name!r} twice, both plain and quantised")
        self.tensors[name] = tensor

    def drop_activation_scales(self) -> None:
        """Other engines round activations and the KV cache to 8 or 4 bits by these. We keep both more exactly."""
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not name.endswith(_ACTIVATION_SCALES)}


_ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", "activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)


def misshapen(name: str, tensor: StoredTensor) -> UnsupportedError:
    return UnsupportedError(f"{name!r} has the shape {list(tensor.shape)}, which does not suit the rest of its matrix")
