"""A loaded shard, and the ways to call one that lies in this process. workers.py has the way to call any other."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.machine import processor_name
from tokenmill.ops.backend import Backend, ModelRunner, OpTrace, OverlappingRunner
from tokenmill.ops.batch import Batch, EncoderBatch
from tokenmill.ops.cache import BlockCopy
from tokenmill.parallel.shards import Shard
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound="LoadedShard")


class Rank(Protocol):
    """Holds one shard of a model. Calls run in the order in which they were made."""

    def call(self, method: Callable[Concatenate[S, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Calls a method of the rank's LoadedShard, as in `rank.call(LoadedShard.run, batch)`."""


@dataclass(frozen=True)
class MethodCall:
    """A call that is made elsewhere. It goes by the method's name, so that a subclass's override is what runs."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, target: object) -> Any:
        return getattr(target, self.name)(*self.args, **self.kwargs)


@dataclass(frozen=True)
class StepReport:
    """What one shard reports after a step."""

    result: Any  # Samples, or an encoder's rows; None from all shards but one
    weight_bytes_read: int
    scratch_bytes: int
    traces: Sequence[tuple[str, float, Sequence[float]]]  # the fields of OpTrace, which are quicker to send


@dataclass(frozen=True)
class Facts:
    """What the backend of a loaded shard says about itself."""

    hardware: str
    instruction_set: str
    threads: int
    weight_bytes: int
    step_tokens: int
    block_bytes: tuple[int, ...]


class LoadedShard:
    def __init__(self, shard: Shard, backend: Backend, runner: ModelRunner, *, traces_every_op: bool) -> None:
        self.shard, self.backend, self.runner, self._traces_every_op = shard, backend, runner, traces_every_op

    def facts(self) -> Facts:
        backend, runner = self.backend, self.runner
        step_tokens = runner.step_tokens if isinstance(runner, OverlappingRunner) else MAX_PREFILL_TOKENS
        return Facts(
            processor_name(),
            backend.instruction_set,
            backend.threads,
            runner.weight_bytes,
            step_tokens,
            runner.block_bytes,
        )

    def own_backend(self) -> Backend:
        return self.backend

    def run(self, batch: Batch) -> StepReport:
        return self._report(self.runner.run(replace(batch, token_ids=self.shard.port.localize(batch.token_ids))))

    def encode(self, batch: EncoderBatch) -> StepReport:
        return self._report(self.runner.encode(replace(batch, token_ids=self.shard.port.localize(batch.token_ids))))

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        self.runner.copy_blocks(copies)

    def read_block(self, group: int, block: int) -> list[NDArray[np.uint8]]:
        return self.runner.read_block(group, block)()

    def write_block(self, group: int, block: int, content: NDArray[np.uint8]) -> None:
        self.runner.write_block(group, block, content)

    def measure_read_bandwidth(self) -> float:
        return self.runner.measure_read_bandwidth()

    def unload(self) -> None:
        del self.runner

    def _report(self, result: Any) -> StepReport:
        runner = self.runner
        traces = runner.traces() if self._traces_every_op else _by_name(runner.traces())
        return StepReport(
            result if self.shard.gives_result else None,
            runner.weight_bytes_read,
            runner.scratch_bytes,
            [(trace.name, trace.seconds, trace.excerpt) for trace in traces],
        )


def _by_name(traces: Sequence[OpTrace]) -> list[OpTrace]:
    seconds: dict[str, float] = {}
    for trace in traces:
        seconds[trace.name] = seconds.get(trace.name, 0.0) + trace.seconds
    return [OpTrace(name, total, ()) for name, total in seconds.items()]


class DirectRank:
    """The only rank of a model that is in one piece. A call runs at once, on the caller's thread."""

    def __init__(self, loaded: LoadedShard) -> None:
        self._loaded = loaded

    def call(self, method: Callable[Concatenate[S, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(MethodCall(method.__name__, args, kwargs)(self._loaded))
        return future


class ThreadRank:
    """One side of a GPU with CPU layers. The two sides wait for each other, so each needs a thread."""

    def __init__(self, loaded: LoadedShard, on_failure: Callable[[Exception], None]) -> None:
        self._loaded, self._on_failure = loaded, on_failure
        self._calls: SimpleQueue[tuple[Future[Any], MethodCall] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"tokenmill-{loaded.shard.device}", daemon=True)
        self._thread.start()

    def call(self, method: Callable[Concatenate[S, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, MethodCall(method.__name__, args, kwargs)))
        return future

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                future.set_result(call(self._loaded))
            except Exception as error:
                self._on_failure(error)
                future.set_exception(error)
