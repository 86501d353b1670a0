"""A generating model's requests, and the step that advances them: schedule, launch, process the outputs."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.config.settings import ModelSettings
from tokenmill.engine.base import BaseBatcher, stamp
from tokenmill.engine.generation import Generation
from tokenmill.engine.image_encoder import EncodingError, ImageEncoder
from tokenmill.engine.speculation import DraftModel, ExpertLoad, MtpDrafter, Speculator
from tokenmill.ops.backend import ModelRunner, MtpRunner, OverlappingRunner
from tokenmill.ops.batch import Batch, Samples
from tokenmill.runner.caching import ModelCache
from tokenmill.runner.steps import SamplingMetadata, prepare_cache, to_batch
from tokenmill.scheduler import Chunk, Scheduler, Sequence, Step
from tokenmill.types.observation import EngineSnapshot
from tokenmill.types.request import Output
from tokenmill.types.timeline import now

_DISK_POLL_S = 0.002  # With nothing to compute, the engine looks this often at what the disk has brought.


@dataclass(slots=True)
class _OutputRows:
    """Says which of a step's output rows belong to one generation."""

    generation: Generation
    scored: range  # These score tokens of the prompt.
    sampled: range  # The first samples the next token, and each further one the token after a guess of the draft.
    draft: tuple[int, ...]


@dataclass(slots=True)
class _InFlightStep:
    """A step that has been launched, and whose outputs have not been processed yet."""

    step: Step
    batch: Batch
    outputs: list[_OutputRows]
    wait: Callable[[], Samples]
    begun: float
    launched: float
    holds_up_next: bool = False  # The next step cannot be prepared without its tokens.


class Batcher(BaseBatcher[Generation]):
    """On a CPU, each step is over before the next is launched. An OverlappingRunner has several in flight."""

    def __init__(
        self,
        name: str,
        runner: ModelRunner,
        cache: ModelCache,
        settings: ModelSettings,
        draft: DraftModel | None = None,
        experts: ExpertLoad | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        super().__init__(name, runner, settings)
        self._cache, self._images = cache, images
        self._overlapping = runner if isinstance(runner, OverlappingRunner) else None
        self._depth = self._overlapping.steps_in_flight if self._overlapping else 1
        self._carries_tokens = self._overlapping is not None and self._overlapping.carries_tokens
        micro_batches = 1 if self._carries_tokens else self._depth
        self._scheduler = Scheduler(cache.manager, settings.max_concurrent, micro_batches)
        self._mtp = None
        if settings.draft == "mtp" and isinstance(runner, MtpRunner):
            self._mtp = MtpDrafter(runner, cache.manager, self._room_for_draft)
        self._speculator = None if settings.draft == "none" else Speculator(draft or self._mtp, experts or ExpertLoad())
        self._draft_weight_bytes = draft.runner.weight_bytes if draft else 0
        self._by_sequence: dict[Sequence, Generation] = {}
        self._in_flight: deque[_InFlightStep] = deque()
        self._last_step_end = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._accepted or self._in_flight or (self._cache.disk and self._cache.disk.has_work))

    @property
    def is_streaming(self) -> bool:
        answering = (each for each in self._scheduler.running if len(each.tokens) > each.prompt_length)
        return any(each.caller.priority == "interactive" for each in answering)

    def step(self, anyone_streaming: bool) -> None:
        if self._in_flight and self._in_flight[-1].holds_up_next:
            self._process_outputs()
        if self._cache.disk:
            self._cache.disk.exchange()
        images = self._images if self._images and self._images.has_images else None
        launched = self._launch(anyone_streaming, self._encode_images(images, anyone_streaming) if images else 0.0)
        if self._in_flight and (not launched or len(self._in_flight) >= self._depth):
            self._process_outputs()
        elif not (launched or (images and self._awaits_images())):
            self.rests_until = now() + _DISK_POLL_S

    def shut_down(self, fault: str | None) -> None:
        super().shut_down(fault)
        if self._cache.disk:
            self._cache.disk.close(flush=fault is None)

    def snapshot(self) -> EngineSnapshot:
        scheduler, images, num_swapped = self._scheduler, self._images, self._cache.manager.num_swapped
        with self._lock:
            caches = self._cache.usage()
            return self._with_totals(
                running=len(scheduler.running),
                waiting=len(scheduler.waiting) - num_swapped,
                swapped=num_swapped,
                kv_usage=max(pools.main.num_used / pools.main.size for pools in self._cache.manager.pools),
                swap_usage=max(pools.swap.num_used / max(1, pools.swap.size) for pools in self._cache.manager.pools),
                memory_bytes={
                    "weights": self._runner.weight_bytes
                    + self._draft_weight_bytes
                    + (images.weight_bytes if images else 0),
                    "kv_live": sum(each["live"] for each in caches.values()),
                    "kv_cached": sum(each["cached"] for each in caches.values()),
                    "swap": sum(each["swapped"] for each in caches.values()),
                    "scratch": self._runner.scratch_bytes + (images.scratch_bytes if images else 0),
                },
                cache_bytes=caches,
                disk_cache_bytes=self._cache.disk.used_bytes if self._cache.disk else None,
                prefix_queries_total=scheduler.prefix_queries,
                prefix_hits_total=scheduler.prefix_hits,
                prefix_disk_hits_total=scheduler.disk_hits,
                preemptions_total=scheduler.preemptions,
                swap_outs_total=scheduler.swap_outs,
            )

    def _enqueue(self, work: Generation) -> None:
        self._by_sequence[work.sequence] = work
        if self._images and work.sequence.images:
            self._images.add(work.sequence, work.pixels)
        self._scheduler.add(work.sequence)

    def _release(self, work: Generation, poisoned: bool) -> None:
        self._scheduler.remove(work.sequence, poisoned=poisoned)
        del self._by_sequence[work.sequence]
        if self._speculator:
            self._speculator.forget(work)
        if self._images:
            self._images.remove(work.sequence)

    def _encode_images(self, images: ImageEncoder, anyone_streaming: bool) -> float:
        """Spends up to a step's time on the vision tower, as if on a prompt. Gives the seconds that it took."""
        # A step in flight would hold back its tokens meanwhile, and would then seem to have taken that long.
        while self._in_flight and self._awaits_images():
            self._process_outputs()
        with self._lock:
            self._drop_unwanted()
            images.refresh(self._scheduler.running)
            waiting, prompts = self._scheduler.awaiting_images(), self._interactive_prompts()
            others_are_ready = any(not each.awaits_images for each in self._scheduler.backlog() if each.was_admitted)
        if not waiting:
            return 0.0
        is_batch = all(each.caller.priority == "batch" for each in waiting)
        step_s = self._pacer.batch_step_s() if is_batch else self._pacer.step_s(anyone_streaming, prompts)
        started = now()
        try:
            images.encode(waiting, step_s / 2 if others_are_ready else self._pacer.encoding_s(step_s))
        except EncodingError as error:
            with self._lock:
                self._fail(self._by_sequence[error.sequence], error)
        with self._lock:
            images.refresh(self._scheduler.running)
            seconds = now() - started
            self._totals.prefill_seconds += seconds
            self._op_times.add("prefill", "vision_tower", seconds)
        return seconds

    def _awaits_images(self) -> bool:
        return any(each.awaits_images for each in self._scheduler.running)

    def _interactive_prompts(self) -> int:
        return sum(each.caller.priority == "interactive" for each in self._scheduler.backlog())

    def _launch(self, anyone_streaming: bool, spent_s: float) -> bool:
        """Gives whether there was anything to compute. The step has already spent `spent_s` on images."""
        with self._lock:
            self._drop_unwanted()
            budget = self._pacer.budget(anyone_streaming, self._interactive_prompts(), spent_s)
            batch_budget = self._pacer.batch_budget()
            step = self._scheduler.schedule(budget, fills_pipeline=not self._in_flight, batch_budget=batch_budget)
            self._stamp(step)
        self._deliver()
        begun = now()
        prepare_cache(self._runner, self._cache.manager, step)
        if not step.chunks:
            return False

        drafts, sampling = self._propose_drafts(step), SamplingMetadata()
        outputs = [self._add_outputs(chunk, drafts.get(chunk.sequence, []), sampling) for chunk in step.chunks]
        batch = to_batch(self._cache.manager, step, sampling)
        if self._images and self._images.has_images:
            batch.images = self._images.inputs(step)
        launched = now()
        wait = self._overlapping.launch(batch) if self._overlapping else lambda: self._runner.run(batch)
        with self._lock:
            self._scheduler.commit(step)
        self._in_flight.append(in_flight := _InFlightStep(step, batch, outputs, wait, begun, launched))
        for rows in outputs:
            if rows.sampled:
                rows.generation.sequence.awaited += 1
        if self._carries_tokens:
            self._carry_tokens(in_flight)
        return True

    def _stamp(self, step: Step) -> None:
        for sequence in step.sources:
            stamp(sequence.progress, len(step.sources))
        for sequence in step.admitted:
            if sequence.images:  # It may get no chunk until they are encoded.
                stamp(sequence.progress, 1)
        for chunk in step.chunks:
            stamp(chunk.sequence.progress, len(step.chunks))

    def _propose_drafts(self, step: Step) -> dict[Sequence, list[int]]:
        """Gives the speculator's guesses, each cut to what the cache has room for."""
        if not self._speculator:
            return {}
        decoding = [self._by_sequence[chunk.sequence] for chunk in step.chunks if chunk.sequence.is_decoding]
        drafts = {generation.sequence: draft for generation, draft in self._speculator.draft(decoding).items()}
        return {each: draft[: self._room_for_draft(each, len(draft))] for each, draft in drafts.items()}

    def _room_for_draft(self, sequence: Sequence, length: int) -> int:
        with self._lock:
            return self._scheduler.room_for_draft(sequence, length)

    def _add_outputs(self, chunk: Chunk, draft: list[int], sampling: SamplingMetadata) -> _OutputRows:
        generation, first = self._by_sequence[chunk.sequence], len(sampling.rows)
        if positions := chunk.sequence.scored_positions(chunk.num_tokens):
            generation.add_scoring(sampling, positions)
        if chunk.num_tokens == chunk.sequence.pending:
            chunk.draft = generation.add_sampling_rows(sampling, draft)
        middle = first + len(positions)
        return _OutputRows(generation, range(first, middle), range(middle, len(sampling.rows)), chunk.draft)

    def _carry_tokens(self, in_flight: _InFlightStep) -> None:
        """Lets the next step take this one's tokens from the device, if no request needs to see them first."""
        going_on = [rows for rows in in_flight.outputs if rows.sampled and rows.generation.tokens_left > 1]
        in_flight.holds_up_next = any(
            rows.draft
            or rows.generation.sampling_depends_on_tokens
            or (self._speculator and self._speculator.is_promising(rows.generation, len(going_on)))
            for rows in going_on
        )
        if not in_flight.holds_up_next:
            for rows in going_on:
                rows.generation.sequence.add_placeholder(rows.sampled.start)

    def _process_outputs(self) -> None:
        """Waits for the oldest step in flight, and hands its tokens to their requests."""
        in_flight = self._in_flight.popleft()
        samples, step = in_flight.wait(), in_flight.step
        if self._mtp:
            self._mtp.follow([(rows.generation, len(rows.draft)) for rows in in_flight.outputs], in_flight.batch)
        earlier_end, end = self._last_step_end, now()
        self._last_step_end = end
        seconds = end - max(in_flight.begun, earlier_end)
        drafted = sum(len(chunk.draft) for chunk in step.chunks)
        with self._lock:
            self._account_step(step, drafted, seconds)
            accepted = sum(self._take_rows(rows, samples, end) for rows in in_flight.outputs)
        self._deliver()
        if self._speculator and not step.prefill_tokens:
            self._speculator.observe(len(step.chunks), drafted, accepted, end - max(in_flight.launched, earlier_end))
        if self._study:
            prompt_tokens = step.source_tokens + step.prefill_tokens
            self._study.report(len(step.chunks), prompt_tokens, seconds, self._runner.traces())

    def _account_step(self, step: Step, drafted: int, seconds: float) -> None:
        decode_tokens = sum(chunk.num_tokens for chunk in step.chunks) - step.prefill_tokens + drafted
        self._account(step.source_tokens + step.prefill_tokens, decode_tokens, seconds)
        token_s = seconds / (step.source_tokens + step.prefill_tokens + decode_tokens)
        for chunk in step.chunks:
            chunk.sequence.progress.engine_s += token_s * (chunk.num_tokens + len(chunk.draft))
        for sequence in step.sources:
            sequence.progress.engine_s += token_s * len(sequence.source)
        if not step.prefill_tokens:
            cache_bytes = sum(self._cache.bytes_read(chunk.sequence) for chunk in step.chunks)
            self._totals.decode_bytes += self._runner.weight_bytes_read + cache_bytes

    def _take_rows(self, rows: _OutputRows, samples: Samples, time: float) -> int:
        """Gives how many drafted tokens were right."""
        generation, accepted = rows.generation, 0
        if rows.sampled:
            generation.sequence.awaited -= 1
        if generation.sequence not in self._by_sequence:  # It ended while this step was in flight.
            return 0
        try:
            if rows.scored:
                generation.take_scores(samples, rows.scored)
            # Each row but the last was followed by a guess. If the sampled token equals it, the guess is in the cache
            # already and the next row holds the token after it. Otherwise the later rows continue the wrong text.
            for row, guess in zip(rows.sampled, (*rows.draft, None), strict=False):
                output = generation.advance(samples, row)
                self._emit(generation, output, time)
                is_accepted = output.token_ids == (guess,)
                accepted += is_accepted
                if output.finish_reason:
                    break
                generation.sequence.append(output.token_ids[0], is_computed=is_accepted)
                if not is_accepted:
                    break
        except Exception as error:
            self._fail(generation, error)
        if rows.draft:
            self._count_draft(generation, len(rows.draft), accepted)
        return accepted

    def _emit(self, generation: Generation, output: Output, time: float) -> None:
        stamps = generation.progress.timeline.tokens
        self._totals.prompt_tokens += 0 if stamps else generation.progress.prompt_tokens
        if output.token_ids:
            self._totals.generation_tokens += 1
            stamps.append(time)
        if output.finish_reason:
            self._finish(generation, output)
        else:
            self._outbox.append((generation, output))

    def _count_draft(self, generation: Generation, drafted: int, accepted: int) -> None:
        self._totals.drafts += 1
        self._totals.drafted_tokens += drafted
        self._totals.accepted_tokens += accepted
        generation.progress.drafted_tokens += drafted
        generation.progress.accepted_tokens += accepted
