"""Partition by tensor: one rank's part of every matrix, and the sums that put the results together again.

Ranks take some of the attention heads, some of the feed-forward's inner width and some of the vocabulary. The
product that follows takes the matching columns, so each rank gets one term of its result.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tokenmill.errors import SettingsError
from tokenmill.model.views import Columns, Part
from tokenmill.ops import graph as ops
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Expert, Graph, Op, Projection, Value
from tokenmill.ops.weights import FLOAT_TYPES, Encoding, Weight
from tokenmill.parallel.port import Port, pad
from tokenmill.parallel.spans import Heads, scaled, split, split_heads, split_recurrent_heads, widened
from tokenmill.quant import block_values

_BLOCK = 32  # columns that share a scale in our own types; also the rows of a panel
_VOCABULARY_ROLES = ("token_embedding", "head")


def split_by_tensor(
    graph: Graph, encodings: Mapping[Weight, Encoding], port: Port
) -> tuple[Graph, Mapping[Weight, Encoding]]:
    """Gives the part of the port's rank, within the port's group. Only the first rank gets the result."""
    slices = _Slices(encodings, port)
    groups = tuple(_own_group(group, graph, slices) for group in graph.cache_groups)
    head_spans = _head_spans(graph, slices)
    part = _Rewriter(graph, groups, head_spans, slices, port).graph
    part.size_states()
    if graph.encoder:
        part.encoder = _Rewriter(graph.encoder, groups, head_spans, slices, port).graph
    return part, slices.encodings


def _own_heads(op: ops.Attention, graph: Graph, slices: "_Slices") -> Heads:
    kv_heads = op.inputs[1].width // op.head_dim if op.has_own_keys else graph.cache_group_of(op.layer).kv_heads
    return slices.heads(op.inputs[0].width // op.head_dim, kv_heads)


def _own_group(group: CacheGroup, graph: Graph, slices: "_Slices") -> CacheGroup:
    users = (op for op in graph.ops if isinstance(op, ops.Attention) and op.layer in group.layers)
    user = next(users, None)
    return replace(group, kv_heads=len(_own_heads(user, graph, slices).keys)) if user else group


def _head_spans(graph: Graph, slices: "_Slices") -> dict[Value, range]:
    """Gives this rank's columns of every query, key and value, from the product that makes it to its attention."""
    spans: dict[Value, range] = {}
    source_spans: dict[int, range] = {}
    for op in reversed(graph.all_ops()):
        if isinstance(op, ops.Attention):
            heads = _own_heads(op, graph, slices)
            queries, keys = (scaled(span, op.head_dim) for span in (heads.queries, heads.keys))
            spans |= zip(op.inputs, (queries, keys, keys), strict=False)
            if op.cross:
                source_spans[op.layer] = keys
        elif isinstance(op, ops.StoreSource):
            spans |= dict.fromkeys(op.inputs, source_spans[op.layer])
        elif isinstance(op, ops.Recurrence) and op.is_delta_rule:
            heads = split_recurrent_heads(op.key_heads, slices.group_size)[slices.rank]
            keys, values = scaled(heads.keys, op.key_dim), scaled(heads.queries, op.value_dim)
            spans |= zip(op.inputs, (keys, keys, values, heads.queries, heads.queries), strict=True)
        elif isinstance(op, ops.Norm | ops.Convolution) and op.outputs[0] in spans:
            spans[op.inputs[0]] = spans[op.outputs[0]]
        elif isinstance(op, ops.HeadLinear):
            raise SettingsError("its latent attention cannot be partitioned by tensor. Partition it by layer.")
        elif isinstance(op, ops.RecurrentOp):
            mixer = "Mamba-2 layers" if isinstance(op, ops.Recurrence) else "short convolutions"
            raise SettingsError(f"its {mixer} cannot be partitioned by tensor. Partition it by layer.")
    for op in graph.ops:  # A gate on the heads' results has their columns.
        if isinstance(op, ops.Attention | ops.Recurrence):
            spans[op.outputs[0]] = spans[op.inputs[0 if isinstance(op, ops.Attention) else 2]]
        elif isinstance(op, ops.Norm) and op.inputs[0] in spans:
            spans[op.outputs[0]] = spans[op.inputs[0]]
        elif isinstance(op, ops.Gate) and op.inputs[1] in spans:
            spans[op.inputs[0]] = spans[op.inputs[1]]
    return spans


class _Slices:
    """One rank's parts of weights. A part is made once, so that tied weights stay tied."""

    def __init__(self, encodings: Mapping[Weight, Encoding], port: Port) -> None:
        self.encodings = dict(encodings)
        self.rank, self.group_size = port.group.index(port.rank), len(port.group)
        self._rows: dict[tuple[Weight, range], Weight] = {}

    def heads(self, heads: int, kv_heads: int) -> Heads:
        return split_heads(heads, kv_heads, self.group_size)[self.rank]

    def rows(self, whole: Weight, span: range) -> Weight:
        if (whole, span) not in self._rows:
            tensor = whole.tensor and Part(whole.tensor, span.start, len(span))
            self._rows[whole, span] = self._encoded(
                whole, replace(whole, shape=(len(span), *whole.shape[1:]), tensor=tensor)
            )
        return self._rows[whole, span]

    def columns(self, whole: Weight, span: range) -> Weight:
        tensor = whole.tensor and Columns(whole.tensor, span.start, len(span))
        return self._encoded(whole, replace(whole, shape=(whole.shape[0], len(span)), tensor=tensor))

    def block(self, matrix: Weight) -> int:
        """Cut between these, its columns are rounded just as they are on one device."""
        stored = block_values(matrix.tensor.dtype) if matrix.tensor else 1
        return max(stored, 1 if self.encodings[matrix].dtype in FLOAT_TYPES else _BLOCK)

    def inner(self, down: Weight) -> range:
        return split(down.shape[1], self.group_size, max(_BLOCK, self.block(down)))[self.rank]

    def vocabularies(self, table: Weight) -> list[range]:
        """Gives every rank's rows of the table."""
        return split(table.shape[0], self.group_size, _BLOCK)

    def expert(self, whole: Expert) -> Expert:
        width, block = whole.down.matrix.shape[1], self.block(whole.down.matrix)
        if width <= block * (self.group_size - 1):
            raise SettingsError(
                f"its experts are {width} wide, which does not give {self.group_size} devices a quantised block of "
                f"{block} each. Use smaller groups, or partition by layer."
            )
        span = split(width, self.group_size, block)[self.rank]
        gate = whole.gate and self.widening(whole.gate, span)
        return Expert(gate, self.widening(whole.up, span), self.narrowing(whole.down, span))

    def widening(self, whole: Projection, rows: range) -> Projection:
        return Projection(self.rows(whole.matrix, rows), whole.bias and self.rows(whole.bias, rows))

    def narrowing(self, whole: Projection, columns: range) -> Projection:
        """Its result is one term of a sum, which the bias must enter only once."""
        return Projection(self.columns(whole.matrix, columns), None if self.rank else whole.bias)

    def attention(self, whole: ops.Attention, columns: range) -> ops.Attention:
        heads, scoring = range(columns.start // whole.head_dim, columns.stop // whole.head_dim), whole.scoring
        own = slice(heads.start, heads.stop)
        slopes, bias = (None if each is None else each[own] for each in (scoring.slopes, scoring.distance_bias))
        sinks = whole.sinks and self.rows(whole.sinks, heads)
        return replace(whole, scoring=replace(scoring, slopes=slopes, distance_bias=bias), sinks=sinks)

    def convolution(self, whole: ops.Convolution, columns: range) -> ops.Convolution:
        kernel = self.rows(whole.kernel, scaled(columns, whole.taps))
        return replace(whole, kernel=kernel, bias=whole.bias and self.rows(whole.bias, columns))

    def recurrence(self, whole: ops.Recurrence) -> ops.Recurrence:
        heads = split_recurrent_heads(whole.key_heads, self.group_size)[self.rank]
        key_heads = tuple(whole.key_heads[head] - heads.keys.start for head in heads.queries)
        decay, step_bias = (self.rows(each, heads.queries) for each in (whole.decay, whole.step_bias))
        return replace(whole, key_heads=key_heads, decay=decay, step_bias=step_bias)

    def _encoded(self, whole: Weight, part: Weight) -> Weight:
        if whole in self.encodings:
            self.encodings[part] = self.encodings[whole]
        return part


class _Rewriter:
    """Each value of the original is held whole, as a span of its columns, or as one term of a sum."""

    def __init__(
        self,
        original: Graph,
        cache_groups: tuple[CacheGroup, ...],
        head_spans: Mapping[Value, range],
        slices: _Slices,
        port: Port,
    ) -> None:
        self.graph = Graph(original.num_layers, cache_groups)
        self._slices, self._port, self._head_spans = slices, port, head_spans
        self._readers = {op.inputs[0]: op for op in original.ops if isinstance(op, ops.Linear)}
        self._own: dict[Value, Value] = {}
        self._spans: dict[Value, range] = {}
        self._terms: set[Value] = set()
        self._selected = original.selected_values()
        for op in original.ops:
            self._rewrite(op)
        for result in original.ops[-1].outputs:
            self._summed(result)

    def _rewrite(self, op: Op) -> None:
        match op:
            case ops.Embed(index="token"):
                self._look_up(op)
            case ops.Linear() if op.inputs[0] in self._spans:
                self._narrow(op)
            case ops.Linear() if op.projections[0].matrix.role in _VOCABULARY_ROLES:
                self._predict(op)
            case ops.Linear() if op.outputs[0] in self._head_spans:
                self._widen(op, [self._head_spans[value] for value in op.outputs])
            case ops.Linear() if op.projections[0].matrix.role in ("gate", "up"):
                down = self._readers[op.outputs[0]].projections[0].matrix
                self._widen(op, [self._slices.inner(down)] * len(op.projections))
            case ops.Experts():
                inputs = *map(self._summed, op.inputs[:2]), *self._addend(op.inputs[2:])
                self._record(replace(op, experts=tuple(map(self._slices.expert, op.experts))), inputs)
                self._terms.update(op.outputs)
            case ops.Attention():
                self._pass_through(self._slices.attention(op, self._spans[op.inputs[0]]))
            case ops.Convolution():
                self._pass_through(self._slices.convolution(op, self._spans[op.inputs[0]]))
            case ops.Recurrence():
                self._spans[op.outputs[0]] = self._spans[op.inputs[2]]
                self._record(self._slices.recurrence(op), tuple(self._own[value] for value in op.inputs))
            case _:
                self._pass_through(op)

    def _pass_through(self, op: Op) -> None:
        """Such an op works on a span of heads as it does on all of them."""
        if op.inputs and op.inputs[0] in self._spans:
            self._spans |= dict.fromkeys(op.outputs, self._spans[op.inputs[0]])
        self._record(op, tuple(map(self._summed, op.inputs)))

    def _look_up(self, op: ops.Embed) -> None:
        span = self._port.vocabulary = self._slices.vocabularies(op.table)[self._slices.rank]
        self._record(replace(op, table=self._slices.rows(op.table, span)), ())
        (looked_up,) = op.outputs
        self._collective(looked_up, self._port.add_up_embeddings, looked_up.width)
        if op.inputs:  # Every rank has the addend, so it joins after the sum.
            self._own[looked_up] = self.graph.add(self._own[looked_up], self._summed(op.inputs[0]))

    def _predict(self, op: ops.Linear) -> None:
        spans, (logits,) = self._slices.vocabularies(op.projections[0].matrix), op.outputs
        self._widen(op, [spans[self._slices.rank]])
        if self._slices.rank == 0:
            self._collective(logits, partial(self._port.gather, spans), logits.width)
        else:
            self.graph.collective(partial(self._port.send, self._port.group[:1]), self._own[logits])

    def _widen(self, op: ops.Linear, spans: list[range]) -> None:
        projections = tuple(self._slices.widening(*each) for each in zip(op.projections, spans, strict=True))
        self._spans |= zip(op.outputs, spans, strict=False)  # gated, two projections have one output
        self._record(replace(op, projections=projections), (self._summed(op.inputs[0]),))

    def _narrow(self, op: ops.Linear) -> None:
        (whole,), x = op.projections, op.inputs[0]
        span = self._spans[x]
        columns = widened(span, self._slices.block(whole.matrix), x.width)
        if columns != span:  # a block that straddles a cut is held by both ranks, and each zeroes the other's inputs
            self._collective(x, partial(pad, span.start - columns.start), len(columns))
        own = self._slices.narrowing(whole, columns)
        self._record(replace(op, projections=(own,)), (self._own[x], *self._addend(op.inputs[1:])))
        self._terms.update(op.outputs)

    def _addend(self, values: tuple[Value, ...]) -> list[Value]:
        """A whole residual must enter the sum once. A term stays one, so two branches need only one sum."""
        return [self._own[value] for value in values if value in self._terms or self._slices.rank == 0]

    def _summed(self, value: Value) -> Value:
        if value in self._terms:
            self._terms.remove(value)
            self._collective(value, self._port.add_up, value.width)
        return self._own[value]

    def _collective(self, value: Value, handler: ops.Handler, width: int) -> None:
        selected = value in self._selected
        (self._own[value],) = self.graph.collective(handler, self._own[value], widths=[width], selected=selected)

    def _record(self, op: Op, inputs: tuple[Value, ...]) -> None:
        outputs = tuple(Value(len(self._spans[each])) if each in self._spans else each for each in op.outputs)
        self._own |= zip(op.outputs, outputs, strict=True)
        self.graph.ops.append(replace(op, inputs=inputs, outputs=outputs))
