"""Cuts a model down to a few layers with random weights, whose ops take the time that the whole model's would.

Ops that have the same shapes and data types cost the same. So the first few of each kind are kept, and stand for the
rest. This needs no knowledge of families, and covers layers that differ in their mixer, their window or their types.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import count
from typing import Any

from tokenmill.backends.cpu.memory import matrix_bytes
from tokenmill.ops import graph as ops
from tokenmill.ops.graph import Graph, Op, Value, weights_of
from tokenmill.ops.weights import Encoding, Weight
from tokenmill.predict.random_weights import ConstantVector, RandomMatrix

TOKENS, OUTPUTS = "tokens", "outputs"
# An op's time follows the step's tokens, or its output rows, or what it does with the cache group of this number.
Part = str | int

_TABLE_ROWS = 4096  # A table of tokens that is only looked up needs no more rows.
# If the embeddings outweigh what random layers add to them, tokens stay unlike each other and choose different experts.
_EMBEDDING_SCALE = 1e4


@dataclass(frozen=True)
class Miniature:
    graph: Graph
    encodings: dict[Weight, Encoding]
    parts: list[Part]  # This list and the next have an entry for each op.
    stands_for: list[float]  # The op is timed in place of so many of the model's.
    num_token_ids: int

    @property
    def layers(self) -> int:
        return len({weight.layer for weight in self.encodings} - {None})


def make_miniature(graph: Graph, encodings: Mapping[Weight, Encoding], least_bytes: int) -> Miniature:
    """Keeps enough layers that a step reads `least_bytes`, since fewer would be served from the processor's caches."""
    parts = _parts(graph)
    kinds = [_kind(op, part, encodings) for op, part in zip(graph.ops, parts, strict=True)]
    in_model = Counter(kinds)
    each = _ops_to_keep(dict(zip(kinds, graph.ops, strict=True)), in_model, encodings, least_bytes)

    kept: list[int] = []
    seen, latest, substitutes = Counter[Hashable](), dict[Hashable, Op](), dict[Value, Value]()
    for index, (op, kind) in enumerate(zip(graph.ops, kinds, strict=True)):
        seen[kind] += 1
        if seen[kind] <= each:
            kept.append(index)
            latest[kind] = op
        else:
            substitutes.update(zip(op.outputs, latest[kind].outputs, strict=True))

    kept_ops = [graph.ops[index] for index in kept]
    weights = _random_weights(kept_ops, encodings)
    small = Graph(graph.num_layers, ops=[_rebuilt(op, {**substitutes, **weights}) for op in kept_ops])
    small.ops = [replace(op, scale=_EMBEDDING_SCALE) if isinstance(op, ops.Embed) else op for op in small.ops]
    _cut_caches(small, graph)
    tables = (op.table for op in small.ops if isinstance(op, ops.Embed) and op.index == "token")
    return Miniature(
        small,
        {new: replace(encodings[old], gain=None) for old, new in weights.items() if old in encodings},
        [parts[index] for index in kept],
        [in_model[kinds[index]] / min(each, in_model[kinds[index]]) for index in kept],
        min(table.shape[0] for table in tables),
    )


def _parts(graph: Graph) -> list[Part]:
    parts: list[Part] = []
    selected: set[Value] = set()
    for op in graph.ops:
        if isinstance(op, ops.Attention | ops.RecurrentOp):
            parts.append(graph.cache_place(op.layer)[0])
        elif isinstance(op, ops.SelectOutputs) or selected.intersection(op.inputs):
            selected.update(op.outputs)
            parts.append(OUTPUTS)
        else:
            parts.append(TOKENS)
    return parts


def _kind(op: Op, part: Part, encodings: Mapping[Weight, Encoding]) -> Hashable:
    weights = tuple((each.role, each.shape, each in encodings and encodings[each].dtype) for each in weights_of(op))
    return type(op).__name__, part, tuple(value.width for value in (*op.inputs, *op.outputs)), weights


def _ops_to_keep(
    examples: Mapping[Hashable, Op], in_model: Counter[Hashable], encodings: Mapping[Weight, Encoding], least_bytes: int
) -> int:
    """Gives how many ops of each kind it takes."""
    sizes = {
        kind: sum(matrix_bytes(each, encodings[each].dtype) for each in weights_of(op) if each in encodings)
        for kind, op in examples.items()
        if not isinstance(op, ops.Embed)
    }
    enough = min(least_bytes, sum(size * in_model[kind] for kind, size in sizes.items()))
    return next(n for n in count(1) if sum(size * min(n, in_model[kind]) for kind, size in sizes.items()) >= enough)


def _random_weights(kept: list[Op], encodings: Mapping[Weight, Encoding]) -> dict[Weight, Weight]:
    tables = {op.table for op in kept if isinstance(op, ops.Embed) and op.index == "token"}
    tables -= {weight for op in kept if not isinstance(op, ops.Embed) for weight in weights_of(op)}
    decays = {op.decay for op in kept if isinstance(op, ops.Recurrence)}  # With a positive one, a state would grow.
    weights: dict[Weight, Weight] = {}
    for seed, old in enumerate(dict.fromkeys(weight for op in kept for weight in weights_of(op))):
        if old in encodings:
            shape = (min(old.shape[0], _TABLE_ROWS), old.shape[1]) if old in tables else old.shape
            weights[old] = Weight(old.role, old.layer, shape, RandomMatrix(shape, encodings[old].dtype, seed))
        else:
            weights[old] = Weight(old.role, old.layer, old.shape, ConstantVector(old.shape, -1 if old in decays else 1))
    return weights


def _rebuilt(item: Any, replacements: Mapping[Any, Any]) -> Any:
    """Copies an op, or a piece of one, with other values and weights."""
    if isinstance(item, Value | Weight):
        return replacements.get(item, item)
    if isinstance(item, tuple):
        return tuple(_rebuilt(each, replacements) for each in item)
    if isinstance(item, Op | ops.Projection | ops.Expert | ops.Routing):
        return replace(item, **{each.name: _rebuilt(getattr(item, each.name), replacements) for each in fields(item)})
    return item


def _cut_caches(small: Graph, whole: Graph) -> None:
    """Leaves each cache group the layers that a kept op writes. An op that only reads is given one of those."""
    readers = [index for index, op in enumerate(small.ops) if isinstance(op, ops.Attention) and not op.has_own_keys]
    written = {
        op.layer
        for index, op in enumerate(small.ops)
        if isinstance(op, ops.Attention | ops.RecurrentOp) and index not in readers
    }
    small.cache_groups = tuple(
        replace(group, layers=tuple(layer for layer in group.layers if layer in written))
        for group in whole.cache_groups
    )
    for index in readers:
        op = small.ops[index]
        assert isinstance(op, ops.Attention)
        small.ops[index] = replace(op, layer=small.cache_groups[whole.cache_place(op.layer)[0]].layers[0])
