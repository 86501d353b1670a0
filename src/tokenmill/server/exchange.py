"""The life of one request to a model, whatever its protocol. However it ends, it leaves exactly one record."""

import asyncio
import logging
import secrets
from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.errors import EngineError, RequestError
from tokenmill.server.access import require_key
from tokenmill.server.body import read_body
from tokenmill.server.dialect import Call, Dialect, ReplyWriter, SlowJob
from tokenmill.server.failures import HttpError, as_http_error, shutting_down
from tokenmill.server.relay import Inbox
from tokenmill.server.traffic import Traffic
from tokenmill.types.observation import Outcome, RequestRecord
from tokenmill.types.request import AnyRequest, FinishReason, Output, Request
from tokenmill.types.timeline import now

logger = logging.getLogger("tokenmill.server")

CLIENT_LEFT_STATUS = 499  # nginx's convention; it is recorded, never sent


class Exchange(Response):
    """Return one from a route that has not read its body: `return Exchange(dialect, request)`.

    It checks the API key itself, so that a refusal is recorded too. It speaks plain ASGI, since it runs once per token.
    """

    def __init__(self, dialect: Dialect, http: HttpRequest) -> None:
        super().__init__()
        self._dialect = dialect
        self._http = http
        self._traffic: Traffic = http.app.state.traffic
        self._call = Call(
            id=dialect.id_prefix + secrets.token_hex(12),
            timeline=http.state.timeline,
            models=http.app.state.host.models,
        )
        self._request: AnyRequest | None = None  # set once the engine has accepted it
        self._writer: ReplyWriter | None = None  # set once a stream's status has been sent
        self._finish_reason: FinishReason | None = None
        self._error: HttpError | None = None
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._traffic.in_flight[self._call.id] = self._cancel
        try:
            await self._serve(receive)
        except ClientDisconnect:
            self._client_left = True
        except asyncio.CancelledError:  # by the server, whose time for shutting down has run out
            self._error = shutting_down()
        except Exception as error:
            await self._report(error)
        finally:
            self._cancel()
            del self._traffic.in_flight[self._call.id]
            self._call.timeline.sent = now()
            self._http.app.state.telemetry.record(self._record())

    async def _serve(self, receive: Receive) -> None:
        await require_key(self._http)
        if self._traffic.draining:
            raise shutting_down()
        body = await read_body(self._http)
        self._call.timeline.received = now()
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            await self._generate(body)
        finally:
            watcher.cancel()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._cancel()

    def _cancel(self) -> None:
        self._call.abandoned.set()
        if self._call.model and self._request and not self._finish_reason:
            self._call.model.cancel(self._request)

    async def _generate(self, body: bytes) -> None:
        call, inbox = self._call, Inbox(self._traffic.relay)
        job = await inbox.loop.run_in_executor(self._traffic.workers, self._dialect.prepare, call, body)
        if isinstance(job, SlowJob):
            job = await inbox.loop.run_in_executor(job.workers, job.prepare)
        if self._client_left:
            return
        assert call.model is not None
        request = job.request(inbox.post, call.timeline)
        call.model.submit(request)
        self._request = request

        if not call.stream:
            outputs = await inbox.take_all()
        else:
            # While a time limit may still refuse the request, its status waits for the first token.
            if not (call.model.settings.queue_timeout_s or call.model.settings.request_timeout_s):
                await self._begin_stream(job.writer)
            outputs = await self._stream(inbox, job.writer)
        await self._finish(outputs, job.writer, request)

    async def _stream(self, inbox: Inbox, writer: ReplyWriter) -> list[Output]:
        """Sends outputs as they come, and returns the burst that holds the last."""
        while not (outputs := await inbox.take())[-1].finish_reason:
            await self._send_chunk(writer, outputs)
        if outputs[-1].finish_reason in ("abort", "error") and len(outputs) > 1:
            await self._send_chunk(writer, outputs[:-1])
        return outputs

    async def _send_chunk(self, writer: ReplyWriter, outputs: list[Output]) -> None:
        if not self._writer:
            await self._begin_stream(writer)
        if chunk := writer.chunk(outputs):
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def _finish(self, outputs: list[Output], writer: ReplyWriter, request: AnyRequest) -> None:
        self._finish_reason = outputs[-1].finish_reason
        if self._client_left:
            return
        if self._finish_reason == "abort":
            raise shutting_down()
        if self._finish_reason == "error":
            raise outputs[-1].error or EngineError("Generation failed.")
        self._call.timeline.post_processed = now()
        body = writer.finish(outputs, request)
        if not self._call.stream:
            await self._send_head(200, {**writer.headers, "content-length": str(len(body))})
        elif not self._writer:
            await self._begin_stream(writer)
        await self._send_last(body)

    async def _report(self, error: Exception) -> None:
        if not isinstance(error, HttpError | RequestError):
            logger.error("Request %s failed", self._call.id, exc_info=error)
        self._error = as_http_error(error)
        if self._writer:
            await self._send_last(self._writer.fail(self._error))
        else:
            response = self._dialect.refuse(self._error)
            await self._send_head(response.status_code, response.headers)
            await self._send_last(bytes(response.body))

    async def _begin_stream(self, writer: ReplyWriter) -> None:
        self._writer = writer
        await self._send_head(200, writer.headers)

    async def _send_head(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in (*headers.items(), ("x-request-id", self._call.id))]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _send_last(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})

    def _verdict(self) -> tuple[int, Outcome]:
        """The status that fits the outcome, even where a stream had already said 200."""
        if self._error:
            return self._error.status, self._error.error_class
        return (CLIENT_LEFT_STATUS, "client_left") if self._client_left else (200, "ok")

    def _record(self) -> RequestRecord:
        call, request = self._call, self._request
        status, outcome = self._verdict()
        return RequestRecord(
            id=call.id,
            model_name=call.model.info.name if call.model else None,
            route=self._http.scope["route"].path,  # the pattern: the path itself is the client's text
            stream=call.stream,
            status=status,
            outcome=outcome,
            timeline=call.timeline,
            finish_reason=(self._finish_reason or "abort") if request else None,
            error_code=self._error.code if self._error else None,
            params=request.params if isinstance(request, Request) else None,
            prompt_tokens=request.prompt_tokens if request else 0,
            cached_tokens=request.cached_tokens if request else 0,
            output_tokens=len(call.timeline.tokens),
            preemptions=request.preemptions if request else 0,
            concurrency=request.concurrency if request else 0,
            retrieval=call.retrieval,
        )
