"""Carries all of a replica's requests, figures and log lines over one TCP connection to the gateway.

Ray's own streams cost a remote call per token. Here, all that one engine step yields leaves in a single write. Frames
are pickles, as Ray's are, so the gateway reads none until the replica has shown the secret.
"""

import asyncio
import pickle
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

GREETING_TIMEOUT_S = 30

_LENGTH_BYTES = 8
_Outgoing = TypeVar("_Outgoing")
_Incoming = TypeVar("_Incoming")


@dataclass(frozen=True)
class Invitation:
    """Tells a replica where the gateway listens, and the secret to show there. Ray carries it to the replica."""

    host: str
    port: int
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    async def accept(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection(self.host, self.port)
        writer.write(self.secret)
        return reader, writer

    async def is_shown_by(self, reader: asyncio.StreamReader) -> bool:
        try:
            async with asyncio.timeout(GREETING_TIMEOUT_S):
                return secrets.compare_digest(await reader.readexactly(len(self.secret)), self.secret)
        except (OSError, EOFError):
            return False


class Link(Generic[_Outgoing, _Incoming]):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = reader
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._unsent: list[_Outgoing] = []

    def send(self, message: _Outgoing) -> None:
        """Queues a message without waiting. Messages arrive in order, or not at all once the link is broken."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def send_from_thread(self, message: _Outgoing) -> None:
        self._loop.call_soon_threadsafe(self.send, message)

    async def receive(self, timeout_s: float | None = None) -> Sequence[_Incoming]:
        """Returns the next messages, or none if the other side is gone or has been silent for too long."""
        try:
            async with asyncio.timeout(timeout_s):
                size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                messages: list[_Incoming] = pickle.loads(await self._reader.readexactly(size))
        except (OSError, EOFError):
            return ()
        return messages

    async def close(self) -> None:
        """Waits until what was sent has left."""
        self._flush()
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()

    def abort(self) -> None:
        self._writer.transport.abort()

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if messages and not self._writer.is_closing():
            frame = pickle.dumps(messages)
            self._writer.write(len(frame).to_bytes(_LENGTH_BYTES) + frame)
