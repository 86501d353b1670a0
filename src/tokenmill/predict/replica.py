"""One replica on a simulated clock: the real scheduler, pacer and cache manager, with a cost in place of a model."""

import asyncio
from bisect import bisect_left
from collections import Counter, abc
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol

from tokenmill.cache import CacheManager
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import OverloadedError, RequestError
from tokenmill.ops.cache import blocks_for
from tokenmill.predict.step_cost import Span, StepCost
from tokenmill.scheduler import PrefillPacer, Scheduler, Sequence, Step

# The engine's and the HTTP server's Python take this long beside the kernels, as measured on Ice Lake at 2.6 GHz.
STEP_OVERHEAD_S = 0.5e-3
TOKEN_OVERHEAD_S = 0.25e-3
REQUEST_OVERHEAD_S = 4e-3  # A request waits this long to be read, and the GIL holds up a step by as much.
_LONGEST_RUN = 256


@dataclass(eq=False)
class SimulatedRequest:
    sequence: Sequence
    answer: abc.Sequence[int]  # The model is going to give these tokens.
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    error: RequestError | None = None

    @property
    def tokens_given(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    @property
    def tokens_left(self) -> int:
        return len(self.answer) - self.tokens_given


class Drafter(Protocol):
    """The engine's Speculator has these methods too."""

    def draft(self, decoding: list[Any]) -> dict[Any, list[int]]: ...

    def observe(self, sequences: int, drafted: int, accepted: int, seconds: float) -> None: ...

    def forget(self, request: Any, /) -> None: ...


@dataclass
class Peaks:
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0


@dataclass
class _Run:
    """Steps in a row in which the scheduler has nothing to decide, because the same sequences each decode a token."""

    step: Step  # This is the first of them.
    seconds: list[float]
    ends: list[float]
    timer: asyncio.TimerHandle


class SimulatedReplica:
    """Steps as the engine's Batcher does on a CPU, where each step is over before the next is scheduled."""

    def __init__(
        self,
        settings: ModelSettings,
        cache: CacheManager,
        cost: StepCost,
        drafter: Drafter | None = None,
        drafting_s: abc.Callable[[], float] = lambda: 0.0,
    ) -> None:
        """`drafting_s` gives the time that the latest drafts took to make."""
        self.scheduler, self.peaks = Scheduler(cache, settings.max_concurrent), Peaks()
        self._settings, self._cost, self._pacer = settings, cost, PrefillPacer()
        self._drafter, self._drafting_s = drafter, drafting_s
        self._loop = asyncio.get_running_loop()
        self._requests: dict[Sequence, SimulatedRequest] = {}
        self._unwanted: list[tuple[SimulatedRequest, RequestError]] = []
        self._is_stepping, self._arrivals = False, 0
        self._run: _Run | None = None

    def submit(self, request: SimulatedRequest) -> None:
        running, queue = self._settings.max_concurrent, self._settings.max_queue
        if len(self._requests) >= running + queue:
            raise OverloadedError(f"The server is full: it runs {running} requests at once and lets {queue} wait.")
        request.sequence.progress.timeline.queued = self._loop.time()
        self._requests[request.sequence] = request
        self.scheduler.add(request.sequence)
        self._arrivals += 1
        self._cut_run()
        if not self._is_stepping:
            self._is_stepping = True
            self._loop.call_soon(self._begin_step)

    def fail(self, request: SimulatedRequest, error: RequestError) -> None:
        """Ends the request before the next step."""
        self._unwanted.append((request, error))
        self._cut_run()

    def _begin_step(self) -> None:
        while self._unwanted:
            request, error = self._unwanted.pop()
            if request.sequence in self._requests:
                request.error = error
                self._finish(request)
        if not self._requests:
            self._is_stepping = False
            return

        scheduler, time = self.scheduler, self._loop.time()
        is_streaming = any(len(each.tokens) > each.prompt_length for each in scheduler.running)
        step = scheduler.schedule(self._pacer.budget(is_streaming, len(scheduler.backlog())))
        drafting_s = self._add_drafts(step, self._drafter) if self._drafter else 0.0
        spans, outputs = [], 0
        for chunk in step.chunks:
            sequence, drafted = chunk.sequence, len(chunk.draft)
            spans.append((sequence.computed, chunk.num_tokens + drafted))
            outputs += 1 + drafted if chunk.num_tokens == sequence.pending else 0
            if sequence.progress.timeline.scheduled is None:
                sequence.progress.timeline.scheduled = time
        seconds = self._step_s(spans, outputs) + REQUEST_OVERHEAD_S * self._arrivals
        if step.copies:
            seconds += self._cost.copy_seconds(Counter(copy.group for copy in step.copies))
        length = 1 if self._arrivals else self._run_length(step)
        self._arrivals = 0
        scheduler.commit(step)
        self._note_peaks()
        if length > 1:
            self._begin_run(
                step, seconds, self._step_s([(first + length - 1, 1) for first, _ in spans], outputs), length
            )
        else:
            self._loop.call_at(time + drafting_s + seconds, self._end_step, step, seconds, drafting_s)

    def _step_s(self, spans: list[Span], outputs: int) -> float:
        return self._cost.seconds(spans, outputs) + STEP_OVERHEAD_S + TOKEN_OVERHEAD_S * outputs

    def _run_length(self, step: Step) -> int:
        """Gives how many steps will be like this one unless a request comes. Most are, so skipping them saves time."""
        running = len(self.scheduler.running)
        may_admit = len(self._requests) > running < self._settings.max_concurrent
        if self._drafter or step.prefill_tokens or step.copies or may_admit or not running == len(step.chunks) > 0:
            return 1
        length = min(_LONGEST_RUN, *(self._requests[chunk.sequence].tokens_left for chunk in step.chunks))
        growing = (pools.main for pools in self.scheduler.cache.pools if pools.group.kind != "recurrent")
        return length if all(pool.num_available >= running * blocks_for(length) for pool in growing) else 1

    def _begin_run(self, step: Step, first_s: float, last_s: float, length: int) -> None:
        seconds = [first_s + (last_s - first_s) * index / (length - 1) for index in range(length)]
        ends = list(accumulate(seconds, initial=self._loop.time()))[1:]
        self._run = _Run(step, seconds, ends, self._loop.call_at(ends[-1], self._end_run))

    def _cut_run(self) -> None:
        """The scheduler has news, so it gets its say after the step that is under way."""
        if run := self._run:
            length = bisect_left(run.ends, self._loop.time()) + 1
            del run.ends[length:], run.seconds[length:]
            run.timer.cancel()
            run.timer = self._loop.call_at(run.ends[-1], self._end_run)

    def _end_run(self) -> None:
        """Catches up with all its steps but the last, which ends as any other does."""
        assert self._run is not None
        run, self._run, cache = self._run, None, self.scheduler.cache
        skipped = len(run.ends) - 1
        for sequence in (chunk.sequence for chunk in run.step.chunks):
            request = self._requests[sequence]
            cache.allocate(sequence.allocation, len(sequence.tokens) + skipped)
            for token in request.answer[request.tokens_given : request.tokens_given + skipped]:
                sequence.append(token, is_computed=True)
            cache.commit(sequence.allocation, sequence.computed, sequence.known)
            sequence.progress.timeline.tokens += run.ends[:skipped]
        for seconds in run.seconds[:skipped]:
            self._pacer.observe(0, len(run.step.chunks), seconds)
        self._note_peaks()
        self._end_step(run.step, run.seconds[-1], 0.0)

    def _add_drafts(self, step: Step, drafter: Drafter) -> float:
        decoding = {self._requests[chunk.sequence]: chunk for chunk in step.chunks if chunk.sequence.is_decoding}
        for request, draft in drafter.draft([*decoding]).items():
            decoding[request].draft = tuple(draft[: self.scheduler.room_for_draft(request.sequence, len(draft))])
        return self._drafting_s()

    def _end_step(self, step: Step, seconds: float, drafting_s: float) -> None:
        time, tokens, drafted, accepted = self._loop.time(), 0, 0, 0
        for chunk in step.chunks:
            tokens += chunk.num_tokens
            if not chunk.sequence.pending:
                drafted += len(chunk.draft)
                accepted += self._give_tokens(self._requests[chunk.sequence], chunk.draft, time)
        self._pacer.observe(step.prefill_tokens, tokens - step.prefill_tokens + drafted, drafting_s + seconds)
        if self._drafter and step.chunks and not step.prefill_tokens:
            self._drafter.observe(len(step.chunks), drafted, accepted, seconds)
        self._begin_step()

    def _give_tokens(self, request: SimulatedRequest, draft: tuple[int, ...], time: float) -> int:
        """Gives the request its next token and one more after each right guess, and returns how many were right."""
        sequence, progress, given, accepted = request.sequence, request.sequence.progress, request.tokens_given, 0
        for guess in (*draft, None):
            token = request.answer[given + accepted]
            progress.timeline.tokens.append(time)
            if given + accepted + 1 == len(request.answer):
                self._finish(request)
                break
            sequence.append(token, is_computed=token == guess)
            if token != guess:
                break
            accepted += 1
        progress.drafted_tokens += len(draft)
        progress.accepted_tokens += accepted
        return accepted

    def _finish(self, request: SimulatedRequest) -> None:
        self.scheduler.remove(request.sequence)
        del self._requests[request.sequence]
        if self._drafter:
            self._drafter.forget(request)
        request.ended.set()

    def _note_peaks(self) -> None:
        peaks, running = self.peaks, len(self.scheduler.running)
        peaks.running, peaks.waiting = max(peaks.running, running), max(peaks.waiting, len(self._requests) - running)
        for pools in self.scheduler.cache.pools:
            peaks.kv_usage = max(peaks.kv_usage, pools.main.num_used / pools.main.size)
