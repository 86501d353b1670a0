"""A model on the native kernels: its weights, its cache, and the programs that use them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tokenmill import _native
from tokenmill.backends.cpu.loading import load_matrices
from tokenmill.backends.cpu.memory import block_bytes, reserve_blocks
from tokenmill.backends.cpu.program import Cache, Program
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.backends.host_blocks import HostBlocks
from tokenmill.errors import ModelError
from tokenmill.ops.backend import OpTrace, whole_chunks
from tokenmill.ops.batch import Batch, EncoderBatch, ImageInputs, Samples
from tokenmill.ops.cache import CacheGroup, PoolSizes
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight

_BANDWIDTH_PROBE_BYTES = 512 << 20  # past any cache, and still quick


class CpuRunner(HostBlocks):
    """Owns every native object and all the memory that they point into."""

    def __init__(
        self,
        graph: Graph,
        encodings: Mapping[Weight, Encoding],
        pools: PoolSizes,
        instruction_set: str,
        thread_pool: _native.ThreadPool,
        threads: int,
        weight_cache: WeightCache | None,
    ) -> None:
        if (head_dim := graph.largest_head_dim()) > _native.MAX_HEAD_DIM:
            raise ModelError(f"Heads of size {head_dim} are not supported; the limit is {_native.MAX_HEAD_DIM}.")
        self._instruction_set, self._thread_pool = instruction_set, thread_pool
        groups, dtype = graph.cache_groups, pools.dtype
        self._blocks, swap_blocks = (
            [reserve_blocks(group, dtype, count) for group, count in zip(groups, counts, strict=True)]
            for counts in (pools.blocks, pools.swap_blocks)
        )
        sizes = [block_bytes(group, dtype) for group in groups]
        super().__init__(
            *([pool[:, :size] for pool, size in zip(each, sizes, strict=True)] for each in (self._blocks, swap_blocks))
        )
        self._caches = [
            _native_cache(index, *each, dtype) for index, each in enumerate(zip(groups, self._blocks, strict=True))
        ]
        self._weights, self._matrices = load_matrices(encodings, instruction_set, threads, weight_cache)
        shared = self._matrices, self._caches, instruction_set, thread_pool
        self._main = Program(graph, *shared, balances_keys=dtype == "Q16")
        self._encoder = Program(graph.encoder, *shared) if graph.encoder else self._main
        self._mtp_layer = graph.mtp
        self._mtp = Program(graph.mtp.graph, *shared, balances_keys=dtype == "Q16") if graph.mtp else None
        self._latest, self._sampled = self._main, True

        vector_bytes = sum(4 * weight.size for weight in graph.weights() if weight not in encodings)
        self.weight_bytes = self._weights.nbytes + vector_bytes + sum(m.outlier_bytes for m in self._matrices.values())

    @property
    def scratch_bytes(self) -> int:
        return sum(program.scratch_bytes for program in {self._main, self._encoder, self._mtp} if program)

    @property
    def weight_bytes_read(self) -> int:
        return self._latest.native.weight_bytes_read

    def run(self, batch: Batch) -> Samples:
        self._latest, self._sampled = self._main, True
        return _run(self._main, batch)

    @property
    def hidden_states(self) -> NDArray[np.float32]:
        assert self._mtp_layer is not None
        return self._mtp_layer.hidden_states

    def run_mtp(self, batch: Batch, hidden_states: NDArray[np.float32]) -> Samples:
        assert self._mtp is not None
        assert self._mtp_layer is not None
        self._mtp_layer.hidden_states = hidden_states
        return _run(self._mtp, batch)

    def encode(self, batch: EncoderBatch) -> NDArray[np.float32]:
        self._latest, self._sampled = self._encoder, False
        width, wanted = (
            self._encoder.output_width,
            batch.output_rows if self._encoder.selects_outputs else batch.token_ids,
        )
        rows = np.empty((len(wanted) if width else 0, width), np.float32)
        indices = batch.token_ids, whole_chunks(batch), batch.block_table, batch.output_rows, batch.token_types
        self._encoder.native.encode(*indices, *_image_arrays(batch.images), rows)
        return rows

    def traces(self) -> list[OpTrace]:
        return self._latest.traces(self._sampled)

    def measure_read_bandwidth(self) -> float:
        probe = self._weights[:_BANDWIDTH_PROBE_BYTES]
        return max(_native.read_bandwidth(self._instruction_set, self._thread_pool, probe) for _ in range(2))


def _run(program: Program, batch: Batch) -> Samples:
    out = Samples.allocate(batch, program.output_width)
    indices = batch.token_ids, batch.chunks, batch.block_table, batch.output_rows, batch.sources, batch.states
    sampling = batch.sampling_rows.view(np.uint8), batch.adjustments.view(np.uint8), batch.masked_outputs, batch.masks
    candidates = out.candidate_ids, out.candidate_logits, out.candidate_logprobs
    results = out.tokens, out.logprobs, *candidates, out.top_ids, out.top_logprobs, out.logits
    arrays = *indices, *_image_arrays(batch.images), *sampling, *results
    program.native.run(*arrays)
    return out


def _image_arrays(
    images: ImageInputs,
) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.int32], NDArray[np.int32]]:
    return images.rows, images.features, images.coordinates, images.lookahead


def _native_cache(index: int, group: CacheGroup, pool: NDArray[np.uint8], dtype: str) -> Cache:
    if group.kind == "recurrent":
        return _native.StatePool(index, pool)
    kv_type, layers = _native.KvType[dtype], len(group.layers)
    return _native.KvCache(kv_type, index, layers, group.kv_heads, group.head_dim, group.window, pool)
