"""Speaks HTTP/1.1, and hands each piece of a body to a callback with the time at which it was read from the socket.

A general client wakes a task for every chunk. That doubles the CPU time per chunk, and stamps a chunk only when its
task's turn comes. So httptools does the parsing here, straight from asyncio's read callback.
"""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from tokenmill.bench.client.target import Target

READ_BYTES = 64 << 10
MAX_HELD_BYTES = 16 << 20
# The body's end follows a stream's closing event at once. Waiting for it lets the connection be used again.
BODY_END_S = 0.1

# A sink takes a piece of the body and the `perf_counter` of its arrival. It returns True once it wants no more.
Sink = Callable[[bytes, float], bool]


class TransportError(Exception):
    """The connection could not be made, or did not carry a whole reply."""


class _StaleConnectionError(TransportError):
    pass


@dataclass
class Reply:
    """Is filled as the reply arrives. The body of a 200 goes to the sink if there is one, and any other is held."""

    sink: Sink | None = None
    status: int | None = None
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)


class Connections:
    """Opens a connection for each open request. A smaller pool would queue them here and blame the server."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._address = target.host  # After the first connection, this is the address that the name resolved to.
        self._tls = ssl.create_default_context() if target.secure else None
        # All connections share one buffer, since each read is parsed before the next.
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._idle: list[_Connection] = []
        self._reuse = True
        # A compressor would hold chunks back.
        headers = {
            "Host": target.authority,
            "User-Agent": "tokenmill-bench",
            "Accept-Encoding": "identity",
        }
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in (headers | target.headers).items())

    async def handshake_s(self) -> float:
        """Measures the time to open a bare TCP connection, which no work of the server's can lengthen."""
        start = perf_counter()
        connection = await self._connect(None)
        elapsed_s = perf_counter() - start
        connection.close()
        return elapsed_s

    async def request(self, url: str, payload: bytes | None, reply: Reply) -> None:
        """Sends a POST if there is a payload, else a GET.

        Redirects are not followed, so the key goes to one host only.
        """
        message = self._message(url, payload)
        while self._idle and self._idle[-1].is_closed:
            self._idle.pop()
        if self._idle:
            try:
                return await self._exchange(self._idle.pop(), message, reply)
            except _StaleConnectionError:
                # llama.cpp closes the connection after a stream without saying so. That is not this request's failure.
                self._reuse = False
                self.close()
        return await self._exchange(await self._connect(self._tls), message, reply)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _message(self, url: str, payload: bytes | None) -> bytes:
        parts = urlsplit(url)
        path = quote(parts.path, safe="/%:@") + (f"?{parts.query}" if parts.query else "")
        if payload is None:
            return f"GET {path} HTTP/1.1\r\n{self._headers}\r\n".encode()
        content = f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n"
        return f"POST {path} HTTP/1.1\r\n{self._headers}{content}\r\n".encode() + payload

    async def _exchange(self, connection: "_Connection", message: bytes, reply: Reply) -> None:
        reusable = False
        try:
            reusable = await connection.exchange(message, reply) and self._reuse
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()

    async def _connect(self, tls: ssl.SSLContext | None) -> "_Connection":
        try:
            transport, connection = await asyncio.get_running_loop().create_connection(
                lambda: _Connection(self._buffer),
                self._address,
                self._target.port,
                ssl=tls,
                server_hostname=self._target.host if tls else None,
            )
        except OSError as error:
            raise TransportError(f"Cannot connect: {_cause(error)}") from None
        self._address = (transport.get_extra_info("peername") or [self._address])[0]
        return connection


class _Connection(asyncio.BufferedProtocol):
    """Carries one request at a time. The methods whose names start with `on_` are the parser's callbacks."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self._parser = httptools.HttpResponseParser(self)
        self._reply = Reply()
        self._done: asyncio.Future[bool] = asyncio.Future()
        self._arrived = 0.0

    @property
    def is_closed(self) -> bool:
        return self._transport.is_closing()

    def exchange(self, message: bytes, reply: Reply) -> "asyncio.Future[bool]":
        """Sends a request. The future resolves at the reply's end, to whether the connection can carry another."""
        self._reply, self._done = reply, asyncio.Future()
        if self.is_closed:
            self.connection_lost(None)
        else:
            self._transport.write(message)
        return self._done

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._done.set_result(True)  # No reply is awaited yet.

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._arrived = perf_counter()  # The time is taken before any parsing can delay it.
        if self._done.done():
            self.close()  # Nobody asked for these bytes. Some servers send a 408 to an idle connection.
            return
        try:
            self._parser.feed_data(self._buffer[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(TransportError("The reply is not valid HTTP"))

    def connection_lost(self, exc: Exception | None) -> None:
        reply = self._reply
        if reply.status is None:
            self._fail(_StaleConnectionError("The connection broke before the answer began"))
        elif exc or b"content-length" in reply.headers or b"transfer-encoding" in reply.headers:
            self._fail(TransportError("The connection broke in the middle of the stream"))
        else:
            _resolve(self._done, False)  # A body of no stated length ends with its connection.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._reply.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._reply.status = status

    def on_body(self, body: bytes) -> None:
        reply = self._reply
        if self._done.done():
            return
        if reply.sink is None or reply.status != 200:
            reply.body += body
            if len(reply.body) > MAX_HELD_BYTES:
                _resolve(self._done, False)
            return
        try:
            if reply.sink(body, self._arrived):
                asyncio.get_running_loop().call_later(BODY_END_S, _resolve, self._done, False)
        except Exception as error:
            self._fail(error)

    def on_message_complete(self) -> None:
        if self._reply.status is not None:
            _resolve(self._done, self._parser.should_keep_alive())

    def _fail(self, error: Exception) -> None:
        if not self._done.done():
            self._done.set_exception(error)


def _resolve(done: "asyncio.Future[bool]", reusable: bool) -> None:
    if not done.done():
        done.set_result(reusable)


def _cause(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the host name is unknown"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); SSL_CERT_FILE names your own authority"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); the server may speak plain http://"
    # asyncio words every failure as "Connect call failed", and joins those of a host's addresses into one text.
    number = re.search(r"\[Errno (\d+)\]", str(error))
    return os.strerror(int(number[1])).lower() if number else str(error) or "the connection was closed"
