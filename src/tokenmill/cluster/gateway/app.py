"""Decides who answers a request: the gateway for health and figures, a replica for everything else."""

import socket

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tokenmill.cluster.gateway.forwarding import Forwarding, Offer
from tokenmill.cluster.gateway.registry import ReplicaRegistry
from tokenmill.cluster.sizing import shares_documents
from tokenmill.config.settings import Settings
from tokenmill.server.access import offered_secrets, require_reader
from tokenmill.server.app import create_monitor
from tokenmill.server.failures import HttpError, error_response, shutting_down
from tokenmill.server.monitoring import is_monitoring
from tokenmill.server.reload import Reloader, Reread
from tokenmill.server.traffic import Traffic
from tokenmill.telemetry import Telemetry

_READING_METHODS = ("GET", "HEAD")


class Gateway:
    def __init__(
        self, settings: Settings, replica_listener: socket.socket, offer: Offer, reread: Reread | None = None
    ) -> None:
        self._monitor = create_monitor(settings, reread)
        self.reloader: Reloader = self._monitor.state.reloader
        self._telemetry: Telemetry = self._monitor.state.telemetry
        self._shares_documents = shares_documents(settings)
        self._offer = offer
        self.traffic = Traffic(worker_threads=1)
        self.registry = ReplicaRegistry(replica_listener, self._telemetry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_monitoring(scope["path"]):
            await self._monitor(scope, receive, send)
        elif response := self._own_answer(scope):
            await response(scope, receive, send)
        else:
            key = self._monitor.state.keys.find(offered_secrets(Headers(scope=scope)))
            await self._forward(Forwarding(scope, receive, send, key, self.traffic, self.registry))

    def close(self) -> None:
        self._telemetry.close()

    def _own_answer(self, scope: Scope) -> Response | None:
        path, only_reads = scope["path"], scope["method"].upper() in _READING_METHODS
        if path == "/health" and only_reads:
            return self._health()
        if f"{path}/".startswith("/v1/documents/") and not only_reads and not self._shares_documents:
            return error_response(self._refuse_documents(scope))
        return None

    def _refuse_documents(self, scope: Scope) -> HttpError:
        try:
            require_reader(Request({**scope, "app": self._monitor}))
        except HttpError as error:
            return error
        message = (
            "These replicas have no store in common. Start the server with --store postgresql://HOST/DATABASE; "
            "`tokenmill store copy` moves documents there."
        )
        return HttpError(501, "store_not_shared", message)

    def _health(self) -> Response:
        if self.traffic.draining:
            return error_response(shutting_down())
        if not self.registry.replicas:
            return error_response(HttpError(503, "unhealthy", "No replica is ready.", "internal"))
        return JSONResponse({"status": "ok"})

    async def _forward(self, forwarding: Forwarding) -> None:
        name = str(id(forwarding))
        # A newcomer during shutdown is refused by a replica, in its own protocol. It must not prolong the wait.
        if not self.traffic.draining:
            self.traffic.in_flight[name] = forwarding.abort
        try:
            if record := await forwarding.run(self._offer):
                self._telemetry.record(record)
        finally:
            self.traffic.in_flight.pop(name, None)
