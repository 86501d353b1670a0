"""All that only a real GPU can run, and its stand-in for Triton's interpreter, which works on the host's memory."""

import gc
import math
import mmap
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.cuda.memory import CONTEXT_BYTES
from tokenmill.config.gpus import INTERPRETER_BYTES

Work = Callable[[], object]
_PORTABLE_AND_MAPPED = 1 | 2  # flags of cudaHostRegister
_CAPTURING = threading.Lock()  # PyTorch allows a process one capture at a time
_POOLED_STREAMS = 32  # PyTorch makes so many for each card, and deals them out in turn.


class Mark(Protocol):
    """A point in a queue's work."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds."""


class Queue(Protocol):
    """Does work in order, while the host goes on.

    A runner that captures has its own, as a capture would take in any other thread's work. The rest share one, since
    PyTorch keeps freed memory and a cuBLAS workspace for each.
    """

    def active(self) -> AbstractContextManager[object]:
        """All work is given within this."""

    def mark(self) -> Mark: ...

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory for one copy that does not block. It is not reused before that copy is done."""

    def capture(self, work: Work) -> Work:
        """Gives what replays `work`, which must have run before and whose own tensors must not outlive it."""

    def forget_captures(self) -> None: ...


class Card:
    compiles = True

    def __init__(self, index: int, limit_bytes: int | None) -> None:
        self.memory, self._limit_bytes = torch.device("cuda", index), limit_bytes
        properties = torch.cuda.get_device_properties(index)
        self.processors: int = properties.multi_processor_count
        self.instruction_set = f"sm_{properties.major}{properties.minor}"
        # By default cuBLAS may add up the parts of a split product in 16 bits. The switches are the whole process's.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if limit_bytes:
            share = (limit_bytes - CONTEXT_BYTES) / properties.total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)), index)

    def free_bytes(self, held_bytes: int) -> int:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(self.memory)[0]
        if self._limit_bytes:
            free = min(free, self._limit_bytes - CONTEXT_BYTES - torch.cuda.memory_reserved(self.memory))
        return max(0, free)

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory that kernels can reach. PyTorch's own would round the size up to a power of two."""
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype)
        pages, runtime = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), torch.cuda.cudart()
        tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
        if int(runtime.cudaHostRegister(tensor.data_ptr(), size, _PORTABLE_AND_MAPPED)):
            raise MemoryError(f"the driver would not pin {size >> 20:,} MiB of host memory")
        # The finaliser holds the storage, so that it is freed only once it is unpinned.
        weakref.finalize(tensor, lambda held: runtime.cudaHostUnregister(held.data_ptr()), tensor.untyped_storage())
        return tensor

    def new_queue(self) -> Queue:
        return _Stream(self.memory)

    @cached_property
    def shared_queue(self) -> Queue:
        return self.new_queue()


class _Stream:
    _living: ClassVar[weakref.WeakSet["_Stream"]] = weakref.WeakSet()
    _choosing = threading.Lock()

    def __init__(self, memory: torch.device) -> None:
        """Passes over the streams of loaded models, whose turn comes again after many loads.

        Destroying a graph frees its stream's cuBLAS workspace, to which another model's graphs would go on writing.
        """
        with self._choosing:
            taken = {each._stream for each in self._living}
            for _ in range(_POOLED_STREAMS):
                self._stream: torch.cuda.Stream = torch.cuda.Stream(memory)
                if self._stream not in taken:
                    break
            self._living.add(self)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def capture(self, work: Work) -> Work:
        # Not `torch.cuda.graph`, which waits for the whole device: that would break another thread's capture.
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, _no_collection():
            torch.cuda.empty_cache()  # a graph has its own pool, and while capturing nothing cached can make room
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def forget_captures(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # one whose graphs are all gone cannot be used again


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a closed model destroys its graphs and unpins its memory, either of which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Interpreter:
    """Is its own queue: work is done as it is given, and a replay runs it again on the same buffers."""

    compiles = False
    memory = torch.device("cpu")
    processors = 1
    instruction_set = "interpreter"

    def __init__(self, limit_bytes: int | None) -> None:
        self._limit_bytes = limit_bytes or INTERPRETER_BYTES

    def free_bytes(self, held_bytes: int) -> int:
        return max(0, self._limit_bytes - held_bytes)

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.memory)

    pinned = staging

    def new_queue(self) -> Queue:
        return self

    shared_queue = property(new_queue)

    def active(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def mark(self) -> Mark:
        return _Moment()

    def capture(self, work: Work) -> Work:
        return work

    def forget_captures(self) -> None:
        pass


class _Moment:
    def __init__(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "_Moment") -> float:
        return 1000 * (end_event._time - self._time)


Device = Card | Interpreter
