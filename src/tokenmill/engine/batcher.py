"""A generating model's requests, and the step that advances them: schedule, launch, land."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.config.settings import ModelSettings
from tokenmill.engine.base import BaseBatcher, stamp
from tokenmill.engine.generation import Generation
from tokenmill.engine.speculation import DraftModel, Speculator
from tokenmill.ops.backend import BLOCK_TOKENS, KvPool, ModelRunner, OverlappingRunner
from tokenmill.ops.batch import Samples
from tokenmill.runner.steps import SamplingMetadata, prepare_cache, to_batch
from tokenmill.scheduler import Scheduler, Sequence, Step
from tokenmill.types.observation import EngineSnapshot
from tokenmill.types.request import Output
from tokenmill.types.timeline import now


@dataclass(slots=True)
class _Share:
    """One request's output rows in a step."""

    generation: Generation
    scored: range
    drawn: range
    draft: list[int]


@dataclass(slots=True)
class _Flight:
    """A step that has been launched."""

    step: Step
    shares: list[_Share]
    wait: Callable[[], Samples]
    begun: float
    launched: float
    holds_up_next: bool = False  # the next step cannot be prepared without its tokens


class Batcher(BaseBatcher[Generation]):
    """On a CPU, each step lands before the next is launched. An OverlappingRunner has several in flight."""

    def __init__(
        self,
        name: str,
        runner: ModelRunner,
        pool: KvPool,
        settings: ModelSettings,
        kv_bytes_per_token: int,
        draft: DraftModel | None = None,
    ) -> None:
        super().__init__(name, runner, settings)
        self._kv_bytes_per_token = kv_bytes_per_token
        self._overlapping = runner if isinstance(runner, OverlappingRunner) else None
        self._depth = self._overlapping.steps_in_flight if self._overlapping else 1
        self._carries_tokens = self._overlapping is not None and self._overlapping.carries_tokens
        micro_batches = 1 if self._carries_tokens else self._depth
        self._scheduler = Scheduler(pool.blocks, pool.swap_blocks, settings.max_concurrent, micro_batches)
        self._speculator = None if settings.draft == "none" else Speculator(draft)
        self._draft_weight_bytes = draft.runner.weight_bytes if draft else 0
        self._by_sequence: dict[Sequence, Generation] = {}
        self._flights: deque[_Flight] = deque()
        self._last_landing = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._by_request or self._flights)

    @property
    def is_streaming(self) -> bool:
        return any(len(sequence.tokens) > sequence.prompt_length for sequence in self._scheduler.running)

    def step(self, anyone_streaming: bool) -> None:
        if self._flights and self._flights[-1].holds_up_next:
            self._land()
        launched = self._launch(anyone_streaming)
        if self._flights and (not launched or len(self._flights) >= self._depth):
            self._land()

    def snapshot(self) -> EngineSnapshot:
        scheduler, block_bytes = self._scheduler, self._kv_bytes_per_token * BLOCK_TOKENS
        with self._lock:
            return self._with_totals(
                running=len(scheduler.running),
                waiting=len(scheduler.waiting) - scheduler.num_swapped,
                swapped=scheduler.num_swapped,
                kv_usage=scheduler.pool.num_used / scheduler.pool.size,
                swap_usage=scheduler.swap_pool.num_used / max(1, scheduler.swap_pool.size),
                memory_bytes={
                    "weights": self._runner.weight_bytes + self._draft_weight_bytes,
                    "kv_live": scheduler.pool.num_used * block_bytes,
                    "kv_cached": scheduler.pool.num_idle * block_bytes,
                    "swap": scheduler.swap_pool.num_used * block_bytes,
                    "scratch": self._runner.scratch_bytes,
                },
                prefix_queries_total=scheduler.prefix_queries,
                prefix_hits_total=scheduler.prefix_hits,
                preemptions_total=scheduler.preemptions,
                swap_outs_total=scheduler.swap_outs,
            )

    def _places_taken(self, work: Generation) -> int:
        """The further choices of other requests never keep a new request out."""
        queue = self._scheduler.waiting
        return len(self._by_request) if queue.has_group(work.sequence.group) else queue.num_groups

    def _enqueue(self, work: Generation) -> None:
        self._by_sequence[work.sequence] = work
        self._scheduler.add(work.sequence)

    def _release(self, work: Generation, poisoned: bool) -> None:
        self._scheduler.remove(work.sequence, poisoned=poisoned)
        del self._by_sequence[work.sequence]
        work.request.preemptions = work.sequence.preemptions
        if self._speculator:
            self._speculator.forget(work)

    def _launch(self, anyone_streaming: bool) -> bool:
        with self._lock:
            self._drop_unwanted()
            budget = self._pacer.budget(anyone_streaming, len(self._scheduler.backlog()))
            step = self._scheduler.schedule(budget, fills_pipeline=not self._flights)
            self._stamp(step)
        self._deliver()
        begun = now()
        prepare_cache(self._runner, step)
        if not step.chunks:
            return False

        self._add_drafts(step)
        sampling = SamplingMetadata()
        shares = [self._add_outputs(sequence, count, sampling) for sequence, count in step.chunks]
        batch, launched = to_batch(step, sampling), now()
        wait = self._overlapping.launch(batch) if self._overlapping else lambda: self._runner.run(batch)
        with self._lock:
            self._scheduler.commit(step)
        self._flights.append(flight := _Flight(step, shares, wait, begun, launched))
        for share in shares:
            share.generation.sequence.awaited += len(share.drawn) > 0
        if self._carries_tokens:
            self._carry_tokens(flight)
        return True

    def _stamp(self, step: Step) -> None:
        for sequence in step.sources:
            stamp(self._by_sequence[sequence].request, len(step.sources))
        for sequence, _ in step.chunks:
            request = self._by_sequence[sequence].request
            stamp(request, len(step.chunks))
            request.cached_tokens = sequence.cached_tokens

    def _add_drafts(self, step: Step) -> None:
        if not self._speculator:
            return
        decoding = [self._by_sequence[sequence] for sequence, _ in step.chunks if sequence.is_decoding]
        if drafts := self._speculator.draft(decoding):
            with self._lock:
                for generation, draft in drafts.items():
                    self._scheduler.attach_draft(generation.sequence, draft)

    def _add_outputs(self, sequence: Sequence, count: int, sampling: SamplingMetadata) -> _Share:
        generation, first = self._by_sequence[sequence], len(sampling.rows)
        if positions := sequence.scored_positions(count):
            generation.add_scoring(sampling, positions)
        if count == sequence.pending:
            generation.add_sampling_rows(sampling)
        middle = first + len(positions)
        return _Share(generation, range(first, middle), range(middle, len(sampling.rows)), sequence.draft)

    def _carry_tokens(self, flight: _Flight) -> None:
        """Lets the next step take this one's tokens from the device, if no request needs to see them first."""
        going_on = [share for share in flight.shares if share.drawn and share.generation.tokens_left > 1]
        flight.holds_up_next = any(
            share.draft
            or share.generation.sampling_depends_on_tokens
            or (self._speculator and self._speculator.is_promising(share.generation, len(going_on)))
            for share in going_on
        )
        if not flight.holds_up_next:
            for share in going_on:
                share.generation.sequence.add_placeholder(share.drawn.start)

    def _land(self) -> None:
        flight = self._flights.popleft()
        samples, step = flight.wait(), flight.step
        earlier, self._last_landing = self._last_landing, (end := now())
        seconds = end - max(flight.begun, earlier)
        drafted = sum(len(share.draft) for share in flight.shares)
        with self._lock:
            self._account_step(step, drafted, seconds)
            accepted = sum(self._take(share, samples, end) for share in flight.shares)
        self._deliver()
        if self._speculator and not step.prefill_tokens:
            self._speculator.observe(len(step.chunks), drafted, accepted, end - max(flight.launched, earlier))
        if self._study:
            self._study.report(
                len(step.chunks), step.source_tokens + step.prefill_tokens, seconds, self._runner.traces()
            )

    def _account_step(self, step: Step, drafted: int, seconds: float) -> None:
        decode_tokens = sum(count for _, count in step.chunks) - step.prefill_tokens + drafted
        self._account(step.source_tokens + step.prefill_tokens, decode_tokens, seconds)
        if not step.prefill_tokens:
            context_tokens = sum(len(sequence.source) + sequence.computed for sequence, _ in step.chunks)
            self._totals.decode_bytes += self._runner.weight_bytes_read + context_tokens * self._kv_bytes_per_token

    def _take(self, share: _Share, samples: Samples, time: float) -> int:
        """Gives how many drafted tokens were right."""
        generation, accepted = share.generation, 0
        generation.sequence.awaited -= len(share.drawn) > 0
        if generation.sequence not in self._by_sequence:  # it ended while this step was in flight
            return 0
        try:
            if share.scored:
                generation.take_scores(samples, share.scored)
            for row in share.drawn:
                output = generation.advance(samples, row)
                self._emit(generation, output, time)
                was_drafted = output.token_ids == (*share.draft[accepted : accepted + 1],) != ()
                accepted += was_drafted
                if output.finish_reason:
                    break
                generation.sequence.append(output.token_ids[0], is_computed=was_drafted)
                if not was_drafted:
                    break
        except Exception as error:
            self._fail(generation, error)
        if share.draft:
            self._count_draft(generation, len(share.draft), accepted)
        return accepted

    def _emit(self, generation: Generation, output: Output, time: float) -> None:
        stamps = generation.request.timeline.tokens
        self._totals.prompt_tokens += 0 if stamps else generation.request.prompt_tokens
        if output.token_ids:
            self._totals.generation_tokens += 1
            stamps.append(time)
        if output.finish_reason:
            self._finish(generation, output)
        else:
            self._outbox.append((generation.request, output))

    def _count_draft(self, generation: Generation, drafted: int, accepted: int) -> None:
        self._totals.drafts += 1
        self._totals.drafted_tokens += drafted
        self._totals.accepted_tokens += accepted
        generation.request.drafted_tokens += drafted
        generation.request.accepted_tokens += accepted
