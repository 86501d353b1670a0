"""Carries outputs from the engine thread to the event loop.

The loop shares its cores and the GIL with the engine, so a whole step's outputs cost one wake-up, not one each.
"""

import asyncio
from collections import deque

from tokenmill.llm.base_request import Arrival


class Relay:
    def __init__(self) -> None:
        self._pending: deque[tuple[Inbox, Arrival]] = deque()
        self._wake_up_due = False

    def post(self, inbox: "Inbox", arrival: Arrival) -> None:
        self._pending.append((inbox, arrival))
        if not self._wake_up_due:
            self._wake_up_due = True
            inbox.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._wake_up_due = False  # This comes first, so that an output posted meanwhile is never stranded.
        while self._pending:
            inbox, arrival = self._pending.popleft()
            inbox.deliver(arrival)


class Inbox:
    """Holds one request's outputs. They pile up here, never in the engine's way, while its client reads slowly."""

    def __init__(self, relay: Relay) -> None:
        self.loop = asyncio.get_running_loop()
        self._relay = relay
        self._arrivals: list[Arrival] = []
        self._ready = asyncio.Event()
        self._only_at_end = False
        self._alarm: asyncio.TimerHandle | None = None
        self.has_rung = False

    def set_alarm(self, delay_s: float) -> None:
        """After this long, `has_rung` is set and `take` returns even if nothing has arrived."""
        self.has_rung = False
        self._alarm = self.loop.call_later(delay_s, self._ring)

    def cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None

    def _ring(self) -> None:
        self.has_rung = True
        self._ready.set()

    def post(self, arrival: Arrival) -> None:
        """The engine thread calls this."""
        self._relay.post(self, arrival)

    def deliver(self, arrival: Arrival) -> None:
        self._arrivals.append(arrival)
        _, output = arrival
        if output.finish_reason or not self._only_at_end:
            self._ready.set()

    async def take(self) -> list[Arrival]:
        """Waits for an output, and gives all that have arrived."""
        await self._ready.wait()
        self._ready.clear()
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    async def take_all(self) -> list[Arrival]:
        """Waits for the last output of a request with one choice, without being woken for the others."""
        self._only_at_end = True
        arrivals = await self.take()
        _, last = arrivals[-1]
        return arrivals if last.finish_reason else arrivals + await self.take()
