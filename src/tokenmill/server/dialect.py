"""What a wire protocol supplies, so that `Exchange` can run its requests."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from starlette.responses import Response

from tokenmill.server.failures import HttpError
from tokenmill.types.observation import RetrievalRecord
from tokenmill.types.request import AnyRequest, Constraint, EncoderRequest, EncoderTask, Output, Prompt, Request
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
        """A stream's remaining outputs, or all outputs of an unstreamed reply. The last ends in "stop" or "length".

        Of several choices, `request` is the one that ended last.
        """

    def fail(self, error: HttpError) -> bytes:
        """The end of a stream that failed after its status was sent."""


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    params: SamplingParams
    writer: ReplyWriter
    new_constraint: Callable[[], Constraint | None] = lambda: None
    copies: int = 1  # choices for each prompt
    more_prompts: Sequence[Prompt] = ()

    def requests(self, on_output: Callable[[Output], None], timeline: Timeline) -> list[Request]:
        """One for each choice. Only a sole choice writes to `timeline` itself."""
        prompts = [prompt for prompt in (self.prompt, *self.more_prompts) for _ in range(self.copies)]
        group = object()
        return [
            Request(
                prompt.ids,
                self._params_of(index % self.copies),
                partial(_with_index, on_output, index) if index else on_output,
                timeline if len(prompts) == 1 else replace(timeline, tokens=[]),
                prompt.decoder_ids,
                self.new_constraint(),
                group,
            )
            for index, prompt in enumerate(prompts)
        ]

    def _params_of(self, copy: int) -> SamplingParams:
        seed = self.params.seed
        return replace(self.params, seed=(seed + copy) % 2**64) if copy and seed is not None else self.params


def _with_index(on_output: Callable[[Output], None], index: int, output: Output) -> None:
    on_output(replace(output, index=index))


@dataclass(frozen=True)
class EncoderJob:
    task: EncoderTask[Any]
    writer: ReplyWriter
    copies: ClassVar[int] = 1

    def requests(self, on_output: Callable[[Output], None], timeline: Timeline) -> list[EncoderRequest[Any]]:
        return [EncoderRequest(self.task, on_output, timeline)]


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
