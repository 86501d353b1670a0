"""The choice of instruction set, and the threads."""

import os
from collections.abc import Mapping
from weakref import WeakValueDictionary

from tokenmill import _native
from tokenmill.backends.cpu.model_runner import CpuRunner
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.errors import SettingsError
from tokenmill.ops.cache import PoolSizes
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight

# Models in one process take turns on the same threads, rather than spin against each other.
_thread_pools: WeakValueDictionary[int, _native.ThreadPool] = WeakValueDictionary()


class CpuBackend:
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        supported = _native.instruction_sets()
        self.instruction_set = instruction_set or os.environ.get("TOKENMILL_ISA", "").lower() or supported[0]
        if self.instruction_set not in supported:
            raise SettingsError(
                f"TOKENMILL_ISA is {self.instruction_set!r}, but this processor runs only {', '.join(supported)}. "
                "Choose one of those, or unset it."
            )
        self.threads = threads
        try:
            self._pool = _thread_pools.get(threads) or _thread_pools.setdefault(threads, _native.ThreadPool(threads))
        except RuntimeError as error:
            raise SettingsError(f"Cannot start {threads} threads ({error}). Lower --threads.") from error

    def load(
        self, graph: Graph, encodings: Mapping[Weight, Encoding], pools: PoolSizes, kept: WeightCache | None = None
    ) -> CpuRunner:
        return CpuRunner(graph, encodings, pools, self.instruction_set, self._pool, self.threads, kept)
