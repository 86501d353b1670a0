"""The engine thread. It is also worker 0 of the kernels' thread pool."""

import logging
import threading
from collections.abc import Iterable, Sequence
from queue import SimpleQueue
from typing import Any

from tokenmill.engine.base import BaseBatcher
from tokenmill.types.timeline import now

_log = logging.getLogger("tokenmill.engine")

STALL_S = 60.0  # Steps are paced to take seconds at most, so one this long is stuck.


class Engine:
    """Gives the next step to the model that has had the least time, so that busy models get equal shares."""

    def __init__(self, batchers: Sequence[BaseBatcher[Any]]) -> None:
        self._seconds_used = dict.fromkeys(batchers, 0.0)
        self._newcomers: SimpleQueue[BaseBatcher[Any]] = SimpleQueue()
        self._stopped = False
        self._news = threading.Event()
        self._closing = False
        self._fault: str | None = None
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    def add(self, batcher: BaseBatcher[Any]) -> None:
        """Takes on a model that is loaded while the engine runs."""
        self._newcomers.put(batcher)
        if self._stopped:
            batcher.shut_down(self._fault)

    def wake(self) -> None:
        self._news.set()

    def health(self) -> str | None:
        """Says what is wrong, or gives None if the engine is well, whether it is full or idle."""
        started = self._step_started
        if started is not None and now() - started > STALL_S:
            return f"Requests are pending and the engine has made no progress for {now() - started:.0f} s."
        return self._fault

    @property
    def has_failed(self) -> bool:
        return self._fault is not None

    def close(self) -> None:
        self._closing = True
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(STALL_S)

    def _run(self) -> None:
        try:
            while not self._closing:
                self._news.clear()  # This comes before looking, so that work which arrives afterwards still wakes us.
                busy, time = [batcher for batcher in self._batchers() if batcher.has_work], now()
                if ready := [batcher for batcher in busy if batcher.rests_until <= time]:
                    self._take_turn(ready)
                elif not self._closing:
                    self._news.wait(min((batcher.rests_until - time for batcher in busy), default=None))
        except Exception as error:
            _log.exception("The engine has stopped.")
            self._fault = f"The engine has stopped ({type(error).__name__}); its log has the details."
        finally:
            self._step_started, self._stopped = None, True
            for batcher in self._batchers():
                batcher.shut_down(self._fault)

    def _batchers(self) -> Iterable[BaseBatcher[Any]]:
        while not self._newcomers.empty():
            self._seconds_used[self._newcomers.get()] = min(self._seconds_used.values(), default=0.0)
        return self._seconds_used

    def _take_turn(self, busy: list[BaseBatcher[Any]]) -> None:
        used = self._seconds_used
        chosen = min(busy, key=used.__getitem__)
        for batcher in used:  # An idle model saves up no credit.
            used[batcher] = max(used[batcher], used[chosen])
        self._step_started = start = now()
        chosen.step(anyone_streaming=any(batcher.is_streaming for batcher in busy))
        self._step_started = None
        used[chosen] += now() - start
