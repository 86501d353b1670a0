"""Gives the app in a replica ASGI's `receive` and `send` for one request, both of which go over the link."""

import asyncio
from collections import deque

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Scope

from tokenmill.cluster.link import Link
from tokenmill.cluster.messages import (
    Admit,
    Done,
    Open,
    Send,
    Settle,
    Streaming,
    ToGateway,
    ToReplica,
    Want,
    replica_lost,
)
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.rate_limits import Admission
from tokenmill.types.timeline import Timeline


class GatewayMeter:
    """Stands in a replica for the request's meter, which is in the gateway."""

    def __init__(self, link: Link[ToGateway, ToReplica], request_id: int) -> None:
        self.answers: asyncio.Queue[Admission | None] = asyncio.Queue()  # None says that no answer will come.
        self._link = link
        self._request_id = request_id

    async def admit(self, tokens: int | None = None) -> Admission:
        self._link.send(Admit(self._request_id, tokens))
        if (admission := await self.answers.get()) is None:
            raise ClientDisconnect
        return admission

    def settle(self, tokens: int) -> None:
        self._link.send(Settle(self._request_id, tokens))


class Tunnel:
    def __init__(self, link: Link[ToGateway, ToReplica], request: Open) -> None:
        timeline = Timeline()
        timeline.started -= request.waited_s
        timeline.started_unix -= request.waited_s
        self._link = link
        self._request_id = request.request_id
        self.meter = GatewayMeter(link, request.request_id)
        state = {"timeline": timeline, "key": request.key, "meter": self.meter}
        self._scope: Scope = {**request.scope, "state": state}
        self._received = deque(request.received)
        self._arrival = asyncio.Event()
        self._has_asked = False

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive, self._send)
        finally:
            self._link.send(Done(self._request_id))

    def give(self, message: Message) -> None:
        if message["type"] == "http.disconnect":
            self.meter.answers.put_nowait(None)
        self._has_asked = False
        self._received.append(message)
        self._arrival.set()

    async def _receive(self) -> Message:
        while not self._received:
            if not self._has_asked:
                self._has_asked = True
                self._link.send(Want(self._request_id))
            self._arrival.clear()
            await self._arrival.wait()
        return self._received.popleft()

    async def _send(self, message: Message) -> None:
        http: HttpRequest | None = self._scope["state"].get("http_request")
        if message["type"] == "http.response.start" and http and http.stream_writer:
            last_words = http.stream_writer.fail(replica_lost())
            model_name = http.model.info.name if http.model else None
            self._link.send(Streaming(self._request_id, last_words, http.id, model_name))
        self._link.send(Send(self._request_id, message))
