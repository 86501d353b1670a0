"""Runs a replica, which claims and answers the requests whose ids it is given, until the gateway dismisses it."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenmill.cluster.link import Link
from tokenmill.cluster.messages import (
    Abort,
    Admitted,
    Claim,
    Dismiss,
    Give,
    Leaving,
    Loaded,
    Open,
    ToGateway,
    ToReplica,
    hang_up,
)
from tokenmill.cluster.replica.tunnel import Tunnel
from tokenmill.config.settings import Settings
from tokenmill.errors import EngineError
from tokenmill.server.app import close_app, create_app
from tokenmill.server.traffic import Traffic
from tokenmill.telemetry.uplink import Uplink

if TYPE_CHECKING:
    from tokenmill.llm.host import ModelHost

GatewayLink = Link[ToGateway, ToReplica]

logger = logging.getLogger("tokenmill.cluster")


class ReplicaService:
    def __init__(
        self, name: str, link: GatewayLink, host: "ModelHost", settings: Settings, on_cut_off: Callable[[], None]
    ) -> None:
        """`on_cut_off` is called if the link breaks, after which the replica is of no use."""
        models = host.models.values()
        self._link = link
        self._app = create_app(host, settings, Uplink(name, models, link.send_from_thread))
        self._traffic: Traffic = self._app.state.traffic
        self._claims: dict[int, asyncio.Future[Tunnel | None]] = {}
        self._tunnels: dict[int, Tunnel] = {}
        self._has_left = False
        self._listening = asyncio.create_task(self._listen(on_cut_off))
        link.send(Loaded(name, [model.info for model in models]))

    async def answer(self, request_id: int) -> None:
        """Claims a request and answers it. The call lasts as long as the request, so Ray knows the replica's load."""
        if request_id in self._claims or request_id in self._tunnels:
            return  # The request was offered again while this replica was slow to claim it.
        if self._has_left:
            return
        claim = self._claims[request_id] = asyncio.get_running_loop().create_future()
        self._link.send(Claim(request_id))
        try:
            if tunnel := await claim:
                await tunnel.run(self._app)
        except Exception:
            logger.exception("A request failed")
        finally:
            self._claims.pop(request_id, None)
            self._tunnels.pop(request_id, None)

    async def close(self) -> None:
        self._listening.cancel()
        await self._leave()

    async def _leave(self) -> None:
        if not self._has_left:
            self._has_left = True
            # No more messages will come for these requests, and Serve would wait for them.
            for request_id in [*self._claims, *self._tunnels]:
                self._obey(hang_up(request_id))
            await asyncio.to_thread(close_app, self._app)  # Closing the app sends the last figures.
            self._link.send(Leaving())
            await self._link.close()

    async def _listen(self, on_cut_off: Callable[[], None]) -> None:
        while messages := await self._link.receive():
            for message in messages:
                if isinstance(message, Dismiss):
                    await self._leave()
                    return
                self._obey(message)
        on_cut_off()

    def _obey(self, message: ToReplica) -> None:
        match message:
            case Open() if message.request_id in self._claims:
                self._traffic.draining |= message.draining
                self._tunnels[message.request_id] = tunnel = Tunnel(self._link, message)
                self._claims.pop(message.request_id).set_result(tunnel)
            case Give() if message.request_id in self._tunnels:
                self._tunnels[message.request_id].give(message.message)
            case Give() if message.request_id in self._claims:
                self._claims.pop(message.request_id).set_result(None)
            case Admitted() if message.request_id in self._tunnels:
                self._tunnels[message.request_id].meter.answers.put_nowait(message.admission)
            case Abort():
                self._traffic.draining = True
                self._traffic.stop_generating()


class LogForwarder(logging.Handler):
    """Puts a replica's log lines into the gateway's log."""

    def __init__(self, replica: str, link: GatewayLink) -> None:
        super().__init__()
        self._replica = replica
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        """Sends the record with its arguments and traceback as text, since those may not survive pickling."""
        changes: dict[str, object] = {"msg": f"Replica {self._replica}: {record.getMessage()}", "args": None}
        if record.exc_info:
            changes["exc_info"] = (EngineError, EngineError(logging.Formatter().formatException(record.exc_info)), None)
        self._link.send_from_thread(logging.makeLogRecord(vars(record) | changes))
