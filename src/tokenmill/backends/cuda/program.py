"""A graph translated into kernel launches. None of them waits for the device, so a CUDA graph can hold them all."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cuda.inputs import Demands, GroupDemands, Sections
from tokenmill.backends.cuda.kernels.attention import tall_tile
from tokenmill.backends.cuda.kernels.heads import LayerCache
from tokenmill.backends.cuda.kernels.probes import PROBE_WORDS, probe
from tokenmill.backends.cuda.limits import attends_in_float32
from tokenmill.backends.cuda.memory import feature_columns
from tokenmill.backends.cuda.nodes import attention, products, recurrent, rows
from tokenmill.backends.cuda.nodes.frame import Frame
from tokenmill.backends.cuda.precision import value_dtypes
from tokenmill.backends.cuda.weights.loading import Weights
from tokenmill.ops import graph as ops

Node = Callable[[Frame], None]


class Program:
    def __init__(self, graph: ops.Graph, weights: Weights, kv_dtype: str, processors: int) -> None:
        self._graph, self._weights, self._processors = graph, weights, processors
        self._dtypes = value_dtypes(graph, weights.encodings)
        exact = attends_in_float32(graph, weights.encodings, kv_dtype)
        self._attention_dtype = torch.float32 if exact else torch.float16
        self._state_offsets = graph.state_offsets()
        self._selected = graph.selected_values()
        _require_every_row(graph, self._selected)
        self._readers: dict[ops.Value, list[ops.Op]] = {value: [] for value in self._dtypes}
        for op in graph.ops:
            for value in op.inputs:
                self._readers[value].append(op)
        self.demands = _demands(graph, self._attention_dtype)

        mixtures = [op for op in graph.ops if isinstance(op, ops.Experts)]
        sizes = [len(op.experts) for op in mixtures]
        self.expert_counts = torch.zeros(sum(sizes), dtype=torch.int32, device=weights.device)
        self._counts = dict(zip(map(id, mixtures), self.expert_counts.split_with_sizes(sizes), strict=False))
        # One before the first op, one after each, and one after sampling.
        self.probes = torch.zeros((len(graph.ops) + 2, PROBE_WORDS), dtype=torch.int64, device=weights.device)
        self.names = [*map(ops.op_name, graph.ops)]
        self._nodes = [self._translate(op, after) for op, after in zip(graph.ops, [*graph.ops[1:], None], strict=True)]

        self._result = next(iter(graph.ops[-1].outputs), None)
        self.output_width = self._result.width if self._result else 0
        self._expert_bytes = np.array(
            [size for node in self._nodes if isinstance(node, products.Experts) for size in node.expert_bytes], np.int64
        )
        self._dense_bytes = [0, 0]  # of the products with every row, and of those with the output rows
        for op, node in zip(graph.ops, self._nodes, strict=True):
            if isinstance(node, products.Linear | products.HeadLinear):
                self._dense_bytes[op.inputs[0] in self._selected] += node.nbytes

    def run(
        self,
        inputs: Sections[Tensor],
        blocks: int,
        cache: Mapping[int, LayerCache],
        probed: bool,
        is_rehearsal: bool = False,
    ) -> Tensor:
        """The last op's rows, in float32. A value's memory is free for the next as soon as its last reader is done."""
        frame = Frame(inputs, blocks, cache, self._dtypes, self._processors, is_rehearsal)
        if len(self.expert_counts):
            self.expert_counts.zero_()
        if probed:
            probe(self.probes[0])
        for index, (op, node) in enumerate(zip(self._graph.ops, self._nodes, strict=True)):
            node(frame)
            if probed:
                shown = [(frame.values[value], frame.live_rows(value in self._selected)) for value in op.outputs]
                probe(self.probes[index + 1], *(shown[0] if shown else ()))
            for value in op.inputs:
                if self._readers[value][-1] is op:
                    frame.values.pop(value, None)
        if self._result is None:
            return inputs.token.new_empty((0, 0), dtype=torch.float32)
        return frame.rows(self._result).contiguous()

    def bytes_read(self, outputs: int, expert_counts: NDArray[np.int32]) -> int:
        return sum(self._dense_bytes[: 2 if outputs else 1]) + int(self._expert_bytes[expert_counts > 0].sum())

    def _translate(self, op: ops.Op, after: ops.Op | None) -> Node:
        weights, graph = self._weights, self._graph
        norm = rows.Norm(after, weights) if isinstance(after, ops.Norm) and after.inputs == op.outputs else None
        match op:
            case ops.Embed():
                return rows.Embed(op, weights)
            case ops.ImageRows():
                return partial(rows.image_rows, op)
            case ops.Norm():
                return rows.Norm(op, weights)
            case ops.Linear():
                return products.Linear(op, weights, norm, self._feeds_attention(op))
            case ops.HeadLinear():
                return products.HeadLinear(op, weights)
            case ops.Experts():
                return products.Experts(op, weights, norm, self._counts[id(op)], op.inputs[0] in self._selected)
            case ops.Add():
                return rows.Add(op, weights, norm)
            case ops.Gate():
                return partial(rows.apply_gate, op)
            case ops.SelectColumns():
                return partial(rows.select_columns, op)
            case ops.JoinHeads():
                return partial(rows.join_heads, op)
            case ops.Convolution():
                return recurrent.Convolution(op, weights, self._state_offsets[op])
            case ops.Recurrence():
                return recurrent.Recurrence(op, weights, self._state_offsets[op])
            case ops.Attention():
                return attention.Attention(op, weights, *_group_and_kv_heads(graph, op), self._attention_dtype)
            case ops.StoreSource():
                return partial(attention.store_source, op, graph.cache_group_of(op.layer).head_dim)
            case ops.SelectOutputs():
                return partial(rows.select_outputs, op)
            case ops.Collective():
                return partial(rows.collective, op)

    def _feeds_attention(self, op: ops.Linear) -> bool:
        """Whether its outputs are exactly the inputs of one op that can add up their parts."""
        readers = [reader for value in op.outputs for reader in self._readers[value]]
        return bool(readers) and all(
            isinstance(reader, ops.Attention | ops.StoreSource) and reader.inputs == op.outputs for reader in readers
        )


def _require_every_row(graph: ops.Graph, selected: set[ops.Value]) -> None:
    for op in graph.ops:
        needs_all = isinstance(op, ops.Embed | ops.ImageRows | ops.RecurrentOp | ops.Attention | ops.StoreSource)
        if needs_all and not selected.isdisjoint(op.inputs):
            raise ValueError(f"{ops.op_name(op)} needs a row for every token")


def is_capturable(graph: ops.Graph) -> bool:
    """Tells whether a CUDA graph can hold a step."""
    return bool(graph.ops[-1].outputs) and not any(map(_needs_the_host, graph.ops))


def _needs_the_host(op: ops.Op) -> bool:
    """To call a handler, or to size an encoder's passing cache."""
    return isinstance(op, ops.Collective) or (isinstance(op, ops.Attention) and not op.uses_cache)


def _group_and_kv_heads(graph: ops.Graph, op: ops.Attention) -> tuple[int, int]:
    if not op.uses_cache:
        return 0, op.inputs[1].width // op.head_dim
    return graph.cache_place(op.layer)[0], graph.cache_group_of(op.layer).kv_heads


def _demands(graph: ops.Graph, dtype: torch.dtype) -> Demands:
    attentions = [op for op in graph.ops if isinstance(op, ops.Attention)]
    stores_source = any(isinstance(op, ops.StoreSource) for op in graph.ops)
    stateful = next((op for op in graph.ops if isinstance(op, ops.RecurrentOp)), None)
    groups: dict[int, GroupDemands] = {}
    for op in attentions:
        group, kv_heads = _group_and_kv_heads(graph, op)
        window = graph.cache_groups[group].window if op.uses_cache else 0
        own = GroupDemands(op.inputs[0].width // (kv_heads * op.head_dim), tall_tile(op.head_dim, dtype), window)
        first = groups.setdefault(group, own)
        assert first == own, "the layers of a group have the same heads"
    if stores_source:
        groups.setdefault(0, GroupDemands(0, 1, 0))
    return Demands(
        [(op.index, range(op.table.shape[0] - op.offset)) for op in graph.ops if isinstance(op, ops.Embed)],
        groups,
        uses_pool=stores_source or stateful is not None or any(op.uses_cache for op in attentions),
        uses_sources=any(op.cross for op in attentions),
        recurrent_group=graph.cache_place(stateful.layer)[0] if stateful else None,
        uses_coordinates=any(op.scoring.rotary and op.scoring.rotary.axes for op in attentions),
        looks_ahead=any(op.scoring.looks_ahead for op in attentions),
        feature_columns=feature_columns(graph),
    )
