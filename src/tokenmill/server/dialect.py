"""What a wire protocol supplies, so that `Exchange` can run its requests."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from starlette.responses import Response

from tokenmill.server.failures import HttpError
from tokenmill.types.observation import RetrievalRecord
from tokenmill.types.request import AnyRequest, EncoderRequest, EncoderTask, Output, Prompt, Request
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel


class Addendum(Protocol):
    """What a layer above the chat route, such as retrieval, adds to a reply."""

    @property
    def model_name(self) -> str: ...

    def footer(self, answer: str) -> str:
        """Follows a choice's text, unless that is structured or calls a tool."""

    def fields(self, request: AnyRequest) -> dict[str, Any]:
        """These go beside `timings`. A key of that name is merged into it."""


@dataclass(kw_only=True)
class Call:
    """What is known of a request so far. A dialect sets `model` and `stream` early, so that refusals record them."""

    id: str
    timeline: Timeline
    models: Mapping[str, "ServedModel"]
    model: "ServedModel | None" = None
    stream: bool = False
    addendum: Addendum | None = None
    retrieval: RetrievalRecord | None = None
    requests: Sequence[AnyRequest] = ()  # one for each choice, once the engine has accepted the first
    side_requests: list[Request] = field(default_factory=list)  # what a SlowJob asked of `model` on the way
    abandoned: threading.Event = field(default_factory=threading.Event)  # nobody will read the answer


class ReplyWriter(Protocol):
    """Builds one reply. Each bytes value of a stream is sent as one HTTP chunk, or not at all if it is empty."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The content type, and whatever else the protocol sends."""

    def chunk(self, outputs: Sequence[Output]) -> bytes:
        """A stream's outputs since the last call. This is the hot path."""

    def finish(self, outputs: Sequence[Output], request: AnyRequest) -> bytes:
        """A stream's remaining outputs, or all outputs of an unstreamed reply. The last ends in "stop" or "length"."""

    def fail(self, error: HttpError) -> bytes:
        """The end of a stream that failed after its status was sent."""


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    params: SamplingParams
    writer: ReplyWriter

    def request(self, on_output: Callable[[Output], None], timeline: Timeline) -> Request:
        return Request(self.prompt.ids, self.params, on_output, timeline, self.prompt.decoder_ids)


@dataclass(frozen=True)
class EncoderJob:
    task: EncoderTask[Any]
    writer: ReplyWriter

    def request(self, on_output: Callable[[Output], None], timeline: Timeline) -> EncoderRequest[Any]:
        return EncoderRequest(self.task, on_output, timeline)


@dataclass(frozen=True)
class SlowJob:
    """One whose preparation may take minutes, and so must not hold a thread that other requests need."""

    prepare: Callable[[], Job]
    workers: Executor


class Dialect(Protocol):
    @property
    def id_prefix(self) -> str: ...

    def prepare(self, call: Call, body: bytes) -> Job | EncoderJob | SlowJob:
        """Parses, templates and tokenises, on a worker thread. Raises RequestError or HttpError."""

    def refuse(self, error: HttpError) -> Response:
        """The reply to a request that failed before anything was sent."""
