"""Interprets a graph op by op."""

import time
from collections.abc import Mapping

import numpy as np

from tokenmill.backends.reference import functions
from tokenmill.backends.reference.functions import Floats
from tokenmill.backends.reference.rounding import round_to
from tokenmill.ops.backend import BLOCK_TOKENS, KvPool, OpTrace
from tokenmill.ops.batch import Batch, Samples
from tokenmill.ops.graph import Attention, Embed, Graph, Linear, Norm, Op, SelectOutputs, Value, op_name
from tokenmill.ops.weights import Encoding, Weight
from tokenmill.quant import dequantize


class ReferenceStage:
    scratch_bytes = 0

    def __init__(self, graph: Graph, encodings: Mapping[Weight, Encoding], pool: KvPool) -> None:
        self._graph, self._kv_type = graph, pool.dtype
        self._weights = {weight: _read(weight, encodings.get(weight)) for weight in graph.weights()}
        self.weight_bytes = sum(array.nbytes for array in self._weights.values())
        shape = graph.kv_shape
        block = (shape.layers, 2, BLOCK_TOKENS, shape.kv_heads, shape.head_dim)  # 2: keys and values
        self._blocks = np.zeros((pool.blocks, *block), np.float32)
        self._swap_blocks = np.zeros((pool.swap_blocks, *block), np.float32)
        self._traces: list[OpTrace] = []

    def run(self, batch: Batch) -> Samples:
        values: dict[Value, Floats] = {}
        self._traces = []
        for op in self._graph.ops:
            start = time.perf_counter()
            outputs = self._apply(op, [values[value] for value in op.inputs], batch)
            values.update(zip(op.outputs, outputs, strict=True))
            self._traces.append(OpTrace(op_name(op), time.perf_counter() - start, outputs[0][-1:, :8].ravel().tolist()))
        start = time.perf_counter()
        samples = _sample(outputs[0], batch)
        self._traces.append(OpTrace("sample", time.perf_counter() - start, []))
        return samples

    def swap_out(self, block: int, swap_block: int) -> None:
        self._swap_blocks[swap_block] = self._blocks[block]

    def swap_in(self, swap_block: int, block: int) -> None:
        self._blocks[block] = self._swap_blocks[swap_block]

    def traces(self) -> list[OpTrace]:
        return self._traces

    def measure_read_bandwidth(self) -> float:
        start = time.perf_counter()
        for array in self._weights.values():
            array.max()
        return self.weight_bytes / (time.perf_counter() - start)

    def _apply(self, op: Op, inputs: list[Floats], batch: Batch) -> list[Floats]:
        match op:
            case Embed():
                positions = np.concatenate([first + np.arange(count) for first, count, _ in batch.chunks])
                return [sum(inputs, self._weights[op.table][positions if op.index == "position" else batch.token_ids])]
            case Norm():
                normed = functions.normalize(inputs[0], op.subtract_mean, op.epsilon)
                return [self._biased(normed * self._weights[op.gain], op.bias)]
            case Linear():
                products = [self._biased(inputs[0] @ self._weights[p.matrix].T, p.bias) for p in op.projections]
                activate = functions.ACTIVATIONS[op.activation]
                outputs = [activate(products[0]) * products[1]] if op.gated else map(activate, products)
                return [sum(inputs[1:], output) for output in outputs]
            case Attention():
                return [self._attend(op, inputs, batch)]
            case SelectOutputs():
                return [inputs[0][batch.output_rows]]

    def _biased(self, x: Floats, bias: Weight | None) -> Floats:
        return x + self._weights[bias] if bias else x

    def _attend(self, op: Attention, inputs: list[Floats], batch: Batch) -> Floats:
        cache = self._blocks[:, op.layer]
        outputs, row = [], 0
        for first, count, table_start in batch.chunks:
            query, key, value = (x[row : row + count].reshape(count, -1, cache.shape[-1]) for x in inputs)
            positions = np.arange(first + count)
            blocks, slots = batch.block_table[table_start + positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
            if op.rotary:
                query, key = (functions.rotate(x, positions[first:], op.rotary) for x in (query, key))
            cache[blocks[first:], 0, slots[first:]] = round_to(key, self._kv_type)
            cache[blocks[first:], 1, slots[first:]] = round_to(value, self._kv_type)
            attended = functions.attend(query, cache[blocks, 0, slots], cache[blocks, 1, slots], op.scale)
            outputs.append(attended.reshape(count, -1))
            row += count
        return np.concatenate(outputs)


class ReferenceBackend:
    instruction_set = "numpy"
    threads = 1

    def load(self, graph: Graph, encodings: Mapping[Weight, Encoding], pool: KvPool) -> ReferenceStage:
        return ReferenceStage(graph, encodings, pool)


def _read(weight: Weight, encoding: Encoding | None) -> Floats:
    stored = weight.stored
    values = dequantize(stored.read_rows(0, weight.size // weight.shape[-1]), stored.dtype).reshape(weight.shape)
    return round_to(values, encoding.dtype) if encoding and encoding.dtype != stored.dtype else values


def _sample(logits: Floats, batch: Batch) -> Samples:
    samples = Samples.allocate(batch, logits.shape[1])
    samples.logits[:] = logits[:, : samples.logits.shape[1]]
    for index, (row, draw) in enumerate(zip(logits, batch.draws, strict=True)):
        if not np.isfinite(row).all():
            samples.tokens[index], samples.logprobs[index] = 0, np.nan
            continue
        samples.tokens[index] = token = functions.draw_token(row, draw)
        samples.logprobs[index] = functions.log_probability(row, token)
        if batch.num_candidates:
            samples.candidate_ids[index] = best = functions.rank(row)[: batch.num_candidates]
            samples.candidate_logits[index] = row[best]
    return samples
