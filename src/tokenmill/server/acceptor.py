"""Takes connections from the listening socket, but never more than the limit on open files has room for.

An event loop's own server accepts a whole burst before any of it can be refused, and so runs out of descriptors.
asyncio then logs a traceback for each attempt, uvloop resets the connections, and no database or log can be opened.
Here, the part of a burst that does not fit waits in the kernel's backlog until the refusals before it are done.
"""

import asyncio
import logging
import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from tokenmill.server.connection import HEAD_TIMEOUT_S, Connection
from tokenmill.server.listener import Room

logger = logging.getLogger("tokenmill.server")

# While the room for refusals is filling up, each holds its place only briefly, so that the backlog keeps moving.
_CROWDED_LINGER_S = 0.1
_CROWDED_SILENCE_S = 1  # A client gets this long to begin its TLS handshake, without which no refusal can be sent.

_ALWAYS_ADMITTED = 8  # This many connections get in, however many descriptors other files have taken.
_RETRY_S = 0.1
_REPEAT_WARNING_S = 60


class Acceptor:
    """Accepts from the moment it is made, on the running event loop."""

    def __init__(
        self, listener: socket.socket, room: Room, tls: ssl.SSLContext | None, new_connection: Callable[[], Connection]
    ) -> None:
        self._listener = listener
        self._room = room
        self.tls = tls  # A renewed certificate is put here, and applies to the connections that follow.
        self._new_connection = new_connection
        self._loop = asyncio.get_running_loop()
        self._clients: set[asyncio.Task[None]] = set()  # Each open socket has one, whether it is served or refused.
        self._warned_at: dict[str, float] = {}
        self._is_accepting = self._is_closed = False
        listener.setblocking(False)
        self._resume()

    def close(self) -> None:
        """Stops accepting. The connections that are open stay open."""
        self._is_closed = True
        self._pause()

    def _accept(self) -> None:
        while len(self._clients) < self._room.connections + self._room.refusals:
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # The whole system may be out of descriptors, for example.
                self._warn(f"Cannot accept connections: {error.strerror}. New clients wait until that passes.")
                self._loop.call_later(_RETRY_S, self._resume)
                break
            task = self._loop.create_task(self._attend(client, len(self._clients)))
            self._clients.add(task)
            task.add_done_callback(self._release)
        self._pause()

    async def _attend(self, client: socket.socket, num_before: int) -> None:
        """Lasts as long as the socket is open. `num_before` sockets were open when it was accepted."""
        room, connection = self._room, self._new_connection()
        # The system hands out the lowest free descriptor, so a high one shows that other files have taken more than
        # was planned for them. Connections then give way.
        fits = client.fileno() < room.first_reserved_descriptor
        connection.admits = lambda num_open: self._admits(num_open, fits)
        if num_before >= room.connections + room.refusals // 2 or not fits:
            connection.linger_s = _CROWDED_LINGER_S
        if self.tls and num_before >= room.connections and not await self._speaks_soon(client):
            client.close()
            return
        handshake_s = HEAD_TIMEOUT_S if self.tls else None
        with suppress(OSError):  # A handshake that fails closes the socket, and is the client's business.
            await self._loop.connect_accepted_socket(
                lambda: connection, client, ssl=self.tls, ssl_handshake_timeout=handshake_s
            )
            await connection.lost.wait()

    async def _speaks_soon(self, client: socket.socket) -> bool:
        has_spoken = asyncio.Event()
        self._loop.add_reader(client, has_spoken.set)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(has_spoken.wait(), _CROWDED_SILENCE_S)
        finally:
            self._loop.remove_reader(client)
        return has_spoken.is_set()

    def _admits(self, num_open: int, fits: bool) -> bool:
        if num_open < self._room.connections and (fits or num_open < _ALWAYS_ADMITTED):
            return True
        self._warn("Refusing connections with 503, because too many are open. See --max-connections and ulimit -n.")
        return False

    def _release(self, task: asyncio.Task[None]) -> None:
        self._clients.remove(task)
        self._resume()

    def _pause(self) -> None:
        if self._is_accepting:
            self._is_accepting = False
            self._loop.remove_reader(self._listener)

    def _resume(self) -> None:
        if not (self._is_accepting or self._is_closed):
            self._is_accepting = True
            self._loop.add_reader(self._listener, self._accept)

    def _warn(self, message: str) -> None:
        if self._loop.time() - self._warned_at.get(message, -math.inf) >= _REPEAT_WARNING_S:
            self._warned_at[message] = self._loop.time()
            logger.warning(message)
