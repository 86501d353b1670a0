"""What every model's batcher does alike: a bounded queue, cancellation, time limits and the delivery of outputs."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tokenmill.config.settings import ModelSettings
from tokenmill.engine.admission import Admission
from tokenmill.engine.op_times import OpTimes
from tokenmill.engine.study import Study
from tokenmill.errors import EngineError, OverloadedError, RequestError, RequestTimeoutError
from tokenmill.ops.backend import ModelRunner, OverlappingRunner
from tokenmill.scheduler import PrefillPacer
from tokenmill.types.caller import Caller
from tokenmill.types.observation import EngineSnapshot
from tokenmill.types.request import Output, Progress
from tokenmill.types.timeline import Timeline, now

_log = logging.getLogger("tokenmill.engine")


class Work:
    """One choice of a request, as the engine has it. It gets outputs until one has a finish reason."""

    def __init__(
        self, on_output: Callable[[Output], None], progress: Progress, caller: Caller, group: Hashable
    ) -> None:
        self.on_output = on_output  # It runs on the engine thread, so it must only hand the output over.
        self.progress = progress
        self.caller = caller
        self.group = group  # The choices of one request have the same.


W = TypeVar("W", bound=Work)


@dataclass(slots=True)
class _Totals:
    prompt_tokens: int = 0
    prefill_tokens: int = 0
    generation_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    prefill_steps: int = 0
    decode_steps: int = 0
    decode_bytes: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    step_tokens: Counter[int] = field(default_factory=Counter)


class BaseBatcher(ABC, Generic[W]):
    """`add`, `cancel` and `snapshot` are for any thread, the rest for the engine's. No lock is held while computing."""

    def __init__(self, name: str, runner: ModelRunner, settings: ModelSettings) -> None:
        self._runner, self._settings = runner, settings
        self._pacer = PrefillPacer(runner.step_tokens) if isinstance(runner, OverlappingRunner) else PrefillPacer()
        self._op_times = OpTimes(runner)
        self._study = Study(name, settings.tensor_dump) if settings.study_mode else None
        self._lock = threading.Lock()
        self._accepted: dict[W, None] = {}  # This is a set that keeps the order of arrival.
        self._admission = Admission(settings.max_concurrent + settings.max_queue)
        self._cancelled: set[W] = set()
        self._outbox: list[tuple[W, Output]] = []
        self._totals = _Totals()
        self._refusal: str | None = None
        self.rests_until = 0.0  # Until then it has nothing to compute, though it may have work, such as for the disk.

    @property
    def has_work(self) -> bool:
        return bool(self._accepted)

    @property
    def has_interactive_work(self) -> bool:
        return self._admission.has_interactive

    @property
    def is_streaming(self) -> bool:
        """Tells whether an interactive request is between two tokens."""
        return False

    @abstractmethod
    def step(self, anyone_streaming: bool) -> None:
        """Runs one step. It should be short if any model has a stream, which `anyone_streaming` says."""

    @abstractmethod
    def snapshot(self) -> EngineSnapshot: ...

    @abstractmethod
    def _enqueue(self, work: W) -> None: ...

    @abstractmethod
    def _release(self, work: W, poisoned: bool) -> None:
        """`poisoned` says that what was computed for it may not be finite."""

    def add(self, work: W) -> None:
        with self._lock:
            if self._refusal:
                raise EngineError(self._refusal)
            running, queue = self._settings.max_concurrent, self._settings.max_queue
            if not self._admission.has_room(work.caller, work.group):
                raise OverloadedError(
                    f"The server is full: it runs {running} requests at once and lets {queue} wait. Try again shortly."
                )
            work.progress.timeline.queued = now()
            self._accepted[work] = None
            self._admission.add(work.caller, work.group)
            self._enqueue(work)

    def cancel(self, work: W) -> None:
        with self._lock:
            if work in self._accepted:
                self._cancelled.add(work)

    def shut_down(self, fault: str | None) -> None:
        """Ends every request, with an error if there was a fault, and refuses new ones."""
        with self._lock:
            self._refusal = fault or "The model has been closed."
            for work in self._accepted:
                error = EngineError(fault) if fault else None
                self._outbox.append((work, Output(finish_reason="error" if fault else "abort", error=error)))
            self._accepted.clear()
        self._deliver()

    def _drop_unwanted(self) -> None:
        for work in list(self._cancelled):
            self._finish(work, Output(finish_reason="abort"))
        if self._settings.queue_timeout_s or self._settings.request_timeout_s:
            time = now()
            for work in list(self._accepted):
                if error := _overdue(work.progress.timeline, self._settings, time):
                    self._finish(work, Output(finish_reason="error", error=error))

    def _account(self, prefill_tokens: int, decode_tokens: int, seconds: float) -> None:
        totals = self._totals
        self._pacer.observe(prefill_tokens, decode_tokens, seconds)
        self._op_times.observe("prefill" if prefill_tokens else "decode", seconds)
        totals.step_tokens[prefill_tokens + decode_tokens] += 1
        totals.prefill_tokens += prefill_tokens
        if prefill_tokens:
            totals.prefill_steps += 1
            totals.prefill_seconds += seconds
        else:
            totals.decode_steps += 1
            totals.decode_seconds += seconds

    def _with_totals(self, **state: Any) -> EngineSnapshot:
        totals = self._totals
        return EngineSnapshot(
            prompt_tokens_total=totals.prompt_tokens,
            prefill_tokens_total=totals.prefill_tokens,
            generation_tokens_total=totals.generation_tokens,
            step_tokens_total=dict(totals.step_tokens),
            prefill_seconds_total=totals.prefill_seconds,
            decode_seconds_total=totals.decode_seconds,
            prefill_steps_total=totals.prefill_steps,
            decode_steps_total=totals.decode_steps,
            decode_bytes_total=totals.decode_bytes,
            drafts_total=totals.drafts,
            drafted_tokens_total=totals.drafted_tokens,
            accepted_tokens_total=totals.accepted_tokens,
            op_seconds_total=self._op_times.totals(),
            **state,
        )

    def _fail(self, work: W, error: Exception) -> None:
        """Whatever went wrong with a step's result concerns this request alone."""
        if not isinstance(error, RequestError):
            _log.error("A request failed inside the engine.", exc_info=error)
            error = EngineError("The engine could not process this request; its log has the details.")
        self._finish(work, Output(finish_reason="error", error=error), poisoned=isinstance(error, EngineError))

    def _finish(self, work: W, output: Output, poisoned: bool = False) -> None:
        self._release(work, poisoned)
        del self._accepted[work]
        self._admission.remove(work.caller, work.group)
        self._cancelled.discard(work)
        self._outbox.append((work, output))

    def _deliver(self) -> None:
        outbox, self._outbox = self._outbox, []
        for work, output in outbox:
            try:
                work.on_output(output)
            except Exception:  # Its listener is gone, perhaps with its event loop.
                _log.debug("A request's output could not be delivered.", exc_info=True)
                self.cancel(work)


def stamp(progress: Progress, concurrency: int) -> None:
    """Notes that a choice has a place in a step that holds `concurrency` of them."""
    if progress.timeline.scheduled is None:
        progress.timeline.scheduled = now()
    progress.concurrency = max(progress.concurrency, concurrency)


def not_finite(what: str) -> EngineError:
    return EngineError(
        f"The model produced {what} that are not finite. Its weights may be damaged, or its values too large "
        "for 16 bits: try --kv-cache F32 and --weights BF16."
    )


def _overdue(timeline: Timeline, settings: ModelSettings, time: float) -> RequestTimeoutError | None:
    queue_s, request_s = settings.queue_timeout_s, settings.request_timeout_s
    if queue_s and timeline.scheduled is None and time - (timeline.queued or time) > queue_s:
        return RequestTimeoutError(f"The request waited in the queue for more than {queue_s:g} s (--queue-timeout).")
    if request_s and time - timeline.started > request_s:
        return RequestTimeoutError(f"The request took more than {request_s:g} s (--request-timeout).")
    return None
