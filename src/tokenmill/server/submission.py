"""The engine's requests behind one reply: usually one, but one for each choice with `n` or a list of prompts."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenmill.errors import OverloadedError
from tokenmill.types.request import AnyRequest, FinishReason, Output

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel


class Submission:
    """Hands the engine no more than it runs at once, so that a long list neither fills the queue nor starves others.

    The copies of a prompt wait for its first token, by when they find it in the prefix cache.
    """

    def __init__(self, model: "ServedModel", requests: Sequence[AnyRequest], copies: int) -> None:
        """Each `copies` requests in a row have the same prompt. Raises a RequestError if the first is refused."""
        self.ending: Output | None = None  # the output with which the last choice ended, or any of them failed
        self._model, self._requests, self._copies = model, requests, copies
        self._ready = deque(range(0, len(requests), copies))
        self._unanswered = set(self._ready)
        self._running: set[int] = set()
        self._is_cancelled = False
        self._feed()

    @property
    def finish_reason(self) -> FinishReason:
        return (self.ending and self.ending.finish_reason) or "abort"

    @property
    def is_complete(self) -> bool:
        return self.finish_reason in ("stop", "length")

    def accept(self, outputs: Sequence[Output]) -> list[Output]:
        """Takes note of what has arrived, and gives back what of it precedes any failure."""
        for position, output in enumerate(outputs):
            if output.finish_reason in ("abort", "error"):
                self.ending = output
                self._running.discard(output.index)
                return list(outputs[:position])
            if output.index in self._unanswered:
                self._unanswered.remove(output.index)
                self._ready.extendleft(reversed(range(output.index + 1, output.index + self._copies)))
            if output.finish_reason:
                self._running.remove(output.index)
        if self._ready and not self._is_cancelled:
            self._feed()
        if not self._running:
            self.ending = Output(finish_reason="abort") if self._ready else outputs[-1]
        return list(outputs)

    def cancel(self) -> None:
        self._is_cancelled = True
        for index in self._running:
            self._model.cancel(self._requests[index])

    def _feed(self) -> None:
        while self._ready and len(self._running) < self._model.settings.max_concurrent:
            try:
                self._model.submit(self._requests[self._ready[0]])
            except OverloadedError:
                if self._running:
                    return  # one of them will make room
                raise
            self._running.add(self._ready.popleft())
