"""What a protocol supplies for a route that runs a model. `HttpRequest` does everything else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from tokenmill.llm.base_request import BaseRequest
from tokenmill.llm.events import Event
from tokenmill.server.failures import HttpError, error_json, error_response
from tokenmill.server.replies import DONE, JSON_HEADERS, STREAM_HEADERS, to_json

if TYPE_CHECKING:
    from tokenmill.server.http_request import HttpRequest

# Makes the reply to a request that failed before anything was sent. It is told whether the client expects a stream.
Refuse = Callable[[HttpError, bool], Response]


def refuse_as_openai(error: HttpError, stream: bool) -> Response:
    return error_response(error)


class ReplyWriter(ABC):
    """Writes one reply from a request's events. By default a stream is made of server-sent events, like OpenAI's.

    An unstreamed reply is one call of `whole`. A stream is any number of calls of `chunk`, and then `last_chunk` or
    `fail`. The bytes of each call travel as one HTTP chunk, or not at all if there are none.
    """

    def __init__(self, http: "HttpRequest") -> None:
        self.http = http
        self.headers: Mapping[str, str] = STREAM_HEADERS if http.stream else JSON_HEADERS

    @abstractmethod
    def whole(self, events: Sequence[Event]) -> Mapping[str, object]:
        """Makes the reply from all events. Its return annotation is what the OpenAPI document shows."""

    def encode(self, reply: Any) -> bytes:
        """Serialises what `whole` has made."""
        return to_json(reply).encode()

    def chunk(self, events: Sequence[Event]) -> bytes:
        """Writes the events that have come since the last call. It usually runs once per token, so keep it lean."""
        raise NotImplementedError("This reply is never streamed.")

    def last_chunk(self, events: Sequence[Event]) -> bytes:
        """Writes the remaining events, the last of which ends the request, and then the end of the stream."""
        raise NotImplementedError("This reply is never streamed.")

    def ping(self) -> bytes:
        """Shows a client that the stream is alive while there is nothing to say, as during a long prefill."""
        return b""

    def fail(self, error: HttpError) -> bytes:
        """Ends a stream that failed after its status was sent. A replica calls it in advance, so it changes nothing."""
        return b"data: " + error_json(error) + b"\n\n" + DONE


@dataclass(frozen=True)
class Dialect:
    """How one route words its requests and its replies.

    `translate` gets the body's JSON object on a worker thread, and may raise a RequestError or an HttpError. It sets
    `http.stream` and calls `http.choose_model` before it checks the rest, so that the record of a refusal has both.
    """

    id_prefix: str
    translate: Callable[["HttpRequest", dict[str, Any]], tuple[BaseRequest, ReplyWriter]]
    refuse: Refuse = refuse_as_openai
    streams_by_default: bool = False  # This decides whether a refusal that comes before `translate` is streamed.
    takes_images: bool = False  # If so, the body may be larger by what its images take.
