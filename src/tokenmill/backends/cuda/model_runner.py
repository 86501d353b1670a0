"""A model on a GPU: its weights, its cache, and the steps in flight.

A step is one copy to the device, the forward pass, sampling, and one copy back. The host waits only for the last.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cuda.cache import KvCache
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.inputs import BUCKETS, Inputs, Sections
from tokenmill.backends.cuda.kernels.probes import probe
from tokenmill.backends.cuda.kernels.sampling import carry_tokens
from tokenmill.backends.cuda.limits import require_supported
from tokenmill.backends.cuda.memory import STEP_TOKENS, scratch_bytes
from tokenmill.backends.cuda.program import Program, is_capturable
from tokenmill.backends.cuda.rehearsals import decoder_rehearsals, encoder_rehearsals
from tokenmill.backends.cuda.replays import INPUT_WORDS, Replays
from tokenmill.backends.cuda.sampler import check_sampling_rows, read_samples, sample
from tokenmill.backends.cuda.tracing import Tracer
from tokenmill.backends.cuda.weights.loading import Weights
from tokenmill.ops.backend import OpTrace
from tokenmill.ops.batch import MAX_EXTRA_OUTPUTS, SAMPLING_ROW, Batch, EncoderBatch, Samples
from tokenmill.ops.cache import BlockCopy, PoolSizes
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight

_BANDWIDTH_PROBE_BYTES = 1 << 30  # far past the L2 cache

Results = dict[str, Tensor]


class CudaRunner:
    steps_in_flight = 2
    step_tokens = STEP_TOKENS
    carries_tokens = True

    def __init__(self, graph: Graph, encodings: Mapping[Weight, Encoding], pools: PoolSizes, device: Device) -> None:
        require_supported(graph, encodings, pools.dtype)
        self._graph, self._device = graph, device
        self._buckets: Sequence[int] = BUCKETS if is_capturable(graph) else ()
        self._queue = device.new_queue() if self._buckets else device.shared_queue
        self.trace_every_step = False
        self.weight_bytes_read = 0
        with self._allocating():
            self._weights = Weights(encodings, device.memory)
            self._main = Program(graph, self._weights, pools.dtype, device.processors)
            self._encoder = (
                Program(graph.encoder, self._weights, pools.dtype, device.processors) if graph.encoder else self._main
            )
            self._replays = Replays(self._queue, device.memory, self._main.output_width)
            self._cache = KvCache(graph.cache_groups, pools, device, self._queue)
        self.weight_bytes = self._weights.nbytes
        self.block_bytes = self._cache.block_bytes
        self._tracer = Tracer()
        self._sampled_tokens: Tensor | None = None  # the tokens of the latest launch
        self._most_rows = self._most_outputs = 0
        self._estimate_scratch = lru_cache(1)(partial(scratch_bytes, graph, encodings))

    @property
    def pool_bytes(self) -> int:
        return self._cache.device_bytes

    @property
    def host_pool_bytes(self) -> int:
        return self._cache.host_bytes

    @property
    def swap_bytes(self) -> int:
        return self._cache.swap_bytes

    @property
    def scratch_bytes(self) -> int:
        """An estimate for the largest step so far, since PyTorch counts only the whole device's memory."""
        return self._estimate_scratch(self._most_rows, self._most_outputs)

    def resize_pools(self, pools: PoolSizes) -> None:
        """The cache's contents are lost, and so are the graphs, which point into it."""
        with self._allocating():
            self._queue.mark().synchronize()
            self._replays.clear()
            self._cache = KvCache((), replace(pools, blocks=()), self._device, self._queue)  # This frees the old one.
            self._cache = KvCache(self._graph.cache_groups, pools, self._device, self._queue)

    def warm_up(self, users: int) -> None:
        """Compiles the kernels, and captures the steps of so many users with drafts. The cache must still be empty.

        Larger steps then go without a CUDA graph. The plan has no room for their padded logits, and a capture beside
        running requests could be spoilt by another thread.
        """
        max_rows = users + MAX_EXTRA_OUTPUTS
        self._buckets = self._buckets[: bisect_left(self._buckets, max_rows) + 1]
        if self._device.compiles:
            with self._allocating():
                self._compile(max_rows)
                self._capture()
                self._queue.mark().synchronize()

    def run(self, batch: Batch) -> Samples:
        return self.launch(batch)()

    def launch(self, batch: Batch) -> Callable[[], Samples]:
        outputs, vocab_size = len(batch.output_rows), self._main.output_width
        if not (outputs and vocab_size):
            wait = self._start(self._main, batch, lambda *_: {})
            self._sampled_tokens = None
            return lambda: (wait(), Samples.allocate(batch, vocab_size))[1]
        check_sampling_rows(batch, vocab_size)

        def finish(logits: Tensor, sections: Sections[Tensor]) -> Results:
            words = sample(logits[:outputs], batch, sections)
            self._sampled_tokens = words[:outputs]
            return {"words": words, "logits": logits[:outputs, : vocab_size if batch.keep_logits else 0]}

        wait = self._start(self._main, batch, finish)
        return lambda: read_samples(batch=batch, **wait())

    def encode(self, batch: EncoderBatch) -> NDArray[np.float32]:
        return self._start(self._encoder, batch, lambda rows, _: {"rows": rows})()["rows"]

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        with self._queue.active():
            self._cache.copy_blocks(copies)

    def read_block(self, group: int, block: int) -> Callable[[], list[NDArray[np.uint8]]]:
        with self._queue.active():
            return self._cache.read_block(group, block)

    def write_block(self, group: int, block: int, content: NDArray[np.uint8]) -> None:
        with self._queue.active():
            self._cache.write_block(group, block, content)

    def traces(self) -> list[OpTrace]:
        return self._tracer.traces()

    def measure_read_bandwidth(self) -> float:
        """On a buffer of its own: a matrix is so quickly read that starting the kernel would count."""
        size = min(_BANDWIDTH_PROBE_BYTES, self.weight_bytes, self._device.free_bytes(0) // 2)
        with self._queue.active():
            words = torch.ones(size // 4 + 1, device=self._device.memory)
            marks = []
            for _ in range(5):
                words.sum()
                marks.append(self._queue.mark())
            marks[-1].synchronize()
        return 1000 * words.nbytes / min(start.elapsed_time(end) for start, end in pairwise(marks))

    def _compile(self, max_rows: int) -> None:
        groups = len(self._graph.cache_groups)
        if self._graph.encoder or not groups:
            for source in encoder_rehearsals(self._encoder.demands, max_rows):
                self._rehearse(self._encoder, source)
        for batch in decoder_rehearsals(self._main.demands, groups, max_rows) if groups else ():
            logits, sections = self._rehearse(self._main, batch)
            if self._main.output_width:
                carry_tokens(sections.token, sample(logits[: len(batch.output_rows)], batch, sections))

    def _rehearse(self, program: Program, batch: Batch | EncoderBatch) -> tuple[Tensor, Sections[Tensor]]:
        inputs = Inputs(batch, program.demands, self._cache.blocks)
        sections = self._upload(inputs)
        return program.run(sections, inputs.blocks, self._cache.layers, probed=True, is_rehearsal=True), sections

    def _capture(self) -> None:
        nothing = np.empty(0, np.int32)
        padding = Batch(
            nothing,
            nothing.reshape(0, 3),
            nothing.reshape(len(self.block_bytes), 0),
            nothing,
            np.empty(0, SAMPLING_ROW),
        )
        for bucket in reversed(self._buckets):
            inputs = Inputs(padding, self._main.demands, self._cache.blocks, [bucket])
            for probed in (False, True):
                self._forward(self._main, inputs, self._upload(inputs), probed)

    def _start(
        self, program: Program, batch: Batch | EncoderBatch, finish: Callable[[Tensor, Sections[Tensor]], Results]
    ) -> Callable[[], dict[str, NDArray[Any]]]:
        """Queues a step. `finish` turns the last op's rows into what is copied back."""
        samples, tokens, outputs = isinstance(batch, Batch), len(batch.token_ids), len(batch.output_rows)
        inputs = Inputs(batch, program.demands, self._cache.blocks, self._buckets if samples else ())
        self._most_rows, self._most_outputs = max(self._most_rows, tokens), max(self._most_outputs, outputs)
        kind = samples, inputs.bucket or -tokens.bit_length()
        probed = self._tracer.is_due(kind) or self.trace_every_step
        with self._queue.active():
            sections = self._upload(inputs)
            start = self._queue.mark()
            if samples:
                self._carry_tokens(batch.token_ids, sections.token)
            results = finish(self._forward(program, inputs, sections, probed), sections)
            if probed:
                probe(program.probes[-1])
                results["probes"] = program.probes
            copies = {
                name: self._download(each) for name, each in (results | {"experts": program.expert_counts}).items()
            }
            end = self._queue.mark()

        def wait() -> dict[str, NDArray[Any]]:
            end.synchronize()
            arrays = {name: copy.numpy().copy() for name, copy in copies.items()}  # lets go of pinned memory
            names = [*program.names, "sample"] if samples else program.names
            self._tracer.note(kind, names, start.elapsed_time(end) / 1000, arrays.pop("probes", None))
            self.weight_bytes_read = program.bytes_read(outputs, arrays.pop("experts"))
            return arrays

        return wait

    def _upload(self, inputs: Inputs) -> Sections[Tensor]:
        staged = self._queue.staging((inputs.words,), torch.int32)
        inputs.write(staged.numpy())
        if _is_replayed(inputs):
            return inputs.views(self._replays.inputs[: inputs.words].copy_(staged, non_blocking=True))
        return inputs.views(staged.to(self._device.memory, non_blocking=True))

    def _carry_tokens(self, token_ids: NDArray[np.int32], on_device: Tensor) -> None:
        if (lowest := token_ids.min(initial=0)) < 0:
            if self._sampled_tokens is None or ~lowest >= len(self._sampled_tokens):
                raise ValueError("a token is carried from an output that the previous step does not have")
            carry_tokens(on_device, self._sampled_tokens)

    def _forward(self, program: Program, inputs: Inputs, sections: Sections[Tensor], probed: bool) -> Tensor:
        forward = partial(program.run, sections, inputs.blocks, self._cache.layers, probed)
        return self._replays.run(inputs.bucket, probed, forward) if _is_replayed(inputs) else forward()

    def _download(self, tensor: Tensor) -> Tensor:
        return self._queue.staging(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    @contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            with self._queue.active():
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError("the GPU's memory is full") from error


def _is_replayed(inputs: Inputs) -> bool:
    return bool(inputs.bucket) and inputs.words <= INPUT_WORDS
