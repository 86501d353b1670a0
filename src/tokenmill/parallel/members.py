"""A loaded share, and the ways to call one that lies in this process."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, Protocol

from tokenmill.config.machine import processor_name
from tokenmill.ops.backend import Backend, OpTrace, OverlappingStage, Stage
from tokenmill.ops.batch import Batch, EncoderBatch
from tokenmill.parallel.shares import Share
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS


class Member(Protocol):
    """Holds one share of a model. Calls run in the order in which they were made."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Of its LoadedShare."""


@dataclass(frozen=True)
class Report:
    """Of one step on one share."""

    result: Any  # Samples, or an encoder's rows; None from all shares but one
    weight_bytes_read: int
    scratch_bytes: int
    traces: Sequence[tuple[str, float, Sequence[float]]]  # the fields of OpTrace, which are quicker to send


@dataclass(frozen=True)
class Facts:
    """Of a loaded share, as its backend has them."""

    hardware: str
    instruction_set: str
    threads: int
    weight_bytes: int
    step_tokens: int


class LoadedShare:
    def __init__(self, share: Share, backend: Backend, stage: Stage, *, traces_every_op: bool) -> None:
        self.share, self.backend, self.stage, self._traces_every_op = share, backend, stage, traces_every_op

    def facts(self) -> Facts:
        backend, stage = self.backend, self.stage
        step_tokens = stage.step_tokens if isinstance(stage, OverlappingStage) else MAX_PREFILL_TOKENS
        return Facts(processor_name(), backend.instruction_set, backend.threads, stage.weight_bytes, step_tokens)

    def run(self, batch: Batch) -> Report:
        return self._report(self.stage.run(replace(batch, token_ids=self.share.port.localize(batch.token_ids))))

    def encode(self, batch: EncoderBatch) -> Report:
        return self._report(self.stage.encode(replace(batch, token_ids=self.share.port.localize(batch.token_ids))))

    def swap_out(self, block: int, swap_block: int) -> None:
        self.stage.swap_out(block, swap_block)

    def swap_in(self, swap_block: int, block: int) -> None:
        self.stage.swap_in(swap_block, block)

    def measure_read_bandwidth(self) -> float:
        return self.stage.measure_read_bandwidth()

    def _report(self, result: Any) -> Report:
        stage = self.stage
        traces = stage.traces() if self._traces_every_op else _by_name(stage.traces())
        return Report(
            result if self.share.gives_result else None,
            stage.weight_bytes_read,
            stage.scratch_bytes,
            [(trace.name, trace.seconds, trace.excerpt) for trace in traces],
        )


def _by_name(traces: Sequence[OpTrace]) -> list[OpTrace]:
    seconds: dict[str, float] = {}
    for trace in traces:
        seconds[trace.name] = seconds.get(trace.name, 0.0) + trace.seconds
    return [OpTrace(name, total, ()) for name, total in seconds.items()]


class DirectMember:
    """For a model that is in one piece. A call runs at once, on the caller's thread."""

    def __init__(self, loaded: LoadedShare) -> None:
        self._loaded = loaded

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(getattr(self._loaded, method)(*arguments))
        return future


class ThreadMember:
    """For the two sides of a GPU with CPU layers, which wait for each other and so need a thread each."""

    def __init__(self, loaded: LoadedShare, on_failure: Callable[[Exception], None]) -> None:
        self._loaded, self._on_failure = loaded, on_failure
        self._calls: SimpleQueue[tuple[Future[Any], str, tuple[Any, ...]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"tokenmill-{loaded.share.device}", daemon=True)
        self._thread.start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, method, arguments))
        return future

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for future, method, arguments in iter(self._calls.get, None):
            try:
                future.set_result(getattr(self._loaded, method)(*arguments))
            except Exception as error:
                self._on_failure(error)
                future.set_exception(error)
