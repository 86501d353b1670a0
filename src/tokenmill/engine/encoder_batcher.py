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
from tokenmill.types.caller import ANYONE, Caller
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
        super().__init__(on_output, Progress(prompt_tokens=prompt_tokens, timeline=timeline or Timeline()), caller)
        self.task = task
        self.results: list[T] = []
        self.taken = 0  # This many inputs have had a place in a step.


_Step = list[tuple[EncoderWork[Any], EncoderInput]]


class EncoderBatcher(BaseBatcher[EncoderWork[Any]]):
    def __init__(self, name: str, runner: ModelRunner, settings: ModelSettings) -> None:
        super().__init__(name, runner, settings)
        self._waiting: deque[EncoderWork[Any]] = deque()
        self._running: deque[EncoderWork[Any]] = deque()  # The one whose turn it is comes first.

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
            return self._with_totals(
                running=len(self._running),
                waiting=len(self._waiting),
                memory_bytes=dict.fromkeys(("kv_live", "kv_cached", "swap"), 0) | memory,
            )

    def _enqueue(self, work: EncoderWork[Any]) -> None:
        self._waiting.append(work)

    def _release(self, work: EncoderWork[Any], poisoned: bool) -> None:
        (self._running if work in self._running else self._waiting).remove(work)

    def _schedule(self, budget: int) -> _Step:
        """Requests take turns input by input, so that a query does not wait for a corpus.

        An input that is longer than the whole budget gets a step to itself.
        """
        while self._waiting and len(self._running) < self._settings.max_concurrent:
            self._running.append(self._waiting.popleft())
        step: _Step = []
        exhausted: deque[EncoderWork[Any]] = deque()
        while self._running:
            work = self._running[0]
            inputs = work.task.inputs
            budget -= len(inputs[work.taken].token_ids)
            if step and budget < 0:
                break
            step.append((work, inputs[work.taken]))
            work.taken += 1
            (self._running if work.taken < len(inputs) else exhausted).append(self._running.popleft())
        self._running += exhausted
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
