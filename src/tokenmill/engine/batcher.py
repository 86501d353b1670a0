"""A generating model's requests, and the step that advances them: schedule, run, update."""

from tokenmill.config.settings import ModelSettings
from tokenmill.engine.base import BaseBatcher, stamp
from tokenmill.engine.generation import Generation
from tokenmill.ops.backend import BLOCK_TOKENS, KvPool, Stage
from tokenmill.ops.batch import Samples
from tokenmill.runner.steps import run_step
from tokenmill.scheduler import Scheduler, Sequence, Step
from tokenmill.types.observation import EngineSnapshot
from tokenmill.types.timeline import now


class Batcher(BaseBatcher[Generation]):
    def __init__(self, name: str, stage: Stage, pool: KvPool, settings: ModelSettings, kv_bytes_per_token: int) -> None:
        super().__init__(name, stage, settings)
        self._kv_bytes_per_token = kv_bytes_per_token
        self._scheduler = Scheduler(pool.blocks, pool.swap_blocks, settings.max_concurrent)
        self._by_sequence: dict[Sequence, Generation] = {}

    @property
    def is_streaming(self) -> bool:
        return any(sequence.is_decoding for sequence in self._scheduler.running)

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
            self._account_step(step, end - start)
            for row, generation in enumerate(sampling):
                self._advance(generation, samples, row, end)
        self._deliver()
        if self._study:
            self._study.report(
                len(step.chunks), step.source_tokens + step.prefill_tokens, end - start, self._stage.traces()
            )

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
                    "weights": self._stage.weight_bytes,
                    "kv_live": scheduler.pool.num_used * block_bytes,
                    "kv_cached": scheduler.pool.num_idle * block_bytes,
                    "swap": scheduler.swap_pool.num_used * block_bytes,
                    "scratch": self._stage.scratch_bytes,
                },
                prefix_queries_total=scheduler.prefix_queries,
                prefix_hits_total=scheduler.prefix_hits,
                preemptions_total=scheduler.preemptions,
                swap_outs_total=scheduler.swap_outs,
            )

    def _enqueue(self, work: Generation) -> None:
        self._by_sequence[work.sequence] = work
        self._scheduler.add(work.sequence)

    def _release(self, work: Generation, poisoned: bool) -> None:
        self._scheduler.remove(work.sequence, poisoned=poisoned)
        del self._by_sequence[work.sequence]
        work.request.preemptions = work.sequence.preemptions

    def _begin(self, step: Step) -> list[Generation]:
        """Stamp the step's requests, and give those that it will sample a token for."""
        for sequence in step.sources:
            stamp(self._by_sequence[sequence].request, len(step.sources))
        sampling = []
        for sequence, count in step.chunks:
            generation = self._by_sequence[sequence]
            stamp(generation.request, len(step.chunks))
            generation.request.cached_tokens = sequence.cached_tokens
            if count == sequence.pending:
                sampling.append(generation)
        return sampling

    def _account_step(self, step: Step, seconds: float) -> None:
        decode_tokens = sum(count for _, count in step.chunks) - step.prefill_tokens
        self._account(step.source_tokens + step.prefill_tokens, decode_tokens, seconds)
        if not step.prefill_tokens:
            context_tokens = sum(len(sequence.source) + sequence.computed for sequence, _ in step.chunks)
            self._totals.decode_bytes += self._stage.weight_bytes_read + context_tokens * self._kv_bytes_per_token

    def _advance(self, generation: Generation, samples: Samples, row: int, time: float) -> None:
        try:
            output = generation.advance(samples, row)
        except Exception as error:
            self._fail(generation, error)
            return
        stamps = generation.request.timeline.tokens
        self._totals.prompt_tokens += 0 if stamps else generation.request.prompt_tokens
        self._totals.generation_tokens += 1
        stamps.append(time)
        if output.finish_reason:
            self._finish(generation, output)
        else:
            self._outbox.append((generation.request, output))
