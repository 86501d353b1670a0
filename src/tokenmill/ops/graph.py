"""The ops that a forward pass is made of. Each works on a flat batch: a row per token, whatever its sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.weights import Weight
from tokenmill.spec.schema import Activation

Index = Literal["token", "position", "token_type"]
Rows = Any  # float32 [rows, width] in a backend's own memory: a NumPy array on a CPU, a torch tensor on a GPU
Handler = Callable[[Sequence[Rows], Sequence[Rows]], None]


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
    magnitude: float = 1.0  # of the cosines and sines, as YaRN and LongRoPE have it


@dataclass(frozen=True, eq=False)
class Scoring:
    """How a query meets a key. Their product is scaled, then capped, and then the biases are added.

    The distance is the key's position minus the query's.
    """

    scale: float
    rotary: Rotary | None = None
    soft_cap: float | None = None  # cap · tanh(score / cap)
    window: int | None = None  # a key is seen only if |distance| < window
    slopes: NDArray[np.float32] | None = None  # [heads]: ALiBi's bias, -slope · |distance|
    distance_bias: NDArray[np.float32] | None = None  # [heads, 2n + 1], for distances clamped to -n … n


@dataclass(frozen=True)
class Expert:
    """down · (activation(gate · x) × up · x)"""

    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True)
class _Op:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True, kw_only=True)
class Embed(_Op):
    """scale · table[index + offset] for each token, added to the input if there is one."""

    table: Weight
    index: Index
    offset: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class Norm(_Op):
    """Each `group` columns by themselves: the whole row, or one head. Gain and bias are that long."""

    group: int
    subtract_mean: bool  # LayerNorm rather than RMSNorm
    epsilon: float
    gain: Weight | None
    bias: Weight | None


@dataclass(frozen=True, kw_only=True)
class Linear(_Op):
    """scale · activation(matrix · x + bias) for each projection, capped, plus the second input if there is one.

    Gated, there is one output, with activation(first projection) × second projection in place of the activation.
    """

    projections: tuple[Projection, ...]
    activation: Activation | None
    gated: bool
    scale: float
    soft_cap: float | None  # cap · tanh(y / cap), so a cap of 1 is a plain tanh


@dataclass(frozen=True, kw_only=True)
class Experts(_Op):
    """The inputs are x, the router's logits and, optionally, something to add to.

    Each row goes through the `top_k` experts with the highest logits, the first among equals. Their results are
    weighted by the softmax over all logits or, with `renormalize`, over the chosen ones. No other expert is read.
    """

    experts: tuple[Expert, ...]
    activation: Activation
    top_k: int
    renormalize: bool


@dataclass(frozen=True, kw_only=True)
class Add(_Op):
    """The sum of two inputs."""


@dataclass(frozen=True, kw_only=True)
class Attention(_Op):
    """Attention on the inputs query, key and value.

    Causal, its keys and values go through the cache at `layer`. Otherwise each chunk is a whole sequence, all of whose
    tokens see each other, and nothing is kept. With only a query it is cross-attention, to what StoreSource left.
    """

    layer: int
    head_dim: int
    causal: bool
    scoring: Scoring

    @property
    def cross(self) -> bool:
        return len(self.inputs) == 1

    @property
    def uses_cache(self) -> bool:
        return self.causal or self.cross


@dataclass(frozen=True, kw_only=True)
class StoreSource(_Op):
    """In an encoder: puts the inputs key and value in the cache, for the cross-attention of the decoder's `layer`."""

    layer: int


@dataclass(frozen=True, kw_only=True)
class SelectOutputs(_Op):
    """Keeps only the batch's output rows, so that later ops skip the rows that nobody wants.

    Embed, Attention and StoreSource need every row, and cannot follow it.
    """


@dataclass(frozen=True, kw_only=True)
class Collective(_Op):
    """Leaves the backend: `handler(inputs, outputs)` reads the former and fills the latter, once in every step.

    It may wait for another device. The arrays hold the step's own rows, perhaps none, and are valid only in the call.
    """

    handler: Handler
    selected: bool = False  # the outputs have the batch's output rows, as after SelectOutputs, and not a row per token


Op = Embed | Norm | Linear | Experts | Add | Attention | StoreSource | SelectOutputs | Collective

_NAMES = {
    Embed: "embed",
    Norm: "norm",
    Experts: "experts",
    Add: "add",
    Attention: "attention",
    StoreSource: "store_source",
    SelectOutputs: "select",
    Collective: "exchange",
}


def op_name(op: Op) -> str:
    """Gives the op's name in a profile, which is the same in every layer."""
    if isinstance(op, Linear):
        roles = "+".join(projection.matrix.role for projection in op.projections)
        return "head" if roles == "token_embedding" else roles  # tied
    return "cross_attention" if isinstance(op, Attention) and op.cross else _NAMES[type(op)]


@dataclass
class Graph:
    """Records ops in order. The last one's output is the result: a decoder's logits, or an encoder's rows.

    If it has none, nothing is sampled: the result is another device's to give.
    """

    num_layers: int
    cache_groups: tuple[CacheGroup, ...] = ()  # An encoder has its decoder's, or none if it stands alone.
    ops: list[Op] = field(default_factory=list)
    encoder: "Graph | None" = None  # of an encoder-decoder model, whose decoder this is; they may share weights

    def embed(
        self, table: Weight, index: Index, add_to: Value | None = None, *, offset: int = 0, scale: float = 1.0
    ) -> Value:
        inputs, outputs = (add_to,) if add_to else (), (Value(table.shape[1]),)
        return self._record(Embed(inputs, outputs, table=table, index=index, offset=offset, scale=scale))[0]

    def norm(
        self,
        x: Value,
        gain: Weight | None,
        bias: Weight | None,
        *,
        subtract_mean: bool,
        epsilon: float,
        group: int | None = None,
    ) -> Value:
        outputs, group = (Value(x.width),), group or x.width
        op = Norm((x,), outputs, group=group, subtract_mean=subtract_mean, epsilon=epsilon, gain=gain, bias=bias)
        return self._record(op)[0]

    def linear(
        self,
        x: Value,
        *projections: Projection,
        activation: Activation | None = None,
        gated: bool = False,
        scale: float = 1.0,
        soft_cap: float | None = None,
        add_to: Value | None = None,
    ) -> tuple[Value, ...]:
        inputs = (x, add_to) if add_to else (x,)
        outputs = tuple(Value(each.matrix.shape[0]) for each in (projections[:1] if gated else projections))
        op = Linear(
            inputs, outputs, projections=projections, activation=activation, gated=gated, scale=scale, soft_cap=soft_cap
        )
        return self._record(op)

    def experts(
        self,
        x: Value,
        router_logits: Value,
        experts: Sequence[Expert],
        *,
        activation: Activation,
        top_k: int,
        renormalize: bool,
        add_to: Value | None = None,
    ) -> Value:
        inputs, outputs = (x, router_logits, add_to) if add_to else (x, router_logits), (Value(x.width),)
        op = Experts(inputs, outputs, experts=(*experts,), activation=activation, top_k=top_k, renormalize=renormalize)
        return self._record(op)[0]

    def add(self, left: Value, right: Value) -> Value:
        return self._record(Add((left, right), (Value(left.width),)))[0]

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        scoring: Scoring,
        *,
        layer: int,
        head_dim: int,
        causal: bool = True,
    ) -> Value:
        inputs, outputs = (query, key, value), (Value(query.width),)
        return self._record(Attention(inputs, outputs, layer=layer, head_dim=head_dim, causal=causal, scoring=scoring))[
            0
        ]

    def cross_attention(self, query: Value, *, layer: int, head_dim: int, scale: float) -> Value:
        outputs = (Value(query.width),)
        op = Attention((query,), outputs, layer=layer, head_dim=head_dim, causal=False, scoring=Scoring(scale))
        return self._record(op)[0]

    def store_source(self, key: Value, value: Value, *, layer: int) -> None:
        self._record(StoreSource((key, value), (), layer=layer))

    def select_outputs(self, x: Value) -> Value:
        return self._record(SelectOutputs((x,), (Value(x.width),)))[0]

    def collective(
        self, handler: Handler, *inputs: Value, widths: Sequence[int] = (), selected: bool = False
    ) -> tuple[Value, ...]:
        return self._record(Collective(inputs, tuple(map(Value, widths)), handler=handler, selected=selected))

    def cache_place(self, layer: int) -> tuple[int, int]:
        """Gives the group that holds this layer's cache, and the layer's place among the group's."""
        groups = enumerate(self.cache_groups)
        return next((index, group.layers.index(layer)) for index, group in groups if layer in group.layers)

    def cache_group_of(self, layer: int) -> CacheGroup:
        return self.cache_groups[self.cache_place(layer)[0]]

    def largest_head_dim(self) -> int:
        return max((op.head_dim for op in self.all_ops() if isinstance(op, Attention)), default=0)

    def all_ops(self) -> list[Op]:
        """Gives the encoder's ops, and then this graph's own."""
        return self.encoder.ops + self.ops if self.encoder else self.ops

    def weights(self) -> list[Weight]:
        """Gives each weight once, in the order of use, and the encoder's too."""
        return list(dict.fromkeys(weight for op in self.all_ops() for weight in weights_of(op)))

    def _record(self, op: Op) -> tuple[Value, ...]:
        self.ops.append(op)
        return op.outputs


def weights_of(op: Op) -> list[Weight]:
    match op:
        case Embed():
            return [op.table]
        case Norm():
            return [weight for weight in (op.gain, op.bias) if weight]
        case Linear():
            return [weight for each in op.projections for weight in (each.matrix, each.bias) if weight]
        case Experts():
            return [weight for each in op.experts for weight in (each.gate, each.up, each.down)]
    return []
