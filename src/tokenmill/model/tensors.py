"""Finds each weight of a spec among a checkpoint's tensors."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from tokenmill.errors import ModelError
from tokenmill.model.views import Part, Transposed
from tokenmill.ops.graph import Projection
from tokenmill.ops.weights import Weight
from tokenmill.spec.schema import TensorNames
from tokenmill.types.tensor import StoredTensor

_MAX_LISTED = 12


class TensorFinder:
    """Notes every mismatch and goes on, so that `check` can list them all. With no tensors it only gives shapes."""

    def __init__(self, names: TensorNames, tensors: Mapping[str, StoredTensor]) -> None:
        self._names, self._tensors = names, tensors
        self._unused = set(tensors)
        self._problems: list[str] = []

    def weight(self, role: str, layer: int | None, *shape: int) -> Weight:
        if role in self._names.transposed:
            tensor = self._find(role, layer, "weight", shape[::-1])
            return Weight(role, layer, shape, Transposed(tensor) if tensor else None)
        return Weight(role, layer, shape, self._find(role, layer, "weight", shape))

    def bias(self, role: str, layer: int | None, length: int) -> Weight:
        return Weight(role, layer, (length,), self._find(role, layer, "bias", (length,)))

    def split(self, role: str, layer: int, rows: Mapping[str, int], columns: int, biased: bool) -> list[Projection]:
        """The projections that one stored matrix holds on top of each other; `rows` gives their roles and heights."""
        matrix = self.weight(role, layer, sum(rows.values()), columns)
        bias = self.bias(role, layer, matrix.shape[0]) if biased else None
        projections, start = [], 0
        for part, length in rows.items():
            projections.append(
                Projection(_part(matrix, part, start, length), bias and _part(bias, part, start, length))
            )
            start += length
        return projections

    def ignore(self, role: str) -> None:
        self._unused -= set(self._spellings(role, None, "weight"))

    def check(self) -> None:
        """An unused tensor is an error too: running without it would give wrong answers that read well."""
        unused = sorted(name for name in self._unused if not any(fnmatchcase(name, p) for p in self._names.ignored))
        if problems := self._problems + [f"{name!r} has no place in this architecture" for name in unused]:
            listed = "".join(f"\n  {problem}" for problem in problems[:_MAX_LISTED])
            more = f"\n  and {len(problems) - _MAX_LISTED} more" if len(problems) > _MAX_LISTED else ""
            raise ModelError(
                f"The model's tensors do not match its configuration:{listed}{more}\n"
                "Check that the weights and the config belong together, and that the model is not quantised "
                "in a format other than GGUF."
            )

    def _spellings(self, role: str, layer: int | None, suffix: str) -> list[str]:
        name = self._names.roles[role].format(layer=layer)
        return [f"{prefix}{name}.{suffix}" for prefix in self._names.prefixes]

    def _find(self, role: str, layer: int | None, suffix: str, shape: tuple[int, ...]) -> StoredTensor | None:
        if not self._tensors:
            return None
        spellings = self._spellings(role, layer, suffix)
        name = next((name for name in spellings if name in self._tensors), None)
        if name is None:
            self._problems.append(f"{spellings[-1]} is missing")
            return None
        self._unused.discard(name)
        if (found := tuple(self._tensors[name].shape)) != shape:
            self._problems.append(f"{name} has the shape {list(found)}, not {list(shape)}")
            return None
        return self._tensors[name]


def _part(whole: Weight, role: str, start: int, length: int) -> Weight:
    tensor = Part(whole.tensor, start, length) if whole.tensor else None
    return Weight(role, whole.layer, (length, *whole.shape[1:]), tensor)
