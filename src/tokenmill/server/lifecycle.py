"""Runs the app until a signal or the engine's death, and then winds it down."""

import logging
import math
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from starlette.applications import Starlette

from tokenmill.config.settings import Settings
from tokenmill.errors import EngineError
from tokenmill.server.app import create_app
from tokenmill.server.listener import BACKLOG
from tokenmill.server.traffic import Traffic

if TYPE_CHECKING:
    from tokenmill.llm.host import ModelHost

logger = logging.getLogger("tokenmill.server")

_KEEP_ALIVE_S = 75  # longer than clients and load balancers keep theirs, so we never close one that is being reused
_LAST_WORDS_S = 2  # for telling the clients of aborted answers why


def run_server(host: "ModelHost", settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Returns after a graceful shutdown. Raises EngineError if the engine died."""
    app = create_app(host, settings)
    try:
        server = _Server(app, on_ready)
        server.run([listener])
    finally:
        app.state.traffic.workers.shutdown(wait=False, cancel_futures=True)
        app.state.telemetry.close()
    if host.has_failed:
        raise EngineError(host.health())


class _Server(uvicorn.Server):
    """Uvicorn closes the port at a signal. This keeps it open while answers finish, to say 503 to newcomers."""

    def __init__(self, app: Starlette, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_LAST_WORDS_S,
        )
        super().__init__(config)
        self._host: ModelHost = app.state.host
        self._traffic: Traffic = app.state.traffic
        self._grace_s: float = app.state.settings.server.shutdown_timeout_s
        self._on_ready = on_ready
        self._deadline = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the wait."""
        self._deadline = time.monotonic() + (self._grace_s if self._deadline == math.inf else 0)
        self._traffic.draining = True

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        drained = self._traffic.draining and not self._traffic.in_flight
        return drained or self._host.has_failed or time.monotonic() >= self._deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down, with %d requests unfinished", len(self._traffic.in_flight))
        self._traffic.draining = True
        self._traffic.stop_generating()
        await super().shutdown(sockets)
