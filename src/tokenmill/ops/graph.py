"""The ops that a forward pass is made of. Each works on a flat batch: a row per token, whatever its sequence."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.cache import JOURNAL_TOKENS, CacheGroup
from tokenmill.ops.weights import Weight
from tokenmill.spec.schema import Activation

Index = Literal["token", "position", "token_type"]
Rows = Any  # float32 [rows, width] in a backend's own memory: a NumPy array on a CPU, a torch tensor on a GPU
_STATE_COLUMNS = 32  # A recurrent state's rows are padded to this, as the CPU's kernels need them.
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
    axes: tuple[
        int, ...
    ] = ()  # For each pair, this names the token's coordinate that it turns by, if not its position.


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
    query_growth: tuple[float, int] | None = (
        None  # (rate, period): the scale grows by rate · ln(1 + position // period).
    )
    looks_ahead: bool = False  # Causal attention also sees the batch's `lookahead`, which is the rest of an image.


@dataclass(frozen=True)
class Expert:
    """down · (activation(gate · x) × up · x) or, without a gate, down · activation(up · x)."""

    gate: Projection | None
    up: Projection
    down: Projection

    @property
    def widening(self) -> tuple[Projection, ...]:
        return (self.gate, self.up) if self.gate else (self.up,)

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (*self.widening, self.down)


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a row chooses its experts. The `top_k` with the highest scores win, and the first among equals.

    A score is the softmax over the router's logits, or their sigmoid. The winners' scores weigh their results.
    """

    top_k: int
    renormalize: bool  # The weights are divided by their sum, before they are scaled.
    sigmoid: bool = False
    selection_bias: Weight | None = None  # It is added to the scores for the choice alone.
    # Experts lie in so many equal groups. Only the `top_groups` whose two best scores add up highest take part.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    expert_scales: Weight | None = None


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
class ImageRows(_Op):
    """Copies the input, or zeros if there is none, and puts in the features of the batch's image rows.

    It takes as many of their columns as the output has, from `start` on. They replace a row, or are added to it.
    """

    start: int
    adds: bool


@dataclass(frozen=True, kw_only=True)
class Norm(_Op):
    """Each `group` columns by themselves: the whole row, or one head. Gain and bias are that long.

    The gain may also be as long as the row, if the groups are a multiple of 32 wide.
    """

    group: int
    subtract_mean: bool  # LayerNorm rather than RMSNorm
    epsilon: float
    gain: Weight | None
    bias: Weight | None
    scale: float = 1.0  # It multiplies the gain.


@dataclass(frozen=True, kw_only=True)
class Linear(_Op):
    """scale · activation(matrix · x + bias) for each projection, capped, plus the second input if there is one.

    Gated, there is one output, with activation(first projection) × second projection in place of the activation.
    The activation clamped_swiglu is gpt-oss's: it holds both projections within 7, and adds 1 to the second.
    """

    projections: tuple[Projection, ...]
    activation: Activation | None
    gated: bool
    scale: float
    soft_cap: float | None  # cap · tanh(y / cap), so a cap of 1 is a plain tanh


@dataclass(frozen=True, kw_only=True)
class Experts(_Op):
    """The inputs are x, the router's logits and, optionally, something to add to. Only chosen experts are read."""

    experts: tuple[Expert, ...]
    activation: Activation
    routing: Routing


@dataclass(frozen=True, kw_only=True)
class Add(_Op):
    """The sum of two inputs, times the scale's one element if there is a scale."""

    scale: Weight | None = None


@dataclass(frozen=True, kw_only=True)
class Gate(_Op):
    """activation(first input) × second input, plus the third if there is one. The first may have a single column."""

    activation: Activation | None


@dataclass(frozen=True, kw_only=True)
class SelectColumns(_Op):
    """Keeps as many of the input's columns as the output has, from `start` on."""

    start: int


@dataclass(frozen=True, kw_only=True)
class HeadLinear(_Op):
    """Multiplies each head of the input by a matrix of its own. A narrower matrix takes the head's last columns."""

    matrices: tuple[Weight, ...]


@dataclass(frozen=True, kw_only=True)
class JoinHeads(_Op):
    """Each head of the output has that head's columns of the first input, and then those of the second."""

    heads: int


@dataclass(frozen=True, kw_only=True)
class Convolution(_Op):
    """Each column becomes the activation of a weighted sum of its own latest values. Those before position 0 are zeros.

    Its part of the recurrent state of `layer` is a ring of inputs, long enough to go back over a rejected draft.
    """

    layer: int
    kernel: Weight  # This vector is [columns, taps], with the oldest value's weight first.
    bias: Weight | None
    activation: Activation | None

    @property
    def taps(self) -> int:
        return self.kernel.size // self.inputs[0].width

    @property
    def ring_shape(self) -> tuple[int, int]:
        """The input of position p lies in row p % rows."""
        return self.taps - 1 + JOURNAL_TOKENS, _padded(self.inputs[0].width)

    @property
    def state_floats(self) -> int:
        return math.prod(self.ring_shape)


@dataclass(frozen=True, kw_only=True)
class Recurrence(_Op):
    """Linear attention with decay, on the inputs query, key, value, time step and, for the delta rule, update rate.

    Each head has a state S of [key_dim, value_dim], and takes the tokens in turn:

        step = softplus(time step + step_bias)
        S = S · exp(step · decay)
        update = sigmoid(update rate) · (value - Sᵀ · key) under the delta rule, and step · value in Mamba-2
        S = S + key · updateᵀ
        output = Sᵀ · query + skip · value

    A drafted token leaves S as it was, and only notes its update, key and factor of decay in a journal beside it.
    """

    layer: int
    key_dim: int
    key_heads: tuple[int, ...]  # For each head, this names the head of the query and the key that it reads.
    decay: Weight  # These three are [heads].
    step_bias: Weight
    skip: Weight | None

    @property
    def is_delta_rule(self) -> bool:
        return len(self.inputs) == 5

    @property
    def value_dim(self) -> int:
        return self.inputs[2].width // len(self.key_heads)

    @property
    def padded_value_dim(self) -> int:
        return _padded(self.value_dim)

    @property
    def entry_floats(self) -> int:
        """An entry of the journal has the padded update, the key, and the factor."""
        return self.padded_value_dim + _padded(self.key_dim + 1)

    @property
    def head_floats(self) -> int:
        """A head's S is followed by its journal, in which position p has entry p % JOURNAL_TOKENS."""
        return self.key_dim * self.padded_value_dim + JOURNAL_TOKENS * self.entry_floats

    @property
    def state_floats(self) -> int:
        return len(self.key_heads) * self.head_floats


def _padded(columns: int) -> int:
    return -(-columns // _STATE_COLUMNS) * _STATE_COLUMNS


@dataclass(frozen=True, kw_only=True)
class Attention(_Op):
    """Attention on the inputs query, key and value.

    Causal, its keys and values go through the cache at `layer`. Otherwise each chunk is a whole sequence, all of whose
    tokens see each other, and nothing is kept. With only a query it reads the cache alone: causally, what an
    earlier op left at `layer`, and otherwise what StoreSource left, which is cross-attention.
    """

    layer: int
    head_dim: int
    causal: bool
    scoring: Scoring
    sinks: Weight | None = None  # [heads]: a score that joins the softmax, but has no value.

    @property
    def has_own_keys(self) -> bool:
        return len(self.inputs) > 1

    @property
    def cross(self) -> bool:
        return not (self.has_own_keys or self.causal)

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

    Embed, ImageRows and the ops that work across tokens need every row, and cannot follow it.
    """


@dataclass(frozen=True, kw_only=True)
class Collective(_Op):
    """Leaves the backend: `handler(inputs, outputs)` reads the former and fills the latter, once in every step.

    It may wait for another device. The arrays hold the step's own rows, perhaps none, and are valid only in the call.
    """

    handler: Handler
    selected: bool = False  # the outputs have the batch's output rows, as after SelectOutputs, and not a row per token


# These treat each row by itself.
RowOp = Norm | Linear | HeadLinear | Experts | Add | Gate | SelectColumns | JoinHeads
RecurrentOp = Convolution | Recurrence
Op = Embed | ImageRows | RowOp | RecurrentOp | Attention | StoreSource | SelectOutputs | Collective

_NAMES = {
    Embed: "embed",
    ImageRows: "embed",
    Norm: "norm",
    Experts: "experts",
    Add: "add",
    Gate: "gating",
    SelectColumns: "select",
    HeadLinear: "head_products",
    JoinHeads: "join",
    Convolution: "convolution",
    Recurrence: "recurrence",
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
    mtp: "Mtp | None" = None

    def embed(
        self, table: Weight, index: Index, add_to: Value | None = None, *, offset: int = 0, scale: float = 1.0
    ) -> Value:
        inputs, outputs = (add_to,) if add_to else (), (Value(table.shape[1]),)
        return self._record(Embed(inputs, outputs, table=table, index=index, offset=offset, scale=scale))[0]

    def image_rows(self, x: Value | int, *, start: int = 0, adds: bool = False) -> Value:
        """A number for `x` is the width of a graph that begins with the features."""
        inputs, width = ((), x) if isinstance(x, int) else ((x,), x.width)
        return self._record(ImageRows(inputs, (Value(width),), start=start, adds=adds))[0]

    def norm(
        self,
        x: Value,
        gain: Weight | None,
        bias: Weight | None,
        *,
        subtract_mean: bool,
        epsilon: float,
        group: int | None = None,
        scale: float = 1.0,
    ) -> Value:
        outputs, group = (Value(x.width),), group or x.width
        op = Norm(
            (x,), outputs, group=group, subtract_mean=subtract_mean, epsilon=epsilon, gain=gain, bias=bias, scale=scale
        )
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
        routing: Routing,
        add_to: Value | None = None,
    ) -> Value:
        inputs, outputs = (x, router_logits, add_to) if add_to else (x, router_logits), (Value(x.width),)
        op = Experts(inputs, outputs, experts=(*experts,), activation=activation, routing=routing)
        return self._record(op)[0]

    def add(self, left: Value, right: Value, scale: Weight | None = None) -> Value:
        return self._record(Add((left, right), (Value(left.width),), scale=scale))[0]

    def gate(self, gate: Value, x: Value, activation: Activation | None, add_to: Value | None = None) -> Value:
        inputs = (gate, x, add_to) if add_to else (gate, x)
        return self._record(Gate(inputs, (Value(x.width),), activation=activation))[0]

    def select_columns(self, x: Value, start: int, width: int) -> Value:
        return self._record(SelectColumns((x,), (Value(width),), start=start))[0]

    def head_linear(self, x: Value, matrices: Sequence[Weight]) -> Value:
        outputs = (Value(len(matrices) * matrices[0].shape[0]),)
        return self._record(HeadLinear((x,), outputs, matrices=(*matrices,)))[0]

    def join_heads(self, first: Value, second: Value, heads: int) -> Value:
        return self._record(JoinHeads((first, second), (Value(first.width + second.width),), heads=heads))[0]

    def convolution(
        self, x: Value, kernel: Weight, bias: Weight | None, *, layer: int, activation: Activation | None
    ) -> Value:
        op = Convolution((x,), (Value(x.width),), layer=layer, kernel=kernel, bias=bias, activation=activation)
        return self._record(op)[0]

    def recurrence(
        self,
        *inputs: Value,
        layer: int,
        key_heads: Sequence[int],
        decay: Weight,
        step_bias: Weight,
        skip: Weight | None = None,
    ) -> Value:
        outputs, key_dim = (Value(inputs[2].width),), inputs[1].width // (max(key_heads) + 1)
        op = Recurrence(
            inputs,
            outputs,
            layer=layer,
            key_dim=key_dim,
            key_heads=(*key_heads,),
            decay=decay,
            step_bias=step_bias,
            skip=skip,
        )
        return self._record(op)[0]

    def attention(
        self,
        *heads: Value,
        scoring: Scoring,
        layer: int,
        head_dim: int,
        causal: bool = True,
        sinks: Weight | None = None,
    ) -> Value:
        """`heads` are the query, and then the key and the value unless an earlier op has stored those."""
        outputs = (Value(heads[0].width),)
        op = Attention(heads, outputs, layer=layer, head_dim=head_dim, causal=causal, scoring=scoring, sinks=sinks)
        return self._record(op)[0]

    def cross_attention(self, query: Value, *, layer: int, head_dim: int, scale: float) -> Value:
        return self.attention(query, scoring=Scoring(scale), layer=layer, head_dim=head_dim, causal=False)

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

    def state_offsets(self) -> dict[RecurrentOp, int]:
        """Gives where each op's state begins within its layer's, in floats. They lie in the order of the ops."""
        offsets, taken = {}, Counter[int]()
        for op in self.ops:
            if isinstance(op, RecurrentOp):
                offsets[op] = taken[op.layer]
                taken[op.layer] += op.state_floats
        return offsets

    def size_states(self) -> None:
        """Makes the recurrent group as large as the ops need it, once they are all recorded."""
        floats = max((offset + op.state_floats for op, offset in self.state_offsets().items()), default=0)
        groups = (
            replace(each, state_floats=floats) if each.kind == "recurrent" else each for each in self.cache_groups
        )
        self.cache_groups = tuple(groups)

    def selected_values(self) -> set[Value]:
        """Gives the values that have the batch's output rows, and not a row for each token."""
        selected: set[Value] = set()
        for op in self.ops:
            follows = isinstance(op, SelectOutputs) or not selected.isdisjoint(op.inputs)
            if op.selected if isinstance(op, Collective) else follows:
                selected.update(op.outputs)
        return selected

    def largest_head_dim(self) -> int:
        return max((op.head_dim for op in self.all_ops() if isinstance(op, Attention)), default=0)

    def all_ops(self) -> list[Op]:
        """Gives the encoder's ops, then this graph's own, and then the MTP layer's."""
        return [*(self.encoder.ops if self.encoder else ()), *self.ops, *(self.mtp.graph.ops if self.mtp else ())]

    def weights(self) -> list[Weight]:
        """Gives each weight once, in the order of `all_ops`."""
        return list(dict.fromkeys(weight for op in self.all_ops() for weight in weights_of(op)))

    def _record(self, op: Op) -> tuple[Value, ...]:
        self.ops.append(op)
        return op.outputs


@dataclass(eq=False)
class Mtp:
    """A decoder's layer for multi-token prediction. Its graph shares the decoder's embedding, head and cache groups."""

    graph: Graph
    # The decoder leaves its last hidden state here for every token. The MTP graph takes a row for each of its tokens
    # from here, and leaves its own state for each output row.
    hidden_states: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, 0), np.float32))

    def keep(self, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        self.hidden_states = inputs[0].copy()

    def supply(self, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        outputs[0][:] = self.hidden_states


def weights_of(op: Op) -> list[Weight]:
    found: list[Weight | None] = []
    match op:
        case Embed():
            found = [op.table]
        case Norm():
            found = [op.gain, op.bias]
        case Linear():
            found = [weight for each in op.projections for weight in (each.matrix, each.bias)]
        case Experts():
            projections = (projection for expert in op.experts for projection in expert.projections)
            found = [weight for each in projections for weight in (each.matrix, each.bias)]
            found += [op.routing.selection_bias, op.routing.expert_scales]
        case HeadLinear():
            found = [*op.matrices]
        case Add():
            found = [op.scale]
        case Convolution():
            found = [op.kernel, op.bias]
        case Recurrence():
            found = [op.decay, op.step_bias, op.skip]
        case Attention():
            found = [op.sinks]
    return [weight for weight in found if weight]
