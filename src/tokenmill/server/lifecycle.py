"""Runs the app until a signal or the engine's death, and then winds it down."""

import logging
import math
import signal
import socket
import ssl
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from tokenmill.config.settings import ServerSettings, Settings
from tokenmill.errors import EngineError
from tokenmill.server.acceptor import Acceptor
from tokenmill.server.app import close_app, create_app
from tokenmill.server.connection import MAX_HEAD_BYTES, Connection
from tokenmill.server.cors import CrossOrigin
from tokenmill.server.internals import Uses, require_uses
from tokenmill.server.listener import make_room_for, tls_context
from tokenmill.server.reload import Reloader, Reread
from tokenmill.server.traffic import Traffic

if TYPE_CHECKING:
    from tokenmill.llm.host import ModelHost

logger = logging.getLogger("tokenmill.server")

FAULT_NOTICE_S = 5.0  # For this long /health tells monitors of a fatal fault, before the exit that brings a restart.

_KEEP_ALIVE_S = 75  # Clients and load balancers wait less, so we never close a connection that is being reused.
_LAST_WORDS_S = 2  # This is the time for telling the clients of aborted answers why.

_H11 = "uvicorn.protocols.http.h11_impl"
# This lists what `Connection` and `_Server` override, read or set, under the function of uvicorn's that relies on it.
UVICORN_USES: Uses = {
    f"{_H11}:H11Protocol.connection_made": ["connections", "transport", "scheme"],
    f"{_H11}:H11Protocol.handle_events": ["_should_upgrade", "send_400_response", "conn", "cycle", "loop"],
    f"{_H11}:RequestResponseCycle.receive": ["disconnected", "message_event", "response_complete"],
    "uvicorn:Server._serve": ["startup", "shutdown"],
    "uvicorn:Server.main_loop": ["on_tick"],
    "uvicorn:Server.capture_signals": ["handle_exit"],
    "uvicorn:Server.shutdown": ["server_state", "connections"],
}


def run_server(
    host: "ModelHost",
    settings: Settings,
    listener: socket.socket,
    on_ready: Callable[[], None],
    reread: Reread | None = None,
) -> None:
    """Returns after a graceful shutdown. Raises EngineError if the engine died."""
    app = create_app(host, settings, reread=reread)
    traffic, reloader = app.state.traffic, app.state.reloader
    try:
        serve_until_stopped(app, traffic, settings.server, listener, on_ready, lambda: host.has_failed, None, reloader)
    finally:
        close_app(app)
    if host.has_failed:
        raise EngineError(host.health())


def serve_until_stopped(
    app: ASGIApp,
    traffic: Traffic,
    settings: ServerSettings,
    listener: socket.socket,
    on_ready: Callable[[], None],
    has_failed: Callable[[], bool],
    on_stopped: Callable[[], Awaitable[None]] | None = None,
    reloader: Reloader | None = None,
) -> None:
    """Returns once a signal has come and `traffic` has drained, or shortly after `has_failed`.

    `on_stopped` is the last thing that the event loop runs. SIGHUP starts the `reloader`.
    """
    require_uses("uvicorn", UVICORN_USES, ".")
    _Server(app, settings, listener, traffic, on_ready, has_failed, on_stopped, reloader).run([listener])


def _config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=Connection,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_LAST_WORDS_S,
    )


class _Server(uvicorn.Server):
    """Uvicorn closes the port at a signal. This keeps it open while answers finish, to say 503 to newcomers."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        listener: socket.socket,
        traffic: Traffic,
        on_ready: Callable[[], None],
        has_failed: Callable[[], bool],
        on_stopped: Callable[[], Awaitable[None]] | None,
        reloader: Reloader | None,
    ) -> None:
        self._cross_origin = CrossOrigin(app, settings.cors_origins)
        super().__init__(_config(self._cross_origin))
        self._reloader = reloader
        self._room = make_room_for(settings.max_connections)
        if self._room.connections < settings.max_connections:
            message = "The limit on open files allows only %d connections. Raise it with ulimit -n."
            logger.warning(message, self._room.connections)
        self._listener = listener
        self._tls = tls_context(settings)
        self._traffic = traffic
        self._grace_s = settings.shutdown_timeout_s
        self._has_failed = has_failed
        self._on_stopped = on_stopped
        self._on_ready = on_ready
        self._deadline = math.inf
        self._signalled = self._is_reload_due = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # Uvicorn gets no socket to accept from, since the acceptor does that.
        new_connection = partial(Connection, self.config, self.server_state)
        self._acceptor = Acceptor(self._listener, self._room, self._tls, new_connection)
        if self._reloader:
            self._follow(self._reloader)
        self._on_ready()

    def _follow(self, reloader: Reloader) -> None:
        reloader.followers.append(self._take_up)
        if reloader.reread and threading.current_thread() is threading.main_thread():
            # Unlike the loop's own handlers, this one stays in place while the process winds down.
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_is_reload_due", True))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    def _take_up(self, settings: ServerSettings, tls: ssl.SSLContext | None) -> None:
        self._acceptor.tls = tls
        self._cross_origin.allow(settings.cors_origins)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the wait."""
        is_waiting = self._deadline < math.inf
        self._deadline = time.monotonic() + (0 if is_waiting else self._grace_s)
        self._signalled = True
        self._traffic.draining = True

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        if self._reloader and self._is_reload_due:
            self._is_reload_due = False
            self._reloader.start()
        if self._has_failed():
            self._traffic.draining = True
            self._deadline = min(self._deadline, time.monotonic() + min(self._grace_s, FAULT_NOTICE_S))
        return (self._signalled and not self._traffic.in_flight) or time.monotonic() >= self._deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down, with %d requests unfinished", len(self._traffic.in_flight))
        self._traffic.draining = True
        self._traffic.stop_generating()
        self._acceptor.close()
        await super().shutdown(sockets)
        if self._on_stopped:
            await self._on_stopped()
