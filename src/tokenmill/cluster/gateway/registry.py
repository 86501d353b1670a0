"""Keeps track of the linked replicas, and hands each of their messages to its request, the telemetry or the log."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokenmill.cluster.link import Invitation, Link
from tokenmill.cluster.messages import (
    AboutRequest,
    Admit,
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

SILENCE_S = 30  # A replica reports its figures every second, so one that is silent for this long is frozen or cut off.
FAREWELL_S = 5

logger = logging.getLogger("tokenmill.cluster")


@dataclass(eq=False)
class Peer:
    """Stands for one replica in the gateway, from the moment that it connects."""

    link: Link[ToReplica, ToGateway]
    name: str | None = None  # The name is None while the replica loads its models.
    models: list[ModelInfo] = field(default_factory=list)
    leaving: bool = False


@dataclass
class Attempt:
    """Follows one attempt to have a replica answer a request."""

    request_id: int
    peer: Peer | None = None  # This is None until a replica claims the request.
    # An error ends the attempt for good, and None says that its replica is lost.
    events: asyncio.Queue[AboutRequest | Exception | None] = field(default_factory=asyncio.Queue)

    def end_if_unclaimed(self, error: Exception | None = None) -> None:
        """Ends the attempt with this error, or as lost, unless a replica has claimed it.

        After a claim only the link may end the attempt, because it may still hold the rest of the reply.
        """
        if not self.peer:
            self.events.put_nowait(error)


class ReplicaRegistry:
    def __init__(self, listener: socket.socket, telemetry: Telemetry) -> None:
        self.invitation = Invitation(*listener.getsockname()[:2])
        self.replicas: dict[str, Peer] = {}  # Only replicas that have loaded their models are listed.
        self.load_error: TokenmillError | None = None  # Of several such errors, the latest is kept.
        self._listener = listener
        self._telemetry = telemetry
        self._attempts: dict[int, Attempt] = {}
        self._peers: dict[Peer, asyncio.Task[None]] = {}
        self._request_ids = itertools.count()

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._connect, sock=self._listener)

    async def close(self) -> None:
        """Dismisses the replicas, and waits a little for the records of their last requests."""
        self._server.close()
        for peer in self.replicas.values():
            peer.link.send(Dismiss())
        if attendants := [self._peers[peer] for peer in self.replicas.values()]:
            await asyncio.wait(attendants, timeout=FAREWELL_S)

    @contextmanager
    def attempt(self) -> Iterator[Attempt]:
        attempt = Attempt(next(self._request_ids))
        self._attempts[attempt.request_id] = attempt
        try:
            yield attempt
        finally:
            del self._attempts[attempt.request_id]
            if attempt.peer:  # The replica may be waiting for the answer to a `Claim`, a `Want` or an `Admit`.
                attempt.peer.link.send(hang_up(attempt.request_id))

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

    def _deliver_to_attempt(self, peer: Peer, message: AboutRequest) -> None:
        attempt = self._attempts.get(message.request_id)
        # A request may have been offered to several replicas. The first claim wins, and only its sender is heard.
        required_owner = None if isinstance(message, Claim) else peer
        if attempt and attempt.peer is required_owner:
            attempt.peer = peer
            attempt.events.put_nowait(message)
        elif isinstance(message, Claim | Want | Admit):
            peer.link.send(hang_up(message.request_id))

    def _drop(self, peer: Peer) -> None:
        peer.link.abort()
        del self._peers[peer]
        if peer.name:
            del self.replicas[peer.name]
            self._telemetry.forget(peer.name)
        for attempt in self._attempts.values():
            if attempt.peer is peer:
                attempt.events.put_nowait(None)
