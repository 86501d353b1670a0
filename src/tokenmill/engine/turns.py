"""Which model gets the engine's next step."""

from collections.abc import Iterator
from typing import Any

from tokenmill.engine.base import BaseBatcher
from tokenmill.scheduler.shares import BatchShare

_BATCH_CREDIT_S = 0.1


class Turns:
    """Busy models get equal time, except that those with only batch work get its minimum share beside the others."""

    def __init__(self) -> None:
        self._seconds_used: dict[BaseBatcher[Any], float] = {}
        self._batch = BatchShare(_BATCH_CREDIT_S)
        self._is_contested = self._is_batch_turn = False

    def __iter__(self) -> Iterator[BaseBatcher[Any]]:
        return iter(self._seconds_used)

    def add(self, batcher: BaseBatcher[Any]) -> None:
        self._seconds_used[batcher] = 0.0

    def remove(self, batcher: BaseBatcher[Any]) -> None:
        self._seconds_used.pop(batcher, None)

    def choose(self, ready: list[BaseBatcher[Any]]) -> BaseBatcher[Any]:
        interactive = [batcher for batcher in ready if batcher.has_interactive_work]
        batch = [batcher for batcher in ready if batcher not in interactive]
        self._is_contested = bool(interactive and batch)
        self._is_batch_turn = not interactive or (self._is_contested and self._batch.is_due)
        if not batch:
            self._batch.forget()
        used, rivals = self._seconds_used, batch if self._is_batch_turn else interactive
        chosen = min(rivals, key=used.__getitem__)
        # Each figure says how far a model is ahead of the least served of its rivals. An idle one saves up no credit.
        start = used[chosen]
        for batcher in used:
            if batcher in rivals:
                used[batcher] -= start
            elif batcher not in ready:
                used[batcher] = max(0.0, used[batcher] - start)
        return chosen

    def charge(self, batcher: BaseBatcher[Any], seconds: float) -> None:
        """The model that was chosen last has had its step."""
        self._seconds_used[batcher] += seconds
        interactive_s, batch_s = (0.0, seconds) if self._is_batch_turn else (seconds, 0.0)
        self._batch.record(interactive_s, batch_s, is_held_back=self._is_contested)
