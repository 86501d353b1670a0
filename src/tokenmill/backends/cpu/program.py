"""A graph translated into native ops, which one call replays."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from tokenmill import _native
from tokenmill.backends.cpu.balancing import balancing_factors
from tokenmill.backends.cpu.loading import read_vector
from tokenmill.ops import graph as ops
from tokenmill.ops.backend import OpTrace
from tokenmill.ops.graph import Graph, Value
from tokenmill.ops.weights import Weight

Buffers = list[_native.Buffer]
Cache = _native.KvCache | _native.StatePool


class Program:
    """Owns the native ops and their buffers. The matrices, the caches and the threads must outlive it."""

    def __init__(
        self,
        graph: Graph,
        matrices: Mapping[Weight, _native.Matrix],
        caches: Sequence[Cache],
        instruction_set: str,
        thread_pool: _native.ThreadPool,
        *,
        balances_keys: bool = False,
    ) -> None:
        self._graph, self._matrices, self._caches = graph, matrices, caches
        self._gain_factors = balancing_factors(graph) if balances_keys else {}
        self._buffers = _share_buffers(graph)
        self._distinct_buffers = set(self._buffers.values())
        self._rotary = cache(_translate_rotary)
        self._state_offsets = graph.state_offsets()
        self._rooms_by_shape: dict[tuple[int, ...], Buffers] = {}
        self._ops = [self._translate(op) for op in graph.ops]
        self._names = [*map(ops.op_name, graph.ops)]

        last = graph.ops[-1]
        self.output_width = last.outputs[0].width if last.outputs else 0
        self.selects_outputs = any(isinstance(op, ops.SelectOutputs) for op in graph.ops)
        used_caches = {self._cache_of(op.layer)[0] for op in graph.ops if _uses_cache(op)}
        self._output = self._buffers[last.outputs[0]] if last.outputs else _native.Buffer(0)
        self.native = _native.Program(instruction_set, thread_pool, [*used_caches], self._ops, self._output)

    @property
    def scratch_bytes(self) -> int:
        return self.native.scratch_bytes + sum(buffer.nbytes for buffer in self._distinct_buffers)

    def traces(self, sampled: bool) -> list[OpTrace]:
        traces = zip([*self._names, "sample"], self.native.traces(), strict=True)
        return [OpTrace(name, trace.seconds, trace.excerpt) for name, trace in traces][: None if sampled else -1]

    def _translate(self, op: ops.Op) -> _native.Op:
        inputs, outputs = ([self._buffers[value] for value in values] for values in (op.inputs, op.outputs))
        match op:
            case ops.Embed():
                table, index = self._matrices[op.table], _native.Index[op.index]
                return _native.Embed(table, index, op.offset, op.scale, _optional(inputs, 0), outputs[0])
            case ops.ImageRows():
                return _native.ImageRows(_optional(inputs, 0), op.start, op.adds, outputs[0])
            case ops.Norm():
                gain = read_vector(op.gain) if op.gain else np.ones(op.group, np.float32)
                gain, bias = gain * np.float32(op.scale) * self._gain_factors.get(op, 1), read_vector(op.bias)
                return _native.Norm(inputs[0], op.group, op.subtract_mean, op.epsilon, gain, bias, outputs[0])
            case ops.Linear():
                matrices = [self._matrices[projection.matrix] for projection in op.projections]
                biases = [read_vector(projection.bias) for projection in op.projections]
                finish = _native.Finish(_activation(op.activation), op.scale, op.soft_cap or 0)
                return _native.Linear(inputs[0], matrices, biases, finish, op.gated, _optional(inputs, 1), outputs)
            case ops.Experts():
                return self._translate_experts(op, inputs, outputs[0])
            case ops.Add():
                return _native.Add(inputs[0], inputs[1], read_vector(op.scale).item() if op.scale else 1, outputs[0])
            case ops.Gate():
                return _native.Gate(inputs[0], inputs[1], _activation(op.activation), _optional(inputs, 2), outputs[0])
            case ops.HeadLinear():
                results, heads = self._rooms(op.matrices[0])
                matrices = [self._matrices[matrix] for matrix in op.matrices]
                return _native.HeadLinear(inputs[0], matrices, heads, results, outputs[0])
            case ops.JoinHeads():
                return _native.JoinHeads(inputs[0], inputs[1], op.heads, outputs[0])
            case ops.SelectColumns():
                return _native.SelectColumns(inputs[0], op.start, outputs[0])
            case ops.Convolution():
                kernel, bias, activation = read_vector(op.kernel), read_vector(op.bias), _activation(op.activation)
                return _native.Convolution(inputs[0], kernel, bias, activation, *self._state_of(op), outputs[0])
            case ops.Recurrence():
                vectors = read_vector(op.decay), read_vector(op.step_bias), read_vector(op.skip)
                return _native.Recurrence(inputs, op.key_dim, op.key_heads, *vectors, *self._state_of(op), outputs[0])
            case ops.Attention():
                return self._translate_attention(op, inputs, outputs[0])
            case ops.StoreSource():
                return _native.StoreKeys(inputs[0], inputs[1], *self._cache_of(op.layer), None)
            case ops.SelectOutputs():
                return _native.SelectOutputs(inputs[0], outputs[0])
            case ops.Collective():
                return _native.Collective(inputs, op.handler, op.selected, outputs)

    def _translate_experts(self, op: ops.Experts, inputs: Buffers, output: _native.Buffer) -> _native.Op:
        (inner, results), rules = self._rooms(op.experts[0].up.matrix), op.routing
        projections = [projection for expert in op.experts for projection in expert.projections]
        matrices, biases = [self._matrices[p.matrix] for p in projections], [read_vector(p.bias) for p in projections]
        scales = read_vector(rules.expert_scales) if rules.expert_scales else np.ones(len(op.experts), np.float32)
        choice = rules.top_k, rules.sigmoid, _flat(read_vector(rules.selection_bias)), rules.groups, rules.top_groups
        routing = _native.Routing(*choice, rules.renormalize, _flat(scales * np.float32(rules.scale)))
        activation, residual = _activation(op.activation), _optional(inputs, 2)
        return _native.Experts(
            inputs[0], inputs[1], matrices, biases, activation, routing, residual, inner, results, output
        )

    def _translate_attention(self, op: ops.Attention, inputs: Buffers, output: _native.Buffer) -> _native.Op:
        rules = op.scoring
        rotary = self._rotary(rules.rotary) if rules.rotary else None
        slopes, distance_bias = _flat(rules.slopes), _flat(rules.distance_bias)
        sinks, growth = _flat(read_vector(op.sinks)), rules.query_growth or (0, 1)
        reach = rules.window or 0, rules.looks_ahead
        scoring = _native.Scoring(
            rules.scale, rotary, rules.soft_cap or 0, *reach, slopes, distance_bias, sinks, *growth
        )
        if not op.has_own_keys:
            return _native.CachedAttention(inputs[0], *self._cache_of(op.layer), op.cross, scoring, output)
        query, key, value = inputs
        if op.causal:
            return _native.CausalAttention(query, key, value, *self._cache_of(op.layer), scoring, output)
        return _native.EncoderAttention(query, key, value, op.inputs[1].width // op.head_dim, scoring, output)

    def _rooms(self, matrix: Weight) -> Buffers:
        """Gives buffers for an op's own use, as wide as the matrix's rows and columns. All layers share them."""
        rooms = self._rooms_by_shape.setdefault(matrix.shape, [*map(_native.Buffer, matrix.shape)])
        self._distinct_buffers.update(rooms)
        return rooms

    def _cache_of(self, layer: int) -> tuple[_native.KvCache, int]:
        group, place = self._graph.cache_place(layer)
        kv_cache = self._caches[group]
        assert isinstance(kv_cache, _native.KvCache)
        return kv_cache, place

    def _state_of(self, op: ops.RecurrentOp) -> tuple[_native.StatePool, int]:
        """Gives the pool, and where the op's state begins in each of its blocks."""
        group, place = self._graph.cache_place(op.layer)
        pool = self._caches[group]
        assert isinstance(pool, _native.StatePool)
        return pool, place * self._graph.cache_groups[group].state_floats + self._state_offsets[op]


def _activation(name: str | None) -> _native.Activation:
    return _native.Activation[name or "none"]


def _translate_rotary(rotary: ops.Rotary) -> _native.Rotary:
    return _native.Rotary(rotary.frequencies, rotary.adjacent_pairs, rotary.magnitude, rotary.axes)


def _optional(buffers: Buffers, index: int) -> _native.Buffer | None:
    return buffers[index] if index < len(buffers) else None


def _flat(values: NDArray[np.float32] | None) -> list[float]:
    return [] if values is None else list(values.ravel().tolist())


def _uses_cache(op: ops.Op) -> TypeGuard[ops.Attention | ops.StoreSource]:
    return isinstance(op, ops.StoreSource) or (isinstance(op, ops.Attention) and op.uses_cache)


def _share_buffers(graph: Graph) -> dict[Value, _native.Buffer]:
    """A value takes over the buffer of one that is no longer needed, so all layers work in the same warm memory."""
    last_use = {value: index for index, op in enumerate(graph.ops) for value in op.inputs}
    free: defaultdict[int, list[_native.Buffer]] = defaultdict(list)
    buffers = {}
    for index, op in enumerate(graph.ops):
        for value in op.outputs:
            buffers[value] = free[value.width].pop() if free[value.width] else _native.Buffer(value.width)
        for value in dict.fromkeys(op.inputs):
            if last_use[value] == index:
                free[value.width].append(buffers[value])
    return buffers
