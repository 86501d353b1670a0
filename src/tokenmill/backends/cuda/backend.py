"""One GPU, and the models loaded on it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING
from weakref import WeakSet

from tokenmill.config.gpus import find_gpus
from tokenmill.errors import SettingsError
from tokenmill.ops.cache import PoolSizes
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight

if TYPE_CHECKING:
    from tokenmill.backends.cuda.model_runner import CudaRunner


class CudaBackend:
    threads = 1

    def __init__(self, index: int, memory_limit_bytes: int | None = None) -> None:
        gpus = {gpu.index: gpu for gpu in find_gpus()}
        if index not in gpus:
            raise SettingsError(f"There is no usable GPU {index}. Give --devices one of {', '.join(map(str, gpus))}.")
        from tokenmill.backends.cuda.device import Card, Interpreter

        gpu = gpus[index]
        self._device = Interpreter(memory_limit_bytes) if gpu.is_interpreted else Card(index, memory_limit_bytes)
        self.hardware, self.uuid, self.instruction_set = gpu.name, gpu.uuid, self._device.instruction_set
        self._runners: WeakSet[CudaRunner] = WeakSet()

    def free_bytes(self) -> int:
        """Gives what cache pools and the buffers of a step may still take."""
        return self._device.free_bytes(sum(runner.weight_bytes + runner.pool_bytes for runner in self._runners))

    def load(self, graph: Graph, encodings: Mapping[Weight, Encoding], pools: PoolSizes) -> "CudaRunner":
        """Raises MemoryError if it does not fit."""
        from tokenmill.backends.cuda.model_runner import CudaRunner

        runner = CudaRunner(graph, encodings, pools, self._device)
        self._runners.add(runner)
        return runner
