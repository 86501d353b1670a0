"""An encoder-only model's requests. Each is a list of inputs, and a step encodes whole inputs of several."""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.settings import ModelSettings
from tokenmill.engine.base import BaseBatcher, Work, not_finite, stamp
from tokenmill.ops.backend import ModelRunner
from tokenmill.runner.steps import run_encoder
from tokenmill.scheduler.shares import Shares
from tokenmill.types.caller import ANYONE, PRIORITIES, Caller, Priority
from tokenmill.types.observation import EngineSnapshot
from tokenmill.types.request import EncoderInput, EncoderTask, Output, Progress
from tokenmill.types.timeline import Timeline, now

T = TypeVar("T")


class EncoderWork(Work, Generic[T]):
    """It gets a single output, by when `results` has an entry for each of the task's inputs."""

    def __init__(
        self,
        task: EncoderTask[T],
        on_output: Callable[[Output], None],
        timeline: Timeline | None = None,
        caller: Caller = ANYONE,
    ) -> None:
        prompt_tokens = sum(len(each.token_ids) for each in task.inputs)
        super().__init__(
            on_output, Progress(prompt_tokens=prompt_tokens, timeline=timeline or Timeline()), caller, object()
        )
        self.task = task
        self.results: list[T] = []
        self.taken = 0  # This many inputs have had a place in a step.


_Step = list[tuple[EncoderWork[Any], EncoderInput]]


class EncoderBatcher(BaseBatcher[EncoderWork[Any]]):
    def __init__(self, name: str, runner: ModelRunner, settings: ModelSettings) -> None:
        super().__init__(name, runner, settings)
        self._shares = Shares()
        # Each caller has its requests that have inputs left. The one whose turn it is comes first.
        self._queues: dict[Priority, dict[str, deque[EncoderWork[Any]]]] = {priority: {} for priority in PRIORITIES}

    def step(self, anyone_streaming: bool) -> None:
        with self._lock:
            self._drop_unwanted()
            step = self._schedule(self._pacer.budget(anyone_streaming))
        self._deliver()
        if not step:
            return

        start = now()
        outputs = run_encoder(self._runner, [each for _, each in step])
        seconds, num_tokens = now() - start, sum(len(each.token_ids) for _, each in step)

        with self._lock:
            self._account(num_tokens, 0, seconds)
            for (work, each), rows in zip(step, outputs, strict=True):
                work.progress.engine_s += seconds * len(each.token_ids) / num_tokens
                if work in self._accepted:  # It is gone if an earlier input of it has failed.
                    self._advance(work, rows)
        self._deliver()
        if self._study:
            self._study.report(len(step), num_tokens, seconds, self._runner.traces())

    def snapshot(self) -> EngineSnapshot:
        memory = {"weights": self._runner.weight_bytes, "scratch": self._runner.scratch_bytes}
        with self._lock:
            running = sum(work.taken > 0 for work in self._accepted)
            return self._with_totals(
                running=running,
                waiting=len(self._accepted) - running,
                memory_bytes=dict.fromkeys(("kv_live", "kv_cached", "swap"), 0) | memory,
            )

    def _enqueue(self, work: EncoderWork[Any]) -> None:
        queues = self._queues[work.caller.priority]
        if work.caller.name not in queues:
            self._shares.start_waiting(work.caller, queues)
        queues.setdefault(work.caller.name, deque()).append(work)

    def _release(self, work: EncoderWork[Any], poisoned: bool) -> None:
        if work.taken < len(work.task.inputs):
            self._dequeue(work)

    def _dequeue(self, work: EncoderWork[Any]) -> None:
        queues = self._queues[work.caller.priority]
        queues[work.caller.name].remove(work)
        if not queues[work.caller.name]:
            del queues[work.caller.name]

    def _take_input(self, work: EncoderWork[Any]) -> None:
        """The first `max_concurrent` requests of a caller take turns."""
        self._shares.charge(work.caller, len(work.task.inputs[work.taken].token_ids))
        work.taken += 1
        if work.taken < len(work.task.inputs):
            queue = self._queues[work.caller.priority][work.caller.name]
            queue.insert(self._settings.max_concurrent - 1, queue.popleft())
        else:
            self._dequeue(work)

    def _schedule(self, budget: int) -> _Step:
        """A step serves one priority. Its requests take turns input by input, so that no query waits for a corpus.

        An input that is longer than the whole budget gets a step to itself.
        """
        priority: Priority = next((each for each in self._shares.batch.order if self._queues[each]), "interactive")
        if priority == "batch":
            budget = min(budget, self._pacer.batch_budget())
        step: _Step = []
        while queues := self._queues[priority].values():
            work = min((queue[0] for queue in queues), key=lambda each: self._shares.served(each.caller))
            next_input = work.task.inputs[work.taken]
            budget -= len(next_input.token_ids)
            if step and budget < 0:
                break
            step.append((work, next_input))
            self._take_input(work)
        self._shares.end_step(has_batch_work=bool(self._queues["batch"]), is_batch_held_back=True)
        in_step = {work for work, _ in step}
        for work in in_step:
            stamp(work.progress, len(in_step))
        return step

    def _advance(self, work: EncoderWork[Any], rows: NDArray[np.float32]) -> None:
        try:
            if not np.isfinite(rows).all():
                raise not_finite("values")
            work.results.append(work.task.read(rows))
        except Exception as error:
            self._fail(work, error)
            return
        if len(work.results) == len(work.task.inputs):
            self._totals.prompt_tokens += work.progress.prompt_tokens
            self._finish(work, Output(finish_reason="stop"))
