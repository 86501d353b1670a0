"""Sends one request and records when each piece of its answer arrived."""

import asyncio
import contextlib
import json
from time import perf_counter
from typing import Any
from urllib.parse import urlencode

from tokenmill.bench.client.http import Connections, Reply, TransportError
from tokenmill.bench.client.protocols import RequestFailedError, WireProtocol, failure_from
from tokenmill.bench.client.target import Target
from tokenmill.bench.results import Record
from tokenmill.bench.workload.prompt import Prompt

MAX_LINE_BYTES = 16 << 20
MAX_ERROR_BYTES = 64 << 10
LOOKUP_TIMEOUT_S = 10.0


class Session:
    """Sends requests to one model of one server.

    `fields` are laid over every request's body, and a value of None removes that field.
    """

    def __init__(self, target: Target, protocol: WireProtocol, timeout_s: float) -> None:
        self.target = target
        self.protocol = protocol
        self.connections = Connections(target)
        self.model: str | None = None
        self.fields: dict[str, Any] = {}
        self.limit_field = "max_tokens"
        self._timeout_s = timeout_s

    def close(self) -> None:
        self.connections.close()

    async def get(self, url: str, query: dict[str, str] | None = None) -> tuple[int | None, Any]:
        """Returns the status and the JSON document at a URL. Each is None if there is none."""
        reply = Reply()
        with contextlib.suppress(TransportError, TimeoutError, ValueError, RecursionError):
            async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                await self.connections.request(f"{url}?{urlencode(query or {})}", None, reply)
            return reply.status, json.loads(reply.body)
        return reply.status, None

    async def send(
        self, prompt: Prompt, origin: float = 0.0, *, user: int | None = None, due_s: float | None = None
    ) -> Record:
        """Sends a prompt and returns its record. A failure is recorded in the record instead of being raised.

        Times count from `origin`, which is a reading of `perf_counter`.
        """
        payload = self._encode(prompt)
        sent_s = _microseconds(perf_counter() - origin)
        record = Record(
            user=user,
            due_s=sent_s if due_s is None else min(_microseconds(due_s), sent_s),
            sent_s=sent_s,
            asked_input_tokens=prompt.input_tokens,
            asked_output_tokens=prompt.output_tokens,
            repeated_prompt=prompt.repeated,
            answer_text="" if prompt.keeps_answer else None,
        )
        try:
            await self._exchange(payload, Stream(self.protocol, record, origin))
        except RequestFailedError as failure:
            record.error, record.error_message = failure.error_class, self.target.clean(failure)
        record.ended_s = _microseconds(perf_counter() - origin)
        record.finish_reason = record.finish_reason and self.target.clean(record.finish_reason)
        return record

    def _encode(self, prompt: Prompt) -> bytes:
        body = self.protocol.body(self.model, prompt) | (prompt.body or {})
        if "max_tokens" in body:
            body[self.limit_field] = body.pop("max_tokens")
        body = self.protocol.with_fields(body, self.fields)
        return json.dumps({name: value for name, value in body.items() if value is not None}).encode()

    async def _exchange(self, payload: bytes, stream: "Stream") -> None:
        reply = Reply(stream.feed)
        try:
            async with asyncio.timeout(self._timeout_s):
                await self.connections.request(self.protocol.url(self.target), payload, reply)
        except TimeoutError:
            if not stream.closed:
                raise RequestFailedError(
                    "timeout", f"No complete answer within {self._timeout_s:g} s (--timeout)"
                ) from None
        except TransportError as error:
            if not stream.closed and reply.status in (None, 200):
                raise RequestFailedError("internal", str(error)) from None
        finally:
            stream.record.status = reply.status
        if reply.status != 200:
            moved = f" to {place.decode('latin-1')}" if (place := reply.headers.get(b"location")) else ""
            raise failure_from(bytes(reply.body[:MAX_ERROR_BYTES]), f"HTTP {reply.status}{moved}", reply.status)
        stream.finish(perf_counter())


class Stream:
    """Cuts an answer's body into lines for its protocol, however the network cut it."""

    def __init__(self, protocol: WireProtocol, record: Record, origin: float) -> None:
        self.record = record
        self.closed = False
        self._read, self._origin, self._pending = protocol.read, origin, b""

    def feed(self, data: bytes, arrived: float) -> bool:
        """Reads a piece of the body, and returns True once the closing event has come.

        This runs for every chunk, so any work added here delays the time stamps of other streams.
        """
        arrived_s = _microseconds(arrived - self._origin)
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            if line and line != b"\r" and not self.closed:
                try:
                    self.closed = self._read(line, arrived_s, self.record)
                except (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError):
                    text = line[:MAX_ERROR_BYTES].decode(errors="replace")
                    raise RequestFailedError("internal", f"The stream holds a malformed event: {text}") from None
        if len(self._pending) > MAX_LINE_BYTES:
            raise RequestFailedError("internal", f"The stream holds a line of over {MAX_LINE_BYTES >> 20} MiB")
        return self.closed

    def finish(self, arrived: float) -> None:
        if not self.feed(b"\n", arrived) and self.record.finish_reason is None:
            raise RequestFailedError("internal", "The stream stopped before the answer's end")
        if not self.record.chunks_s and not self.record.output_tokens:
            raise RequestFailedError("internal", "The answer was empty")


def _microseconds(seconds: float) -> float:
    """Rounds down to whole microseconds for a shorter results.json, at a fraction of the cost of `round`."""
    return seconds * 1e6 // 1 / 1e6
