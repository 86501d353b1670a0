"""The life of one request to a model, whatever its protocol. However it ends, it leaves exactly one record."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.errors import RequestError
from tokenmill.server.access import require_key
from tokenmill.server.body import read_body
from tokenmill.server.dialect import Call, Dialect, EncoderJob, Job, ReplyWriter, SlowJob
from tokenmill.server.failures import HttpError, as_http_error, shutting_down
from tokenmill.server.relay import Inbox
from tokenmill.server.submission import Submission
from tokenmill.server.traffic import Traffic
from tokenmill.types.observation import Outcome, RequestRecord
from tokenmill.types.request import AnyRequest, Output, Request
from tokenmill.types.timeline import now

logger = logging.getLogger("tokenmill.server")

CLIENT_LEFT_STATUS = 499  # nginx's convention; it is recorded, never sent
_MAX_OUTPUTS_ON_LOOP = 256  # writing out more, or a prompt's log-probabilities, would delay the other streams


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
        http.state.call = self._call
        self._submission: Submission | None = None  # set once the engine has accepted it
        self._writer: ReplyWriter | None = None  # set once a stream's status has been sent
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
        call = self._call
        call.abandoned.set()
        if self._submission:
            self._submission.cancel()
        if call.model:
            for request in call.side_requests:
                call.model.cancel(request)

    async def _generate(self, body: bytes) -> None:
        call, inbox = self._call, Inbox(self._traffic.relay)
        job, requests = await self._prepare(body, inbox)
        if call.abandoned.is_set():
            raise shutting_down()
        assert call.model is not None
        self._submission = submission = Submission(call.model, requests, job.copies)
        call.requests = requests

        # While a time limit may still refuse the request, a stream's status waits for the first token.
        if call.stream and not (call.model.settings.queue_timeout_s or call.model.settings.request_timeout_s):
            await self._begin_stream(job.writer)
        take = inbox.take if call.stream or len(requests) > 1 else inbox.take_all
        outputs: list[Output] = []
        while not submission.ending:
            outputs += submission.accept(await take())
            if call.stream and outputs and not submission.is_complete:
                await self._send_chunk(job.writer, outputs)
                outputs = []
        if not submission.is_complete:
            raise submission.ending.error or shutting_down()
        if not self._client_left:
            await self._finish(outputs, job.writer, requests[submission.ending.index])

    async def _prepare(self, body: bytes, inbox: Inbox) -> tuple[Job | EncoderJob, Sequence[AnyRequest]]:
        call, run = self._call, inbox.loop.run_in_executor
        job = await run(self._traffic.workers_for(body), self._dialect.prepare, call, body)
        if isinstance(job, SlowJob):
            job = await run(job.workers, job.prepare)
        if isinstance(job, Job) and (job.more_prompts or job.copies > 1):
            return job, await run(self._traffic.workers, self._checked_requests, job, inbox)
        return job, job.requests(inbox.post, call.timeline)

    def _checked_requests(self, job: Job, inbox: Inbox) -> list[Request]:
        """Most are submitted after a stream has begun, which is too late to refuse them."""
        assert self._call.model is not None
        requests = job.requests(inbox.post, self._call.timeline)
        for request in requests[:: job.copies]:
            self._call.model.check(request)
        return requests

    async def _send_chunk(self, writer: ReplyWriter, outputs: list[Output]) -> None:
        if not self._writer:
            await self._begin_stream(writer)
        if chunk := await self._write(outputs, partial(writer.chunk, outputs)):
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def _finish(self, outputs: list[Output], writer: ReplyWriter, last: AnyRequest) -> None:
        self._adopt_timeline(last)
        last.timeline = self._call.timeline
        self._call.timeline.post_processed = now()
        body = await self._write(outputs, partial(writer.finish, outputs, last))
        if not self._call.stream:
            await self._send_head(200, {**writer.headers, "content-length": str(len(body))})
        elif not self._writer:
            await self._begin_stream(writer)
        await self._send_last(body)

    async def _write(self, outputs: Sequence[Output], write: Callable[[], bytes]) -> bytes:
        if len(outputs) <= _MAX_OUTPUTS_ON_LOOP and not any(output.prompt_logprobs for output in outputs):
            return write()
        return await asyncio.get_running_loop().run_in_executor(self._traffic.workers, write)

    def _adopt_timeline(self, request: AnyRequest) -> None:
        """Several choices have a timeline each, and the reply's follows the one that held it up."""
        timeline = self._call.timeline
        timeline.queued = self._call.requests[0].timeline.queued
        timeline.scheduled, timeline.tokens = request.timeline.scheduled, request.timeline.tokens

    async def _report(self, error: Exception) -> None:
        if self._client_left:
            return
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
        self._writer = self._http.state.writer = writer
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
        call = self._call
        status, outcome = self._verdict()
        first = call.requests[0] if call.requests else None
        if first and not call.timeline.queued:
            self._adopt_timeline(first)
        # The counts must add up to the engine's, and so leave out the choices that never reached it.
        requests = [request for request in (*call.side_requests, *call.requests) if request.timeline.queued]
        return RequestRecord(
            id=call.id,
            model_name=call.model.info.name if call.model else None,
            route=self._http.scope["route"].path,  # the pattern: the path itself is the client's text
            stream=call.stream,
            status=status,
            outcome=outcome,
            timeline=call.timeline,
            finish_reason=self._submission.finish_reason if self._submission else None,
            error_code=self._error.code if self._error else None,
            error_param=self._error.param if self._error else None,
            params=first.params if isinstance(first, Request) else None,
            prompt_tokens=sum(request.prompt_tokens for request in requests),
            cached_tokens=sum(request.cached_tokens for request in requests),
            output_tokens=sum(len(request.timeline.tokens) for request in requests),
            preemptions=sum(request.preemptions for request in requests),
            concurrency=max((request.concurrency for request in requests), default=0),
            choices=len(call.requests) or 1,
            drafted_tokens=sum(request.drafted_tokens for request in requests),
            accepted_tokens=sum(request.accepted_tokens for request in requests),
            retrieval=call.retrieval,
        )
