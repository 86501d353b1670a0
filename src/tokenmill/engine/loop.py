"""The engine thread. It is also worker 0 of the kernels' thread pool."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from tokenmill.engine.base import BaseBatcher
from tokenmill.engine.turns import Turns
from tokenmill.types.timeline import now

_log = logging.getLogger("tokenmill.engine")

STALL_S = 60.0  # Steps are paced to take seconds at most, so one this long is stuck.


class Engine:
    """Steps the models that have work, one at a time."""

    def __init__(self, batchers: Sequence[BaseBatcher[Any]]) -> None:
        self._turns = Turns()
        self._models_changed = threading.Condition()  # It guards the next three.
        self._joining = list(batchers)
        self._leaving: list[BaseBatcher[Any]] = []
        self._stopped = False
        self._news = threading.Event()
        self._closing = False
        self._fault: str | None = None
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    def add(self, batcher: BaseBatcher[Any]) -> None:
        """Takes on a model that is loaded while the engine runs."""
        with self._models_changed:
            if not self._stopped:
                self._joining.append(batcher)
                return
        batcher.shut_down(self._fault)

    def remove(self, batcher: BaseBatcher[Any]) -> None:
        """Waits until a model has no work and the engine has let go of it. The caller then shuts it down."""
        with self._models_changed:
            self._leaving.append(batcher)
            self.wake()
            self._models_changed.wait_for(lambda: self._stopped or batcher not in self._leaving)
            if self._stopped and batcher in self._leaving:
                self._leaving.remove(batcher)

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
                self._update_models()
                if not (self._take_turn() or self._closing):
                    self._news.wait(self._rest_s())
        except Exception as error:
            _log.exception("The engine has stopped.")
            self._fault = f"The engine has stopped ({type(error).__name__}); its log has the details."
        finally:
            self._step_started = None
            with self._models_changed:
                self._stopped = True
                self._models_changed.notify_all()
                for batcher in (*self._turns, *self._joining):
                    batcher.shut_down(self._fault)

    def _update_models(self) -> None:
        if not (self._joining or self._leaving):
            return
        with self._models_changed:
            while self._joining:
                self._turns.add(self._joining.pop(0))
            # No variable names a leaving model, since its memory must be free to go as soon as the waiter wakes.
            for index in reversed(range(len(self._leaving))):
                if not self._leaving[index].has_work:
                    self._turns.remove(self._leaving.pop(index))
            self._models_changed.notify_all()

    def _take_turn(self) -> bool:
        """Gives whether any model had something to compute."""
        busy, time = [batcher for batcher in self._turns if batcher.has_work], now()
        ready = [batcher for batcher in busy if batcher.rests_until <= time]
        if not ready:
            return False
        chosen = self._turns.choose(ready)
        self._step_started = start = now()
        chosen.step(anyone_streaming=any(batcher.is_streaming for batcher in busy))
        self._step_started = None
        self._turns.charge(chosen, now() - start)
        return True

    def _rest_s(self) -> float | None:
        """A model may have run out of work on another thread, as with the disk's, so a leaving one is checked again."""
        time = now()
        rests = [batcher.rests_until - time for batcher in self._turns if batcher.has_work]
        return min(rests, default=0.0 if self._leaving else None)
