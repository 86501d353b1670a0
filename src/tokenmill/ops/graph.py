"""The ops that a forward pass is made of. Each works on a flat batch: a row per token, whatever its sequence."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.weights import Weight
from tokenmill.spec.schema import Activation


@dataclass(frozen=True, eq=False)
class Value:
    """Float32 [rows, width], written by one op."""

    width: int


@dataclass(frozen=True)
class Projection:
    matrix: Weight
    bias: Weight | None = None


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: NDArray[np.float32]  # radians per position, for each pair of a head's leading dimensions
    adjacent_pairs: bool  # dimension 2i turns with 2i + 1, rather than i with i + len(frequencies)


@dataclass(frozen=True, kw_only=True)
class _Op:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True, kw_only=True)
class Embed(_Op):
    """A row of the table for each token, added to the input if there is one."""

    table: Weight
    index: Literal["token", "position"]


@dataclass(frozen=True, kw_only=True)
class Norm(_Op):
    subtract_mean: bool  # LayerNorm rather than RMSNorm
    epsilon: float
    gain: Weight
    bias: Weight | None


@dataclass(frozen=True, kw_only=True)
class Linear(_Op):
    """activation(matrix · x + bias) for each projection, plus the second input if there is one.

    Gated, there is one output: activation(first projection) × second projection.
    """

    projections: tuple[Projection, ...]
    activation: Activation | None
    gated: bool


@dataclass(frozen=True, kw_only=True)
class Attention(_Op):
    """Causal attention on the inputs query, key and value. Keys and values go through the cache."""

    layer: int
    scale: float
    rotary: Rotary | None


@dataclass(frozen=True, kw_only=True)
class SelectOutputs(_Op):
    """Keeps only the batch's output rows, so that later ops skip the rows that nobody samples."""


Op = Embed | Norm | Linear | Attention | SelectOutputs


def op_name(op: Op) -> str:
    """For profiles: the same in every layer."""
    if isinstance(op, Linear):
        return "+".join(projection.matrix.role for projection in op.projections)
    return {Embed: "embed", Norm: "norm", Attention: "attention", SelectOutputs: "select"}[type(op)]


@dataclass(frozen=True)
class KvShape:
    layers: int
    kv_heads: int
    head_dim: int


@dataclass
class Graph:
    """Records ops in order. The last one's output is the logits."""

    kv_shape: KvShape
    ops: list[Op] = field(default_factory=list)

    def embed(self, table: Weight, index: Literal["token", "position"], add_to: Value | None = None) -> Value:
        inputs = (add_to,) if add_to else ()
        return self._record(Embed(inputs=inputs, outputs=(Value(table.shape[1]),), table=table, index=index))[0]

    def norm(self, x: Value, gain: Weight, bias: Weight | None, *, subtract_mean: bool, epsilon: float) -> Value:
        outputs = (Value(x.width),)
        op = Norm(inputs=(x,), outputs=outputs, subtract_mean=subtract_mean, epsilon=epsilon, gain=gain, bias=bias)
        return self._record(op)[0]

    def linear(
        self,
        x: Value,
        *projections: Projection,
        activation: Activation | None = None,
        gated: bool = False,
        add_to: Value | None = None,
    ) -> tuple[Value, ...]:
        inputs = (x, add_to) if add_to else (x,)
        outputs = tuple(Value(each.matrix.shape[0]) for each in (projections[:1] if gated else projections))
        op = Linear(inputs=inputs, outputs=outputs, projections=projections, activation=activation, gated=gated)
        return self._record(op)

    def attention(
        self, query: Value, key: Value, value: Value, *, layer: int, scale: float, rotary: Rotary | None
    ) -> Value:
        outputs = (Value(query.width),)
        op = Attention(inputs=(query, key, value), outputs=outputs, layer=layer, scale=scale, rotary=rotary)
        return self._record(op)[0]

    def select_outputs(self, x: Value) -> Value:
        return self._record(SelectOutputs(inputs=(x,), outputs=(Value(x.width),)))[0]

    def weights(self) -> list[Weight]:
        """Each once, in the order of use."""
        found: list[Weight | None] = []
        for op in self.ops:
            match op:
                case Embed():
                    found.append(op.table)
                case Norm():
                    found += (op.gain, op.bias)
                case Linear():
                    found += (weight for each in op.projections for weight in (each.matrix, each.bias))
        return list(dict.fromkeys(weight for weight in found if weight))

    def _record(self, op: Op) -> tuple[Value, ...]:
        self.ops.append(op)
        return op.outputs
