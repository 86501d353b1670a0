"""Passes one HTTP request to a replica, and on to another if the first is lost before its reply has begun."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from tokenmill.cluster import messages
from tokenmill.cluster.gateway.registry import Attempt, Peer, ReplicaRegistry
from tokenmill.cluster.prefixes import MAX_BODY_BYTES, prefix_hashes
from tokenmill.server.failures import CLIENT_LEFT_STATUS, HttpError, shutting_down
from tokenmill.server.keys import NO_KEY, Key
from tokenmill.server.routes import refusal
from tokenmill.server.traffic import Traffic
from tokenmill.types.observation import RequestRecord
from tokenmill.types.timeline import Timeline, now

MAX_ATTEMPTS = 3  # Without a limit, a request that kills its replica would go on to kill them all.
CLAIM_TIMEOUT_S = 120  # This is long enough for the only replica to come back.
OFFER_AGAIN_S = 5

_BODY_PATIENCE_S = 0.5  # A body that takes longer than this is routed by the part that has arrived.
_SCOPE_KEYS = (
    "type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "root_path",
    "headers", "client", "server",
)  # fmt: skip

# An offer takes a request id and the prompt's hashes, and has some replica claim the request. It calls its last
# argument if none will.
Offer = Callable[[int, Sequence[int], Callable[[], None]], None]


class Forwarding:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, key: Key | None, traffic: Traffic, registry: ReplicaRegistry
    ) -> None:
        self._key = key
        self._meter = traffic.rate_limiter.meter(key or NO_KEY)  # All attempts share it, so a retry counts once.
        self._registry = registry
        self._scope = {name: scope[name] for name in _SCOPE_KEYS}
        self._receive = receive
        self._send = send
        self._traffic = traffic
        self._timeline = Timeline()
        self._received: list[Message] = []  # What the client sent is kept, so that another attempt can replay it.
        # The reply's head is held back until its body begins, so that a stream that still waits can be retried.
        self._head: Message | None = None
        self._stream: messages.Streaming | None = None
        self._has_sent = False
        self._attempt: Attempt | None = None
        self._reading: asyncio.Task[None] | None = None

    async def run(self, offer: Offer) -> RequestRecord | None:
        """Forwards the request. If it ends here, where no replica can record it, this returns its record."""
        try:
            await self._forward(offer)
        except HttpError as error:
            record = self._record(error)
            await self._fail(error, record.id)
            return record
        except ClientDisconnect:
            return self._record(None)
        except asyncio.CancelledError:  # The server's time for shutting down has run out.
            pass
        return None

    def abort(self) -> None:
        if self._attempt and self._attempt.peer:
            self._attempt.peer.link.send(messages.Abort())
        elif self._attempt:
            self._attempt.end_if_unclaimed(shutting_down())

    async def _forward(self, offer: Offer) -> None:
        start = await self._read_ahead()
        hashes = prefix_hashes(start, self._key.caller.cache_salt) if self._key else []
        for _ in range(MAX_ATTEMPTS):
            if self._traffic.draining and not self._registry.replicas:
                raise shutting_down()
            with self._registry.attempt() as self._attempt:
                if await self._try(self._attempt, offer, hashes):
                    return
            if self._has_sent:
                break
        raise messages.replica_lost()

    async def _read_ahead(self) -> bytes:
        """Returns the start of the body, for routing.

        The rest is read only if the replica asks for it, so that the replica's size limits and key checks hold.
        """
        body = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(_BODY_PATIENCE_S):
                more = "expect" not in Headers(scope=self._scope)
                while more and len(body) < MAX_BODY_BYTES:
                    self._received.append(message := await self._receive())
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
        return body

    async def _try(self, attempt: Attempt, offer: Offer, hashes: Sequence[int]) -> bool:
        """Makes one attempt, and returns False if its replica was lost."""
        self._head = self._stream = None
        offering = asyncio.create_task(self._offer_until_claimed(attempt, offer, hashes))
        try:
            while event := await attempt.events.get():
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, messages.Done):
                    return True
                assert attempt.peer
                await self._handle(event, attempt.peer)
                if isinstance(event, messages.Send) and _is_last(event.message):
                    return True
            return False
        finally:
            offering.cancel()
            if self._reading:
                self._reading.cancel()

    async def _offer_until_claimed(self, attempt: Attempt, offer: Offer, hashes: Sequence[int]) -> None:
        """Repeats the offer, because a frozen replica claims nothing and Ray takes a while to notice that."""
        offer(attempt.request_id, hashes, attempt.end_if_unclaimed)
        with suppress(TimeoutError):
            async with asyncio.timeout(CLAIM_TIMEOUT_S):
                while not attempt.peer:
                    await asyncio.sleep(OFFER_AGAIN_S)
                    if not attempt.peer and await self._has_client_left():
                        attempt.end_if_unclaimed(ClientDisconnect())
                    elif not attempt.peer and self._registry.replicas:
                        offer(attempt.request_id, hashes, attempt.end_if_unclaimed)
        message = f"No replica took the request within {CLAIM_TIMEOUT_S} s. The server's log says why."
        attempt.end_if_unclaimed(HttpError(503, "no_replica", message, "overload"))

    async def _has_client_left(self) -> bool:
        """Checks for a disconnect without waiting.

        A disconnect shows only after the whole body, and no more of the body may be read until a replica asks.
        """
        if self._received and not self._received[-1].get("more_body"):
            with suppress(TimeoutError):
                async with asyncio.timeout(0):
                    return bool((await self._receive())["type"] == "http.disconnect")
        return False

    async def _handle(self, event: messages.AboutRequest, peer: Peer) -> None:
        match event:
            case messages.Send():
                await self._pass_on(event.message)
            case messages.Claim():
                received, waited_s = list(self._received), now() - self._timeline.started
                peer.link.send(
                    messages.Open(event.request_id, self._scope, received, waited_s, self._traffic.draining, self._key)
                )
            case messages.Admit():
                peer.link.send(messages.Admitted(event.request_id, await self._meter.admit(event.tokens)))
            case messages.Settle():
                self._meter.settle(event.tokens)
            case messages.Want():
                self._reading = asyncio.create_task(self._read_for(peer, event.request_id))
            case messages.Streaming():
                self._stream = event

    async def _read_for(self, peer: Peer, request_id: int) -> None:
        self._received.append(message := await self._receive())
        peer.link.send(messages.Give(request_id, message))

    async def _pass_on(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = message
            return
        if self._head and not self._has_sent:
            self._has_sent = True
            self._received.clear()  # A slow reader must not keep a large body in memory.
            await self._send(self._head)
        await self._send(message)

    async def _fail(self, error: HttpError, external_id: str) -> None:
        """Tells the client of the error, as far as the reply that has been sent allows.

        A reply of known length that is cut short stays unfinished, which closes its connection.
        """
        if not self._has_sent:
            response = refusal(self._scope["path"], error, stream=bool(self._stream))
            response.headers["x-request-id"] = external_id
            await response(self._scope, self._receive, self._send)
        elif self._stream:
            await self._send({"type": "http.response.body", "body": self._stream.last_words})

    def _record(self, error: HttpError | None) -> RequestRecord:
        """Makes the record of a request that ended in the gateway. No error means that the client left."""
        stream, peer = self._stream, self._attempt and self._attempt.peer
        self._timeline.sent = now()
        return RequestRecord(
            id=stream.external_id if stream else f"gateway-{secrets.token_hex(12)}",
            model_name=stream.model_name if stream else None,
            # A path that no route has matched is the client's own text, which must stay out of the records.
            route=self._scope["path"] if stream else "gateway",
            stream=bool(stream),
            status=error.status if error else CLIENT_LEFT_STATUS,
            outcome=error.error_class if error else "client_left",
            error_code=error.code if error else None,
            timeline=self._timeline,
            replica=peer.name if peer else None,
            key_name=self._key.name if self._key else None,
        )


def _is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")
