"""The choice of instruction set, and the threads."""

import logging
import os
from collections.abc import Mapping
from functools import cache
from weakref import WeakValueDictionary

from tokenmill import _native
from tokenmill.backends.cpu.model_runner import CpuRunner
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.errors import SettingsError
from tokenmill.ops.cache import PoolSizes
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight

_log = logging.getLogger("tokenmill.engine")

# Models in one process take turns on the same threads, rather than spin against each other.
_thread_pools: WeakValueDictionary[int, _native.ThreadPool] = WeakValueDictionary()


def chosen_instruction_set() -> str:
    """Gives the one that TOKENMILL_ISA names, or else the fastest that this processor runs correctly."""
    present = _native.instruction_sets()
    name = os.environ.get("TOKENMILL_ISA", "").lower() or next(filter(_passes_self_test, present))
    if name not in present:
        raise SettingsError(
            f"TOKENMILL_ISA is {name!r}, but this processor runs only {', '.join(present)}. "
            "Choose one of those, or unset it."
        )
    return name


@cache
def _passes_self_test(name: str) -> bool:
    if not (passes := _native.passes_self_test(name)):
        _log.warning(
            "The %s kernels give wrong results on this processor, so slower ones are used. Please report it.", name
        )
    return passes


class CpuBackend:
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or chosen_instruction_set()
        self.threads = threads
        try:
            self._pool = _thread_pools.get(threads) or _thread_pools.setdefault(threads, _native.ThreadPool(threads))
        except RuntimeError as error:
            raise SettingsError(f"Cannot start {threads} threads ({error}). Lower --threads.") from error

    def load(
        self, graph: Graph, encodings: Mapping[Weight, Encoding], pools: PoolSizes, kept: WeightCache | None = None
    ) -> CpuRunner:
        return CpuRunner(graph, encodings, pools, self.instruction_set, self._pool, self.threads, kept)
