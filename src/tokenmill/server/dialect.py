"""What a wire protocol supplies, so that `Exchange` can run its requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from starlette.responses import Response

from tokenmill.errors import InvalidRequestError
from tokenmill.server.failures import HttpError
from tokenmill.types.request import Output, Request
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import Timeline

if TYPE_CHECKING:
    from tokenmill.llm.host import ServedModel

_MAX_CHARS_PER_TOKEN = 32  # real text averages about 4
_ALWAYS_TOKENISED_CHARS = 2**17  # quick enough, and lets the refusal state the exact number of tokens


@dataclass(kw_only=True)
class Call:
    """What is known of a request so far. A dialect sets `model` and `stream` early, so that refusals record them."""

    id: str
    timeline: Timeline
    models: Mapping[str, "ServedModel"]
    model: "ServedModel | None" = None
    stream: bool = False


class ReplyWriter(Protocol):
    """Builds one reply. Each bytes value of a stream is sent as one HTTP chunk, or not at all if it is empty."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The content type, and whatever else the protocol sends."""

    def chunk(self, outputs: Sequence[Output]) -> bytes:
        """A stream's outputs since the last call. This is the hot path."""

    def finish(self, outputs: Sequence[Output], request: Request) -> bytes:
        """A stream's remaining outputs, or all outputs of an unstreamed reply. The last ends in "stop" or "length"."""

    def fail(self, error: HttpError) -> bytes:
        """The end of a stream that failed after its status was sent."""


@dataclass(frozen=True)
class Job:
    prompt_ids: list[int]
    params: SamplingParams
    writer: ReplyWriter


class Dialect(Protocol):
    @property
    def id_prefix(self) -> str: ...

    def prepare(self, call: Call, body: bytes) -> Job:
        """Parses, templates and tokenises, on a worker thread. Raises RequestError or HttpError."""

    def refuse(self, error: HttpError) -> Response:
        """The reply to a request that failed before anything was sent."""


def check_prompt_chars(model: "ServedModel", num_chars: int, param: str) -> None:
    """Refuses a hopeless prompt before megabytes are tokenised."""
    context = model.info.max_context
    limit = max(context * _MAX_CHARS_PER_TOKEN, _ALWAYS_TOKENISED_CHARS)
    if num_chars > limit:
        raise InvalidRequestError(
            f"The prompt has {num_chars} characters, far more than the context of {context} tokens can hold "
            f"(the limit is {limit} characters). Shorten it.",
            param=param,
            code="context_length_exceeded",
        )
