"""An event loop on a simulated clock: where a real one would sleep, this one moves its clock ahead."""

import asyncio
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_EVERY = 4096  # Only signals come from outside, so the loop looks for them no more than once in so many turns.


class _SkippingSelector(selectors.SelectSelector):
    def __init__(self) -> None:
        super().__init__()
        self.now_s = 0.0
        self._turns = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        assert timeout is not None, "the simulation waits for something that nothing will bring about"
        self.now_s += timeout
        self._turns += 1
        return [] if self._turns % _POLL_EVERY else super().select(0)


class SimulatedLoop(asyncio.SelectorEventLoop):
    # The loop runs a timer once it is nearer than this, which must not vanish beside a clock of many days.
    _RESOLUTION_S = 1e-7

    def __init__(self) -> None:
        self._skipper = _SkippingSelector()
        super().__init__(self._skipper)
        self._clock_resolution = self._RESOLUTION_S

    def time(self) -> float:
        return self._skipper.now_s


def run_simulated(main: Coroutine[Any, Any, T]) -> T:
    """Does what `asyncio.run` does, without ever waiting."""
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(main)
