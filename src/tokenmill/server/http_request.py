"""The life of one HTTP request to a model, whatever its protocol. However it ends, it leaves exactly one record."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as RawRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.errors import RequestError
from tokenmill.images.parts import images_in
from tokenmill.llm.base_request import Arrival, BaseRequest
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.events import Event
from tokenmill.llm.registry import ModelRegistry
from tokenmill.llm.request import Request
from tokenmill.server.access import client_of, require_key
from tokenmill.server.allowance import Allowance, meter_of, usage_of
from tokenmill.server.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, parse_object, read_body
from tokenmill.server.dialect import Dialect, ReplyWriter
from tokenmill.server.failures import CLIENT_LEFT_STATUS, HttpError, as_http_error, shutting_down
from tokenmill.server.keys import Key
from tokenmill.server.models import ModelHold
from tokenmill.server.relay import Inbox
from tokenmill.server.traffic import Traffic
from tokenmill.server.wire.priority import asks_for_batch
from tokenmill.telemetry.documents import MAX_USER_CHARS
from tokenmill.telemetry.prefix_hashes import hash_prefixes
from tokenmill.types.observation import Outcome, Parting, RequestRecord, Task
from tokenmill.types.timeline import Timeline, now

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel
    from tokenmill.server.retrieval.step import DocumentStep

logger = logging.getLogger("tokenmill.server")

PING_EVERY_S = 15.0  # Proxies commonly close a connection after a minute of silence.
_MAX_EVENTS_ON_LOOP = 256  # Writing out more, or a prompt's log-probabilities, would delay the other streams.


class HttpRequest(Response):
    """Owns what is HTTP about a request: its id, its key, its body, its connection, its status and its record.

    A route returns one without having read the body. It checks the API key itself, so that a refusal is recorded too.
    It speaks plain ASGI, since it runs once per token. A dialect may read the public attributes, and sets `stream` and
    `documents`.
    """

    def __init__(self, dialect: Dialect, raw: RawRequest) -> None:
        super().__init__()
        self.raw = raw
        self.id = dialect.id_prefix + secrets.token_hex(12)
        self.timeline: Timeline = raw.state.timeline
        self.models: ModelRegistry = raw.app.state.host.models
        self.model: ServedModel | None = None
        self.stream = dialect.streams_by_default
        self.documents: DocumentStep | None = None  # A request for an answer from documents has this step.
        self.stream_writer: ReplyWriter | None = None  # This is set once a stream's status has been sent.
        self._dialect = dialect
        self._hold = ModelHold(raw)
        self._traffic: Traffic = raw.app.state.traffic
        self._request: BaseRequest | None = None  # This is set once the body has been translated.
        self._key_name: str | None = None
        self._user: str | None = None
        self._allowance = Allowance()
        self._scores_prompts = False
        self._parting: Parting | None = None
        self._prefix_hashes: bytes | None = None
        self._error: HttpError | None = None
        # Nobody will read the answer, because the client has left or the server is stopping.
        self._is_abandoned = False
        self._client_left = False
        raw.state.http_request = self  # A replica's tunnel looks for it there.

    @property
    def key(self) -> Key:
        return require_key(self.raw)

    def choose_model(self, name: object, task: Task = "generate") -> "ServedModel":
        """Finds the model that the body names. If it must be loaded, the translation ends here and is begun anew."""
        self.model = self._hold.take(name, task)
        return self.model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._traffic.in_flight[self.id] = self._cancel
        try:
            await self._serve(receive)
        except ClientDisconnect:
            self._client_left = True
        except asyncio.CancelledError:  # The server's time for shutting down has run out.
            self._error = shutting_down()
        except Exception as error:
            await self._report(error)
            error.__traceback__ = None  # Its frames hold the body, and the request that holds the error.
        finally:
            self._cancel()
            self._allowance.close()
            self._hold.release()
            del self._traffic.in_flight[self.id]
            self.timeline.sent = now()
            self.raw.app.state.telemetry.record(self._record())
            # These point back here, and a cycle would keep the prompt in memory until the garbage collector runs.
            self.raw.state.http_request = self.stream_writer = self._error = None

    async def _serve(self, receive: Receive) -> None:
        self._key_name = self.key.name
        if self._traffic.draining:
            raise shutting_down()
        body = await read_body(self.raw, MAX_IMAGE_BODY_BYTES if self._dialect.takes_images else MAX_BODY_BYTES)
        self.timeline.received = now()
        if meter := meter_of(self.raw):
            self._allowance = Allowance(meter, self._engine_requests)
            await self._allowance.admit()
        watcher = asyncio.create_task(self._watch_client(receive))
        inbox = Inbox(self._traffic.relay)
        try:
            request, writer = await self._prepare(body)
            await self._answer(request, writer, inbox)
        finally:
            watcher.cancel()
            inbox.cancel_alarm()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._cancel()

    def _cancel(self) -> None:
        self._is_abandoned = True
        if self._request:
            self._request.cancel()

    async def _prepare(self, body: bytes) -> tuple[BaseRequest, ReplyWriter]:
        """Does all that comes before the engine, on other threads than the event loop's."""
        run = asyncio.get_running_loop().run_in_executor
        workers = self._traffic.workers_for(body)
        request, writer = await self._hold.run(
            workers, lambda: self._translate(body), self._allowance, lambda: self._is_abandoned
        )
        self._request = request
        self._scores_prompts = isinstance(request, Request) and request.params.prompt_logprobs
        if _has_images(request):
            await run(self._traffic.image_workers, self._prepare_request, request)
        if self.documents and not self._is_abandoned:
            await self._allowance.admit(1)  # The prompt is not known yet, but the step itself may run the model.
            await run(self.documents.workers, self.documents.run)
            await run(self._traffic.workers, self._hash_prompt, request)
        if not self._is_abandoned:
            await self._allowance.admit(request.num_prompt_tokens)
        if self._is_abandoned:
            raise shutting_down()  # This is the only cause that a client can still hear of.
        return request, writer

    def _translate(self, body: bytes) -> tuple[BaseRequest, ReplyWriter]:
        fields = parse_object(body)
        self._user = _user_in(fields)
        request, writer = self._dialect.translate(self, fields)
        request.timeline, request.caller, request.client = self.timeline, self.key.caller, client_of(self.raw)
        request.asks_for_batch = asks_for_batch(fields)
        # The step of documents changes the prompt and so prepares it itself, and images have threads of their own.
        if not (self.documents or _has_images(request)):
            self._prepare_request(request)
        return request, writer

    def _prepare_request(self, request: BaseRequest) -> None:
        if self._is_abandoned:
            return
        request.prepare()
        if isinstance(request, Request):
            self._parting = self._traffic.recent_prompts.compare(request)
        self._hash_prompt(request)

    def _hash_prompt(self, request: BaseRequest) -> None:
        if isinstance(request, Request) and len(request.prompts) == 1:
            ids, info = request.prompts[0].distinct_ids, request.model.info
            if len(ids) <= info.usable_context:
                self._prefix_hashes = hash_prefixes(ids, (request.caller.cache_salt, info.name))

    async def _answer(self, request: BaseRequest, writer: ReplyWriter, inbox: Inbox) -> None:
        request.submit(inbox.post)

        if self.stream:
            inbox.set_alarm(PING_EVERY_S)
            # While a time limit may still refuse the request, the status waits for the first token or ping.
            if not (request.model.settings.queue_timeout_s or request.model.settings.request_timeout_s):
                await self._begin_stream(writer)
        # An unstreamed sole choice needs no attention until it ends.
        take = inbox.take if self.stream or request.num_choices > 1 else inbox.take_all
        unwritten: list[Arrival] = []
        while not request.is_over:
            if arrivals := await take():
                unwritten += request.accept(arrivals)
            chunk = b""
            if self.stream and unwritten and not request.is_complete:
                if not self.stream_writer:
                    await self._begin_stream(writer)
                if chunk := await self._write(request, unwritten, writer.chunk):
                    await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
                unwritten = []
            if inbox.has_rung and not request.is_over:
                inbox.set_alarm(PING_EVERY_S)
                if not chunk:
                    await self._ping(writer)
        request.raise_if_failed()
        if not self._client_left:
            await self._finish(request, unwritten, writer)

    async def _ping(self, writer: ReplyWriter) -> None:
        """A request whose status is still open stays silent in the queue, so that its timeout gets the right one."""
        if (self.stream_writer or self.timeline.scheduled) and (ping := writer.ping()):
            if not self.stream_writer:
                await self._begin_stream(writer)
            await self._send({"type": "http.response.body", "body": ping, "more_body": True})

    async def _finish(self, request: BaseRequest, unwritten: list[Arrival], writer: ReplyWriter) -> None:
        self.timeline.post_processed = now()
        if self.documents:
            self.documents.finish()
        if self.stream:
            body = await self._write(request, unwritten, writer.last_chunk)
            if not self.stream_writer:
                await self._begin_stream(writer)
        else:
            body = await self._write(request, unwritten, lambda events: writer.encode(writer.whole(events)))
            await self._send_head(200, {**writer.headers, "content-length": str(len(body))})
        await self._send_last(body)

    async def _write(
        self, request: BaseRequest, arrivals: list[Arrival], write: Callable[[Sequence[Event]], bytes]
    ) -> bytes:
        has_prompt_scores = self._scores_prompts and any(output.prompt_logprobs for _, output in arrivals)
        if len(arrivals) <= _MAX_EVENTS_ON_LOOP and not has_prompt_scores:
            return write(request.read(arrivals))
        run = asyncio.get_running_loop().run_in_executor
        return await run(self._traffic.workers, lambda: write(request.read(arrivals)))

    async def _report(self, error: Exception) -> None:
        if self._client_left:
            return
        if not isinstance(error, HttpError | RequestError):
            logger.error("Request %s failed", self.id, exc_info=error)
        self._error = as_http_error(error)
        if self.stream_writer:
            await self._send_last(self.stream_writer.fail(self._error))
        else:
            response = self._dialect.refuse(self._error, self.stream)
            await self._send_head(response.status_code, response.headers)
            await self._send_last(bytes(response.body))

    async def _begin_stream(self, writer: ReplyWriter) -> None:
        self.stream_writer = writer
        await self._send_head(200, writer.headers)

    async def _send_head(self, status: int, headers: Mapping[str, str]) -> None:
        headers = {**headers, **self._allowance.headers, "x-request-id": self.id}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _send_last(self, body: bytes) -> None:
        self._allowance.close()
        await self._send({"type": "http.response.body", "body": body})

    def _verdict(self) -> tuple[int, Outcome]:
        """Gives the status that fits the outcome, even where a stream had already said 200."""
        if self._error:
            return self._error.status, self._error.error_class
        return (CLIENT_LEFT_STATUS, "client_left") if self._client_left else (200, "ok")

    def _engine_requests(self) -> list[BaseRequest]:
        """Gives the client's request and those made on its behalf, as far as they have reached the engine."""
        requests = [*(self.documents.grounding.side_requests if self.documents else ()), self._request]
        return [request for request in requests if request and request.choices]

    def _record(self) -> RequestRecord:
        status, outcome = self._verdict()
        accepted = self._request if self._request and self._request.choices else None
        requests = self._engine_requests()
        # The counts must add up to the engine's, so they cover only the choices that reached it.
        choices = [choice for request in requests for choice in list(request.choices.values())]
        return RequestRecord(
            id=self.id,
            model_name=self._hold.name,
            route=self.raw.scope["route"].path,  # This is the pattern. The path itself is the client's text.
            stream=self.stream,
            status=status,
            outcome=outcome,
            timeline=self.timeline,
            finish_reason=accepted.finish_reason if accepted else None,
            error_code=self._error.code if self._error else None,
            error_param=self._error.param if self._error else None,
            params=accepted.params if isinstance(accepted, Request) else None,
            prompt_tokens=sum(choice.prompt_tokens for choice in choices),
            image_tokens=sum(choice.image_tokens for choice in choices),
            cached_tokens=sum(choice.cached_tokens for choice in choices),
            output_tokens=sum(len(choice.timeline.tokens) for choice in choices),
            preemptions=sum(choice.preemptions for choice in choices),
            concurrency=max((choice.concurrency for choice in choices), default=0),
            choices=accepted.num_choices if accepted else 1,
            drafted_tokens=sum(choice.drafted_tokens for choice in choices),
            accepted_tokens=sum(choice.accepted_tokens for choice in choices),
            retrieval=self.documents.record if self.documents else None,
            parting=self._costly_parting(accepted),
            prefix_hashes=self._prefix_hashes,
            key_name=self._key_name,
            user=self._user,
            priority=self._request.scheduled_as.priority if self._request else None,
            usage=usage_of(requests) if requests or outcome == "ok" else None,
        )

    def _costly_parting(self, accepted: BaseRequest | None) -> Parting | None:
        """The cache may have held more of the prompt than the caller's recent ones did."""
        parting = self._parting
        return parting if parting and accepted and accepted.choices[0].cached_tokens <= parting.token else None


def _has_images(request: BaseRequest) -> bool:
    given = request.input if isinstance(request, Request) else None
    return isinstance(given, Conversation) and bool(images_in(given.messages))


def _user_in(fields: Mapping[str, Any]) -> str | None:
    """Finds whom the client says it asks for, under OpenAI's two names for that or under Anthropic's."""
    metadata = fields.get("metadata")
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    names = (fields.get("user"), fields.get("safety_identifier"), user_id)
    return next((name[: MAX_USER_CHARS + 1] for name in names if isinstance(name, str) and name), None)
