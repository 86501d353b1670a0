"""Sends one request and records when each piece of its answer arrived."""

import asyncio
import contextlib
import json
import os
import socket
from time import perf_counter
from typing import Any, Self

import aiohttp

from tokenmill import __version__
from tokenmill.bench.client.protocols import RequestFailedError, WireProtocol, failure_from
from tokenmill.bench.client.target import Target
from tokenmill.bench.results import Trace
from tokenmill.bench.workload.prompt import Prompt

MAX_LINE_BYTES = 16 << 20
MAX_ERROR_BYTES = 64 << 10
LOOKUP_TIMEOUT_S = 10.0
# Servers drop idle connections after 5 s or more; reusing one at that moment would look like their failure.
KEEP_ALIVE_S = 2.0
# The body's end follows the closing event at once. Waiting for it lets the connection be used again.
BODY_END_S = 0.1


class Session:
    """The connections to one server. `fields` are laid over every request body; None removes a field."""

    def __init__(self, target: Target, protocol: WireProtocol, timeout_s: float) -> None:
        self.target = target
        self.protocol = protocol
        self.model: str | None = None
        self.fields: dict[str, Any] = {}
        self.limit_field = "max_tokens"
        self._timeout_s = timeout_s
        self._http = aiohttp.ClientSession(
            # No limit: a pool smaller than the load would queue requests here and blame the server.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            # A compressor holds chunks back.
            headers={"Accept-Encoding": "identity", "User-Agent": f"tokenmill-bench/{__version__}", **target.headers},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def get(self, url: str, params: dict[str, str] | None = None) -> tuple[int | None, Any]:
        """The status and JSON document at a URL, each None if there is none."""
        status = None
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError, RecursionError):
            async with (
                asyncio.timeout(LOOKUP_TIMEOUT_S),
                self._http.get(url, params=params, allow_redirects=False) as reply,
            ):
                status = reply.status
                return status, json.loads(await _read_up_to(reply, MAX_LINE_BYTES))
        return status, None

    async def send(
        self, prompt: Prompt, origin: float = 0.0, *, user: int | None = None, due_s: float | None = None
    ) -> Trace:
        """Never raises: a failure is part of the trace. Times count from `origin`, a reading of `perf_counter`."""
        payload = aiohttp.BytesPayload(self._encode(prompt), content_type="application/json")
        sent_s = round(perf_counter() - origin, 6)
        trace = Trace(
            user=user,
            due_s=sent_s if due_s is None else min(round(due_s, 6), sent_s),
            sent_s=sent_s,
            asked_input_tokens=prompt.input_tokens,
            asked_output_tokens=prompt.output_tokens,
            repeated_prompt=prompt.repeated,
        )
        try:
            await self._exchange(payload, origin, trace)
        except RequestFailedError as failure:
            trace.error, trace.error_message = failure.error_class, self.target.clean(failure)
        trace.ended_s = round(perf_counter() - origin, 6)
        trace.chunks_s = [round(arrived_s, 6) for arrived_s in trace.chunks_s]
        trace.finish_reason = trace.finish_reason and self.target.clean(trace.finish_reason)
        return trace

    def _encode(self, prompt: Prompt) -> bytes:
        body = self.protocol.body(self.model, prompt)
        if "max_tokens" in body:
            body[self.limit_field] = body.pop("max_tokens")
        return json.dumps({name: value for name, value in (body | self.fields).items() if value is not None}).encode()

    async def _exchange(self, payload: aiohttp.BytesPayload, origin: float, trace: Trace) -> None:
        url = self.protocol.url(self.target)
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                self._http.post(url, data=payload, allow_redirects=False) as reply,
            ):
                trace.status = reply.status
                if reply.status != 200:
                    moved = f" to {reply.headers['Location']}" if "Location" in reply.headers else ""
                    body = await _read_up_to(reply, MAX_ERROR_BYTES)
                    raise failure_from(body, f"HTTP {reply.status}{moved}", reply.status)
                await self._read_stream(reply.content, origin, trace)
        except TimeoutError:
            raise RequestFailedError(
                "timeout", f"No complete answer within {self._timeout_s:g} s (--timeout)"
            ) from None
        except aiohttp.ClientConnectorError as error:
            raise RequestFailedError("internal", f"Cannot connect: {connection_fault(error.os_error)}") from None
        except (aiohttp.ClientError, OSError) as error:
            when = "before the answer began" if trace.status is None else "in the middle of the stream"
            raise RequestFailedError("internal", f"The connection broke {when} ({type(error).__name__})") from None
        if not trace.chunks_s and not trace.output_tokens:
            raise RequestFailedError("internal", "The answer was empty")

    async def _read_stream(self, content: aiohttp.StreamReader, origin: float, trace: Trace) -> None:
        read, pending, closed = self.protocol.read, b"", False
        while not closed:
            data = await content.readany()
            arrived_s = perf_counter() - origin  # before any parsing
            *lines, pending = (pending + (data or b"\n")).split(b"\n")
            for line in lines:
                try:
                    if line and line != b"\r" and read(line, arrived_s, trace):
                        closed = True
                except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
                    text = line[:MAX_ERROR_BYTES].decode(errors="replace")
                    raise RequestFailedError("internal", f"The stream holds a malformed event: {text}") from None
            if not data:
                break
            if len(pending) > MAX_LINE_BYTES:
                raise RequestFailedError("internal", f"The stream holds a line of over {MAX_LINE_BYTES >> 20} MiB")
        if not closed and trace.finish_reason is None:
            raise RequestFailedError("internal", "The stream stopped before the answer's end")
        if not content.is_eof():
            with contextlib.suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(BODY_END_S):
                    await content.wait_eof()


def connection_fault(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the host name is unknown"
    if isinstance(error, TimeoutError):
        return "no answer"
    # asyncio words every failure as "Connect call failed"; the number has the cause.
    plain = error.errno and type(error).__module__ == "builtins"
    return os.strerror(error.errno or 0).lower() if plain else str(error)


async def _read_up_to(reply: aiohttp.ClientResponse, limit: int) -> bytes:
    try:
        return await reply.content.readexactly(limit)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
