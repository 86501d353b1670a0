"""The gateway's end of the links. It hands each message to the request, the telemetry or the log it is meant for."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokenmill.cluster.link import Invitation, Link
from tokenmill.cluster.messages import (
    AboutTicket,
    Claim,
    Dismiss,
    Leaving,
    Loaded,
    LoadFailed,
    ToGateway,
    ToReplica,
    Want,
    hang_up,
)
from tokenmill.errors import TokenmillError
from tokenmill.telemetry import Telemetry
from tokenmill.telemetry.uplink import Dispatch
from tokenmill.types.observation import ModelInfo

SILENCE_S = 30  # a replica reports its figures every second, so one this quiet is frozen or cut off
FAREWELL_S = 5

logger = logging.getLogger("tokenmill.cluster")


@dataclass(eq=False)
class Peer:
    link: Link[ToReplica, ToGateway]
    name: str | None = None  # None while it loads
    models: list[ModelInfo] = field(default_factory=list)
    leaving: bool = False


@dataclass
class Attempt:
    ticket: int
    peer: Peer | None = None  # None until a replica claims the ticket
    # An error ends the attempt for good, and None says that its replica is lost.
    events: asyncio.Queue[AboutTicket | Exception | None] = field(default_factory=asyncio.Queue)

    def end_if_unclaimed(self, error: Exception | None = None) -> None:
        """After the claim, only the link says how the attempt ends: it may still hold the rest of the reply."""
        if not self.peer:
            self.events.put_nowait(error)


class Switchboard:
    def __init__(self, listener: socket.socket, telemetry: Telemetry) -> None:
        self.invitation = Invitation(*listener.getsockname()[:2])
        self.replicas: dict[str, Peer] = {}  # those that have loaded
        self.load_error: TokenmillError | None = None  # the latest
        self._listener = listener
        self._telemetry = telemetry
        self._attempts: dict[int, Attempt] = {}
        self._peers: dict[Peer, asyncio.Task[None]] = {}
        self._tickets = itertools.count()

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._connect, sock=self._listener)

    async def close(self) -> None:
        """Waits a little for the records of the last requests."""
        self._server.close()
        for peer in self.replicas.values():
            peer.link.send(Dismiss())
        if attendants := [self._peers[peer] for peer in self.replicas.values()]:
            await asyncio.wait(attendants, timeout=FAREWELL_S)

    @contextmanager
    def attempt(self) -> Iterator[Attempt]:
        attempt = Attempt(next(self._tickets))
        self._attempts[attempt.ticket] = attempt
        try:
            yield attempt
        finally:
            del self._attempts[attempt.ticket]
            if attempt.peer:  # which may be waiting for the answer to a claim or a want
                attempt.peer.link.send(hang_up(attempt.ticket))

    def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer(Link(reader, writer))
        self._peers[peer] = asyncio.create_task(self._attend(peer, reader))

    async def _attend(self, peer: Peer, reader: asyncio.StreamReader) -> None:
        try:
            if not await self.invitation.is_shown_by(reader):
                return
            while messages := await peer.link.receive(SILENCE_S if peer.name else None):
                for message in messages:
                    self._deliver(peer, message)
        finally:
            self._drop(peer)
        if peer.name:
            level, fate = (logging.INFO, "has left") if peer.leaving else (logging.WARNING, "is lost")
            logger.log(level, "Replica %s %s; %d remain", peer.name, fate, len(self.replicas))

    def _deliver(self, peer: Peer, message: ToGateway) -> None:
        match message:
            case Dispatch():
                self._telemetry.receive(message)
            case logging.LogRecord():
                logging.getLogger(message.name).handle(message)
            case Loaded():
                peer.name, peer.models = message.replica, message.models
                self.replicas[peer.name] = peer
                logger.info("Replica %s has loaded; there are %d", peer.name, len(self.replicas))
            case LoadFailed():
                self.load_error = message.error
                logger.error("A replica could not load: %s", message.error)
            case Leaving():
                peer.leaving = True
            case _:
                self._deliver_to_attempt(peer, message)

    def _deliver_to_attempt(self, peer: Peer, message: AboutTicket) -> None:
        attempt = self._attempts.get(message.ticket)
        # A ticket may have been offered to several replicas. The first claim wins.
        if attempt and attempt.peer is (None if isinstance(message, Claim) else peer):
            attempt.peer = peer
            attempt.events.put_nowait(message)
        elif isinstance(message, Claim | Want):
            peer.link.send(hang_up(message.ticket))

    def _drop(self, peer: Peer) -> None:
        peer.link.abort()
        del self._peers[peer]
        if peer.name:
            del self.replicas[peer.name]
            self._telemetry.forget(peer.name)
        for attempt in self._attempts.values():
            if attempt.peer is peer:
                attempt.events.put_nowait(None)
