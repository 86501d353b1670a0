"""Interprets a graph op by op."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.host_blocks import HostBlocks
from tokenmill.backends.reference import functions, recurrent
from tokenmill.backends.reference.functions import Floats
from tokenmill.backends.reference.rounding import round_to
from tokenmill.ops import graph as ops
from tokenmill.ops.backend import OpTrace, whole_chunks
from tokenmill.ops.batch import Batch, EncoderBatch, Samples
from tokenmill.ops.cache import BLOCK_TOKENS, NO_BLOCK, CacheGroup, PoolSizes
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight
from tokenmill.quant import dequantize

Indices = NDArray[np.int32]


@dataclass(frozen=True)
class _Step:
    """What the ops see of either kind of batch."""

    batch: Batch | EncoderBatch
    chunks: Indices
    token_types: Indices
    sources: Indices

    def indices(self, index: ops.Index) -> Indices:
        if index == "position":
            return np.concatenate([first + np.arange(count) for first, count, _ in self.chunks])
        return self.batch.token_ids if index == "token" else self.token_types

    def heads_by_chunk(self, x: Floats, head_dim: int) -> list[Floats]:
        return np.split(x.reshape(len(x), -1, head_dim), self.chunks[:-1, 1].cumsum())

    def places(self, group: int, table_start: int, first: int, end: int) -> tuple[Indices, Indices]:
        """Gives the block of each of these positions, and its place in that block."""
        positions = np.arange(first, end, dtype=np.int32)
        blocks = np.atleast_2d(self.batch.block_table)[group, table_start + positions // BLOCK_TOKENS]
        if (blocks < 0).any():
            raise ValueError("a block is outside the cache")
        return blocks, positions % BLOCK_TOKENS


class ReferenceRunner(HostBlocks):
    scratch_bytes = 0
    weight_bytes_read = 0

    def __init__(self, graph: Graph, encodings: Mapping[Weight, Encoding], pools: PoolSizes) -> None:
        self._graph, self._kv_type = graph, pools.dtype
        self._weights = {weight: _read(weight, encodings.get(weight)) for weight in graph.weights()}
        self.weight_bytes = sum(array.nbytes for array in self._weights.values())
        self._blocks, swap_blocks = (
            [*map(_empty_pool, graph.cache_groups, counts)] for counts in (pools.blocks, pools.swap_blocks)
        )
        super().__init__([*map(_as_bytes, self._blocks)], [*map(_as_bytes, swap_blocks)])
        self._state_offsets = graph.state_offsets()
        self._traces: list[OpTrace] = []

    def run(self, batch: Batch) -> Samples:
        step = _Step(batch, batch.chunks, np.zeros_like(batch.token_ids), batch.sources)
        logits = self._interpret(self._graph, step)
        if not logits.shape[1]:
            return Samples.allocate(batch, 0)
        start = time.perf_counter()
        samples = _sample(logits, batch)
        self._traces.append(OpTrace("sample", time.perf_counter() - start, []))
        return samples

    def encode(self, batch: EncoderBatch) -> Floats:
        graph = self._graph.encoder or self._graph
        token_types = batch.token_types if len(batch.token_types) else np.zeros_like(batch.token_ids)
        step = _Step(batch, whole_chunks(batch), token_types, np.empty(0, np.int32))
        return self._interpret(graph, step)

    def traces(self) -> list[OpTrace]:
        return self._traces

    def measure_read_bandwidth(self) -> float:
        start = time.perf_counter()
        for array in self._weights.values():
            array.max()
        return self.weight_bytes / (time.perf_counter() - start)

    def _interpret(self, graph: Graph, step: _Step) -> Floats:
        values: dict[ops.Value, Floats] = {}
        self._traces, self.weight_bytes_read = [], 0
        for op in graph.ops:
            start = time.perf_counter()
            outputs = self._apply(op, [values[value] for value in op.inputs], step)
            values.update(zip(op.outputs, outputs, strict=True))
            result = outputs[0] if outputs else np.empty((0, 0), np.float32)
            self._traces.append(OpTrace(ops.op_name(op), time.perf_counter() - start, result[-1:, :8].ravel().tolist()))
        return result

    def _apply(self, op: ops.Op, inputs: list[Floats], step: _Step) -> list[Floats]:
        match op:
            case ops.Embed():
                return [sum(inputs, self._weights[op.table][step.indices(op.index) + op.offset] * op.scale)]
            case ops.ImageRows():
                return [_with_image_rows(op, inputs, step.batch)]
            case ops.Norm():
                normed = functions.normalize(inputs[0].reshape(-1, op.group), op.subtract_mean, op.epsilon)
                gained = normed.reshape(-1, op.gain.size) * self._weights[op.gain] if op.gain else normed
                return [self._biased(gained * op.scale, op.bias).reshape(inputs[0].shape)]
            case ops.Linear():
                outputs = self._project(inputs[0], op.projections, op.activation, op.gated)
                return [sum(inputs[1:], functions.soft_cap(output * op.scale, op.soft_cap)) for output in outputs]
            case ops.Experts():
                return [sum(inputs[2:], self._mix_experts(op, inputs[0], inputs[1]))]
            case ops.Add():
                return [(inputs[0] + inputs[1]) * (self._weights[op.scale] if op.scale else 1)]
            case ops.Gate():
                return [sum(inputs[2:], functions.gate(op.activation, inputs[0], inputs[1]))]
            case ops.HeadLinear():
                heads = zip(np.hsplit(inputs[0], len(op.matrices)), op.matrices, strict=True)
                return [np.hstack([self._multiply(x[:, -matrix.shape[1] :], matrix) for x, matrix in heads])]
            case ops.JoinHeads():
                pairs = zip(*(np.hsplit(x, op.heads) for x in inputs), strict=True)
                return [np.hstack([part for pair in pairs for part in pair])]
            case ops.SelectColumns():
                return [inputs[0][:, op.start : op.start + op.outputs[0].width]]
            case ops.Convolution():
                return [
                    np.concatenate([recurrent.convolve(op, self._weights, *c) for c in self._chunks(op, inputs, step)])
                ]
            case ops.Recurrence():
                return [
                    np.concatenate([recurrent.recur(op, self._weights, *c) for c in self._chunks(op, inputs, step)])
                ]
            case ops.Attention():
                chunks = zip(*(step.heads_by_chunk(x, op.head_dim) for x in inputs), strict=True)
                attended = np.concatenate([self._attend(op, step, index, *heads) for index, heads in enumerate(chunks)])
                return [attended.reshape(inputs[0].shape)]
            case ops.StoreSource():
                keys, values = (step.heads_by_chunk(x, self._graph.cache_group_of(op.layer).head_dim) for x in inputs)
                for (_, _, table_start), key, value in zip(step.chunks, keys, values, strict=True):
                    self._store(op.layer, step, table_start, 0, key, value)
                return []
            case ops.SelectOutputs():
                return [inputs[0][step.batch.output_rows]]
            case ops.Collective():
                rows = len(step.batch.output_rows if op.selected else step.batch.token_ids)
                filled = [np.empty((rows, value.width), np.float32) for value in op.outputs]
                op.handler(inputs, filled)
                return filled

    def _multiply(self, x: Floats, matrix: Weight) -> Floats:
        self.weight_bytes_read += self._weights[matrix].nbytes if len(x) else 0
        return x @ self._weights[matrix].T

    def _biased(self, x: Floats, bias: Weight | None) -> Floats:
        return x + self._weights[bias] if bias else x

    def _project(
        self, x: Floats, projections: Sequence[ops.Projection], activation: str | None, gated: bool
    ) -> list[Floats]:
        products = [self._biased(self._multiply(x, each.matrix), each.bias) for each in projections]
        return [functions.gate(activation, *products)] if gated else [*map(functions.ACTIVATIONS[activation], products)]

    def _mix_experts(self, op: ops.Experts, x: Floats, router_logits: Floats) -> Floats:
        routing, mixed = op.routing, np.zeros_like(x)
        bias = self._weights[routing.selection_bias] if routing.selection_bias else None
        chosen, weights = functions.route(router_logits, routing, bias)
        if routing.expert_scales:
            weights = weights * self._weights[routing.expert_scales][chosen]
        for index, expert in enumerate(op.experts):
            rows, ranks = np.nonzero(chosen == index)
            (inner,) = self._project(x[rows], expert.widening, op.activation, gated=expert.gate is not None)
            mixed[rows] += weights[rows, ranks, None] * self._project(inner, [expert.down], None, gated=False)[0]
        return mixed

    def _chunks(self, op: ops.RecurrentOp, inputs: list[Floats], step: _Step) -> Iterator[tuple[Any, ...]]:
        """Gives each chunk's SequenceState, followed by its rows of the inputs."""
        assert isinstance(step.batch, Batch), "an encoder has no recurrent state"
        (group, place), offset = self._graph.cache_place(op.layer), self._state_offsets[op]
        pool, table = self._blocks[group][:, place, offset : offset + op.state_floats], step.batch.block_table[group]
        rows = zip(*(np.split(x, step.chunks[:-1, 1].cumsum()) for x in inputs), strict=True)
        for chunk, state, own in zip(step.chunks.tolist(), step.batch.states.tolist(), rows, strict=True):
            (first, _, table_start), (block, settled, to_settle) = chunk, state
            due = {
                entry: table[table_start + entry] for entry in range(settled // BLOCK_TOKENS, to_settle // BLOCK_TOKENS)
            }
            snapshots = {(entry + 1) * BLOCK_TOKENS: pool[each] for entry, each in due.items() if each != NO_BLOCK}
            yield recurrent.SequenceState(pool[block], first, settled, to_settle, snapshots), *own

    def _attend(self, op: ops.Attention, step: _Step, chunk: int, query: Floats, *key_and_value: Floats) -> Floats:
        if op.cross:
            length, table_start = step.sources[chunk]
            key, value = self._recall(op.layer, step, table_start, 0, length)
            return functions.attend(query, key, value, op.scoring, causal=False)
        first, count, table_start = step.chunks[chunk]
        heads = [query, *key_and_value]
        images, rows = step.batch.images, step.chunks[:chunk, 1].sum() + np.arange(count)
        if rotary := op.scoring.rotary:
            has_coordinates = rotary.axes and len(images.coordinates)
            positions = images.coordinates[rows][:, rotary.axes] if has_coordinates else first + np.arange(count)
            heads[:2] = (functions.rotate(x, positions, rotary) for x in heads[:2])
        query, key, value = heads if op.has_own_keys else heads * 3
        if op.causal:
            if op.has_own_keys:
                self._store(op.layer, step, table_start, first, key, value)
            first_seen = max(0, first + 1 - op.scoring.window) if op.scoring.window else 0
            # Zeros stand for the keys that the window has passed, so that every sum keeps its order.
            padding = (first_seen, 0), (0, 0), (0, 0)
            key, value = (
                np.pad(x, padding) for x in self._recall(op.layer, step, table_start, first_seen, first + count)
            )
        sinks = self._weights[op.sinks] if op.sinks else None
        lookahead = images.lookahead[rows] if op.scoring.looks_ahead and len(images.lookahead) else 0
        return functions.attend(query, key, value, op.scoring, op.causal, sinks, lookahead)

    def _store(self, layer: int, step: _Step, table_start: int, first: int, key: Floats, value: Floats) -> None:
        group, place = self._graph.cache_place(layer)
        blocks, slots = step.places(group, table_start, first, first + len(key))
        self._blocks[group][blocks, place, 0, slots] = round_to(key, self._kv_type)
        self._blocks[group][blocks, place, 1, slots] = round_to(value, self._kv_type)

    def _recall(self, layer: int, step: _Step, table_start: int, first: int, end: int) -> tuple[Floats, Floats]:
        group, place = self._graph.cache_place(layer)
        blocks, slots = step.places(group, table_start, first, end)
        return self._blocks[group][blocks, place, 0, slots], self._blocks[group][blocks, place, 1, slots]


class ReferenceBackend:
    instruction_set = "numpy"
    threads = 1

    def load(self, graph: Graph, encodings: Mapping[Weight, Encoding], pools: PoolSizes) -> ReferenceRunner:
        return ReferenceRunner(graph, encodings, pools)


def _with_image_rows(op: ops.ImageRows, inputs: list[Floats], batch: Batch | EncoderBatch) -> Floats:
    width, images = op.outputs[0].width, batch.images
    x = inputs[0].copy() if inputs else np.zeros((len(batch.token_ids), width), np.float32)
    if len(images.rows):
        x[images.rows] = images.features[:, op.start : op.start + width] + (x[images.rows] if op.adds else 0)
    return x


def _empty_pool(group: CacheGroup, blocks: int) -> Floats:
    """A layer's part of a block is its recurrent state, or else its keys and then its values."""
    layer = (group.state_floats,) if group.kind == "recurrent" else (2, BLOCK_TOKENS, group.kv_heads, group.head_dim)
    return np.zeros((blocks, len(group.layers), *layer), np.float32)


def _as_bytes(pool: Floats) -> NDArray[np.uint8]:
    return pool.reshape(len(pool), math.prod(pool.shape[1:])).view(np.uint8)


def _read(weight: Weight, encoding: Encoding | None) -> Floats:
    stored = weight.stored
    values = dequantize(stored.read_rows(0, weight.size // weight.shape[-1]), stored.dtype).reshape(weight.shape)
    if weight.base:
        values = values + weight.base
    return round_to(values, encoding.dtype) if encoding and encoding.dtype != stored.dtype else values


def _sample(logits: Floats, batch: Batch) -> Samples:
    samples = Samples.allocate(batch, logits.shape[1])
    samples.logits[:] = logits[:, : samples.logits.shape[1]]
    for index, (row, adjusted, params) in enumerate(
        zip(logits, functions.adjust(logits, batch), batch.sampling_rows, strict=True)
    ):
        if not np.isfinite(row).all():
            samples.tokens[index], samples.logprobs[index] = 0, np.nan
            continue
        logprobs = functions.log_softmax(row)
        samples.tokens[index] = token = functions.sample_token(adjusted, params)
        samples.logprobs[index] = logprobs[token]
        if batch.num_candidates:
            samples.candidate_ids[index] = best = functions.rank(adjusted)[: batch.num_candidates]
            samples.candidate_logits[index], samples.candidate_logprobs[index] = adjusted[best], logprobs[best]
        if batch.num_top:
            samples.top_ids[index] = best = functions.rank(row)[: batch.num_top]
            samples.top_logprobs[index] = logprobs[best]
    return samples
