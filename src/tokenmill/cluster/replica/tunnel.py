"""Gives the app in a replica ASGI's `receive` and `send` for one request, both of which go over the link."""

import asyncio
from collections import deque

from starlette.types import ASGIApp, Message, Scope

from tokenmill.cluster.link import Link
from tokenmill.cluster.messages import Done, Open, Send, Streaming, ToGateway, ToReplica, Want, replica_lost
from tokenmill.server.http_request import HttpRequest
from tokenmill.types.timeline import Timeline


class Tunnel:
    def __init__(self, link: Link[ToGateway, ToReplica], request: Open) -> None:
        timeline = Timeline()
        timeline.started -= request.waited_s
        timeline.started_unix -= request.waited_s
        self._link = link
        self._request_id = request.request_id
        self._scope: Scope = {**request.scope, "state": {"timeline": timeline}}
        self._received = deque(request.received)
        self._arrival = asyncio.Event()
        self._has_asked = False

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive, self._send)
        finally:
            self._link.send(Done(self._request_id))

    def give(self, message: Message) -> None:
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
