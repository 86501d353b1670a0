"""One model's requests, and the step that advances them: schedule, run, update."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field

from tokenmill.config.settings import ModelSettings
from tokenmill.engine.generation import Generation
from tokenmill.engine.study import Study
from tokenmill.errors import EngineError, OverloadedError, RequestError, RequestTimeoutError
from tokenmill.ops.backend import BLOCK_TOKENS, KvPool, Stage
from tokenmill.ops.batch import Samples
from tokenmill.runner.steps import run_step
from tokenmill.scheduler import PrefillPacer, Scheduler, Sequence, Step
from tokenmill.types.observation import EngineSnapshot
from tokenmill.types.request import Output, Request
from tokenmill.types.timeline import now

_log = logging.getLogger("tokenmill.engine")


@dataclass(slots=True)
class _Totals:
    prompt_tokens: int = 0
    prefill_tokens: int = 0
    generation_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_bytes: int = 0
    step_tokens: Counter[int] = field(default_factory=Counter)


class Batcher:
    """`add`, `cancel` and `snapshot` are for any thread, the rest for the engine's. No lock is held while computing."""

    def __init__(self, name: str, stage: Stage, pool: KvPool, settings: ModelSettings, kv_bytes_per_token: int) -> None:
        self._stage, self._settings, self._kv_bytes_per_token = stage, settings, kv_bytes_per_token
        self._scheduler = Scheduler(pool.blocks, pool.swap_blocks, settings.max_concurrent)
        self._pacer = PrefillPacer()
        self._study = Study(name, settings.tensor_dump) if settings.study_mode else None
        self._lock = threading.Lock()
        self._by_request: dict[Request, Generation] = {}
        self._by_sequence: dict[Sequence, Generation] = {}
        self._cancelled: set[Request] = set()
        self._outbox: list[tuple[Request, Output]] = []
        self._totals = _Totals()
        self._refusal: str | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._by_request)

    @property
    def is_streaming(self) -> bool:
        return any(sequence.is_decoding for sequence in self._scheduler.running)

    def add(self, generation: Generation) -> None:
        with self._lock:
            if self._refusal:
                raise EngineError(self._refusal)
            running, queue = self._settings.max_concurrent, self._settings.max_queue
            if len(self._by_request) >= running + queue:
                raise OverloadedError(
                    f"The server is full: it runs {running} requests at once and lets {queue} wait. Try again shortly."
                )
            generation.request.timeline.queued = now()
            self._by_request[generation.request] = self._by_sequence[generation.sequence] = generation
            self._scheduler.add(generation.sequence)

    def cancel(self, request: Request) -> None:
        with self._lock:
            if request in self._by_request:
                self._cancelled.add(request)

    def step(self, anyone_streaming: bool) -> None:
        with self._lock:
            self._drop_unwanted()
            step = self._scheduler.schedule(self._pacer.budget(anyone_streaming))
            sampling = self._begin(step)
        self._deliver()
        if not step.chunks:
            return

        start = now()
        samples = run_step(
            self._stage,
            step,
            [generation.next_draw() for generation in sampling],
            max((generation.num_candidates for generation in sampling), default=0),
            any(generation.request.params.return_logits for generation in sampling),
        )
        end = now()

        with self._lock:
            self._scheduler.commit(step)
            self._account(step, end - start)
            for row, generation in enumerate(sampling):
                self._advance(generation, samples, row, end)
        self._deliver()
        if self._study:
            self._study.report(step, end - start, self._stage.traces())

    def shut_down(self, fault: str | None) -> None:
        """End every request, with an error if there was a fault, and refuse new ones."""
        with self._lock:
            self._refusal = fault or "The model has been closed."
            for request in self._by_request:
                error = EngineError(fault) if fault else None
                self._outbox.append((request, Output(finish_reason="error" if fault else "abort", error=error)))
            self._by_request.clear()
        self._deliver()

    def snapshot(self) -> EngineSnapshot:
        scheduler, totals, block_bytes = self._scheduler, self._totals, self._kv_bytes_per_token * BLOCK_TOKENS
        with self._lock:
            return EngineSnapshot(
                running=len(scheduler.running),
                waiting=len(scheduler.waiting) - scheduler.num_swapped,
                swapped=scheduler.num_swapped,
                kv_usage=scheduler.pool.num_used / scheduler.pool.size,
                swap_usage=scheduler.swap_pool.num_used / max(1, scheduler.swap_pool.size),
                memory_bytes={
                    "weights": self._stage.weight_bytes,
                    "kv_live": scheduler.pool.num_used * block_bytes,
                    "kv_cached": scheduler.pool.num_idle * block_bytes,
                    "swap": scheduler.swap_pool.num_used * block_bytes,
                    "scratch": self._stage.scratch_bytes,
                },
                prompt_tokens_total=totals.prompt_tokens,
                prefill_tokens_total=totals.prefill_tokens,
                generation_tokens_total=totals.generation_tokens,
                prefix_queries_total=scheduler.prefix_queries,
                prefix_hits_total=scheduler.prefix_hits,
                preemptions_total=scheduler.preemptions,
                swap_outs_total=scheduler.swap_outs,
                step_tokens_total=dict(totals.step_tokens),
                prefill_seconds_total=totals.prefill_seconds,
                decode_seconds_total=totals.decode_seconds,
                decode_bytes_total=totals.decode_bytes,
            )

    def _drop_unwanted(self) -> None:
        for request in list(self._cancelled):
            self._finish(self._by_request[request], Output(finish_reason="abort"))
        if self._settings.queue_timeout_s or self._settings.request_timeout_s:
            time = now()
            for request, generation in list(self._by_request.items()):
                if error := _overdue(request, self._settings, time):
                    self._finish(generation, Output(finish_reason="error", error=error))

    def _begin(self, step: Step) -> list[Generation]:
        """Stamp the step's requests, and give those that it will sample a token for."""
        sampling = []
        for sequence, count in step.chunks:
            generation = self._by_sequence[sequence]
            request = generation.request
            if request.timeline.scheduled is None:
                request.timeline.scheduled = now()
                request.cached_tokens = sequence.cached_tokens
            request.concurrency = max(request.concurrency, len(step.chunks))
            if count == sequence.pending:
                sampling.append(generation)
        return sampling

    def _account(self, step: Step, seconds: float) -> None:
        totals, num_tokens = self._totals, sum(count for _, count in step.chunks)
        self._pacer.observe(step.prefill_tokens, num_tokens - step.prefill_tokens, seconds)
        totals.step_tokens[num_tokens] += 1
        totals.prefill_tokens += step.prefill_tokens
        if step.prefill_tokens:
            totals.prefill_seconds += seconds
        else:
            totals.decode_seconds += seconds
            context_tokens = sum(sequence.computed for sequence, _ in step.chunks)
            totals.decode_bytes += self._stage.weight_bytes + context_tokens * self._kv_bytes_per_token

    def _advance(self, generation: Generation, samples: Samples, row: int, time: float) -> None:
        try:
            output = generation.advance(samples, row)
        except Exception as error:  # whatever went wrong concerns this request alone
            if not isinstance(error, RequestError):
                _log.exception("A request failed inside the engine.")
                error = EngineError("The engine could not process this request's token; its log has the details.")
            self._finish(generation, Output(finish_reason="error", error=error), poisoned=True)
            return
        stamps = generation.request.timeline.tokens
        self._totals.prompt_tokens += 0 if stamps else generation.sequence.prompt_length
        self._totals.generation_tokens += 1
        stamps.append(time)
        if output.finish_reason:
            self._finish(generation, output)
        else:
            self._outbox.append((generation.request, output))

    def _finish(self, generation: Generation, output: Output, poisoned: bool = False) -> None:
        request, sequence = generation.request, generation.sequence
        self._scheduler.remove(sequence, poisoned=poisoned)
        del self._by_request[request], self._by_sequence[sequence]
        self._cancelled.discard(request)
        request.preemptions = sequence.preemptions
        self._outbox.append((request, output))

    def _deliver(self) -> None:
        outbox, self._outbox = self._outbox, []
        for request, output in outbox:
            try:
                request.on_output(output)
            except Exception:  # its listener is gone, perhaps with its event loop
                _log.debug("A request's output could not be delivered.", exc_info=True)
                self.cancel(request)


def _overdue(request: Request, settings: ModelSettings, time: float) -> RequestTimeoutError | None:
    timeline, queue_s, request_s = request.timeline, settings.queue_timeout_s, settings.request_timeout_s
    if queue_s and timeline.scheduled is None and time - (timeline.queued or time) > queue_s:
        return RequestTimeoutError(f"The request waited in the queue for more than {queue_s:g} s (--queue-timeout).")
    if request_s and time - timeline.started > request_s:
        return RequestTimeoutError(f"The request took more than {request_s:g} s (--request-timeout).")
    return None
