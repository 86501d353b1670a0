"""A model on the native kernels: its weights, its KV cache, and the programs that use them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tokenmill import _native
from tokenmill.backends.cpu.loading import load_matrices
from tokenmill.backends.cpu.memory import reserve_kv_blocks
from tokenmill.backends.cpu.program import Program
from tokenmill.errors import ModelError
from tokenmill.ops.backend import KvPool, OpTrace, whole_chunks
from tokenmill.ops.batch import Batch, EncoderBatch, Samples
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight

_BANDWIDTH_PROBE_BYTES = 512 << 20  # past any cache, and still quick


class CpuRunner:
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
        head_dim = max(shape.head_dim, (graph.encoder or graph).kv_shape.head_dim)
        if head_dim > _native.MAX_HEAD_DIM:
            raise ModelError(f"Heads of size {head_dim} are not supported; the limit is {_native.MAX_HEAD_DIM}.")
        self._instruction_set, self._thread_pool = instruction_set, thread_pool
        self._blocks = reserve_kv_blocks(shape, pool.dtype, pool.blocks)
        self._swap_blocks = reserve_kv_blocks(shape, pool.dtype, pool.swap_blocks)
        self._cache = _native.KvCache(
            _native.KvType[pool.dtype], shape.layers, shape.kv_heads, shape.head_dim, self._blocks
        )
        self._weights, self._matrices = load_matrices(encodings, instruction_set, threads)
        shared = self._matrices, self._cache, instruction_set, thread_pool
        self._main = Program(graph, *shared)
        self._encoder = Program(graph.encoder, *shared) if graph.encoder else self._main
        self._latest, self._sampled = self._main, True

        vector_bytes = sum(4 * weight.size for weight in graph.weights() if weight not in encodings)
        self.weight_bytes = self._weights.nbytes + vector_bytes + sum(m.outlier_bytes for m in self._matrices.values())

    @property
    def scratch_bytes(self) -> int:
        return sum(program.scratch_bytes for program in {self._main, self._encoder})

    @property
    def weight_bytes_read(self) -> int:
        return self._latest.native.weight_bytes_read

    def run(self, batch: Batch) -> Samples:
        self._latest, self._sampled = self._main, True
        out = Samples.allocate(batch, self._main.output_width)
        indices = batch.token_ids, batch.chunks, batch.block_table, batch.output_rows, batch.sources
        sampling = (
            batch.sampling_rows.view(np.uint8),
            batch.adjustments.view(np.uint8),
            batch.masked_outputs,
            batch.masks,
        )
        candidates = out.candidate_ids, out.candidate_logits, out.candidate_logprobs
        self._main.native.run(
            *indices, *sampling, out.tokens, out.logprobs, *candidates, out.top_ids, out.top_logprobs, out.logits
        )
        return out

    def encode(self, batch: EncoderBatch) -> NDArray[np.float32]:
        self._latest, self._sampled = self._encoder, False
        width, wanted = (
            self._encoder.output_width,
            batch.output_rows if self._encoder.selects_outputs else batch.token_ids,
        )
        rows = np.empty((len(wanted) if width else 0, width), np.float32)
        indices = batch.token_ids, whole_chunks(batch), batch.block_table, batch.output_rows, batch.token_types
        self._encoder.native.encode(*indices, rows)
        return rows

    def swap_out(self, block: int, swap_block: int) -> None:
        self._swap_blocks[swap_block] = self._blocks[block]

    def swap_in(self, swap_block: int, block: int) -> None:
        self._blocks[block] = self._swap_blocks[swap_block]

    def traces(self) -> list[OpTrace]:
        return self._latest.traces(self._sampled)

    def measure_read_bandwidth(self) -> float:
        probe = self._weights[:_BANDWIDTH_PROBE_BYTES]
        return max(_native.read_bandwidth(self._instruction_set, self._thread_pool, probe) for _ in range(2))
