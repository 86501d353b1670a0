"""Carries outputs from the engine thread to the event loop.

The loop shares its cores and the GIL with the engine, so a whole step's outputs cost one wake-up, not one each.
"""

import asyncio
from collections import deque

from tokenmill.types.request import Output


class Relay:
    def __init__(self) -> None:
        self._pending: deque[tuple[Inbox, Output]] = deque()
        self._wake_up_due = False

    def post(self, inbox: "Inbox", output: Output) -> None:
        self._pending.append((inbox, output))
        if not self._wake_up_due:
            self._wake_up_due = True
            inbox.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._wake_up_due = False  # cleared first, so that an output posted meanwhile is never stranded
        while self._pending:
            inbox, output = self._pending.popleft()
            inbox.deliver(output)


class Inbox:
    """One request's outputs. They pile up here, never in the engine's way, while its client reads slowly."""

    def __init__(self, relay: Relay) -> None:
        self.loop = asyncio.get_running_loop()
        self._relay = relay
        self._outputs: list[Output] = []
        self._ready = asyncio.Event()
        self._only_at_end = False

    def post(self, output: Output) -> None:
        """Called by the engine thread."""
        self._relay.post(self, output)

    def deliver(self, output: Output) -> None:
        self._outputs.append(output)
        if output.finish_reason or not self._only_at_end:
            self._ready.set()

    async def take(self) -> list[Output]:
        """Everything that has arrived: at least one output."""
        await self._ready.wait()
        self._ready.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    async def take_all(self) -> list[Output]:
        """Everything up to the last output."""
        self._only_at_end = True
        outputs = await self.take()
        return outputs if outputs[-1].finish_reason else outputs + await self.take()
