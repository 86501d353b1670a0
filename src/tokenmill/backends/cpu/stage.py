"""A graph translated into native ops, replayed by one call per step."""

import time
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tokenmill import _native
from tokenmill.backends.cpu.loading import load_matrices, read_vector
from tokenmill.backends.cpu.memory import reserve_kv_blocks
from tokenmill.errors import ModelError
from tokenmill.ops.backend import KvPool, OpTrace
from tokenmill.ops.batch import Batch, Samples
from tokenmill.ops.graph import Attention, Embed, Graph, Linear, Norm, Op, Rotary, SelectOutputs, Value, op_name
from tokenmill.ops.weights import Encoding, Weight

_BANDWIDTH_PROBE_BYTES = 512 << 20  # past any cache, and still quick


class CpuStage:
    """Owns every native object and all the memory that they point into."""

    def __init__(
        self,
        graph: Graph,
        encodings: Mapping[Weight, Encoding],
        pool: KvPool,
        instruction_set: str,
        thread_pool: _native.ThreadPool,
        threads: int,
    ) -> None:
        shape = graph.kv_shape
        if shape.head_dim > _native.MAX_HEAD_DIM:
            raise ModelError(f"Heads of size {shape.head_dim} are not supported; the limit is {_native.MAX_HEAD_DIM}.")
        self._instruction_set, self._thread_pool = instruction_set, thread_pool
        self._blocks = reserve_kv_blocks(shape, pool.dtype, pool.blocks)
        self._swap_blocks = reserve_kv_blocks(shape, pool.dtype, pool.swap_blocks)
        self._cache = _native.KvCache(
            _native.KvType[pool.dtype], shape.layers, shape.kv_heads, shape.head_dim, self._blocks
        )
        self._weights, self._matrices = load_matrices(encodings, instruction_set, threads)
        self._buffers = _share_buffers(graph)
        self._rotaries: dict[Rotary | None, _native.Rotary] = {
            rotary: _native.Rotary(rotary.frequencies, rotary.adjacent_pairs)
            for rotary in {op.scoring.rotary for op in graph.ops if isinstance(op, Attention)}
            if rotary
        }
        self._ops = [self._translate(op) for op in graph.ops]
        logits = graph.ops[-1].outputs[0]
        self._program = _native.Program(instruction_set, thread_pool, self._cache, self._ops, self._buffers[logits])
        self._vocab_size = logits.width
        self._names = [*map(op_name, graph.ops), "sample"]
        self._distinct_buffers = set(self._buffers.values())

        vector_bytes = sum(4 * weight.size for weight in graph.weights() if weight not in encodings)
        self.weight_bytes = self._weights.nbytes + vector_bytes + sum(m.outlier_bytes for m in self._matrices.values())

    @property
    def scratch_bytes(self) -> int:
        return self._program.scratch_bytes + sum(buffer.nbytes for buffer in self._distinct_buffers)

    def run(self, batch: Batch) -> Samples:
        out = Samples.allocate(batch, self._vocab_size)
        inputs = batch.token_ids, batch.chunks, batch.block_table, batch.output_rows, batch.draws.view(np.uint8)
        self._program.run(*inputs, out.tokens, out.logprobs, out.candidate_ids, out.candidate_logits, out.logits)
        return out

    def swap_out(self, block: int, swap_block: int) -> None:
        self._swap_blocks[swap_block] = self._blocks[block]

    def swap_in(self, swap_block: int, block: int) -> None:
        self._blocks[block] = self._swap_blocks[swap_block]

    def traces(self) -> list[OpTrace]:
        traces = zip(self._names, self._program.traces(), strict=True)
        return [OpTrace(name, trace.seconds, trace.excerpt) for name, trace in traces]

    def measure_read_bandwidth(self) -> float:
        probe = self._weights[:_BANDWIDTH_PROBE_BYTES]
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            _native.read_memory(self._instruction_set, self._thread_pool, probe)
            seconds.append(time.perf_counter() - start)
        return probe.nbytes / min(seconds)

    def _translate(self, op: Op) -> _native.Op:
        inputs, outputs = ([self._buffers[value] for value in values] for values in (op.inputs, op.outputs))
        match op:
            case Embed():
                residual = inputs[0] if inputs else None
                return _native.Embed(self._matrices[op.table], op.index == "position", residual, outputs[0])
            case Norm():
                gain, bias = read_vector(op.gain), read_vector(op.bias)
                return _native.Norm(inputs[0], op.subtract_mean, op.epsilon, gain, bias, outputs[0])
            case Linear():
                matrices = [self._matrices[projection.matrix] for projection in op.projections]
                biases = [read_vector(projection.bias) for projection in op.projections]
                activation = _native.Activation[op.activation or "none"]
                residual = inputs[1] if len(inputs) > 1 else None
                return _native.Linear(inputs[0], matrices, biases, activation, op.gated, residual, outputs)
            case Attention():
                query, key, value = inputs
                rotary = self._rotaries.get(op.scoring.rotary)
                return _native.Attention(query, key, value, self._cache, op.layer, op.scoring.scale, rotary, outputs[0])
            case SelectOutputs():
                return _native.SelectOutputs(inputs[0], outputs[0])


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
