"""What OpenAI's chat and completion replies have in common: a list of choices, streamed one token at a time."""

import base64
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from typing_extensions import TypedDict

from tokenmill.llm.events import Event
from tokenmill.llm.request import Request
from tokenmill.server.dialect import ReplyWriter
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.replies import DONE, data_event, to_json
from tokenmill.server.wire.usage import usage


class Logits(TypedDict):
    shape: tuple[int, int]
    dtype: Literal["float32"]
    base64: str


class LogitsFields(TypedDict, total=False):
    token_ids: Sequence[int]
    logits: Logits


class ReplyHead(TypedDict):
    id: str
    created: int
    model: str


class ChoicesWriter(ReplyWriter):
    chunk_object: ClassVar[str]

    def __init__(self, http: HttpRequest, request: Request, *, include_usage: bool = False) -> None:
        super().__init__(http)
        self.request = request
        self.head: ReplyHead = {
            "id": http.id,
            "created": int(http.timeline.started_unix),
            "model": http.documents.model_name if http.documents else request.model.info.name,
        }
        self._include_usage = include_usage
        # Only the choice differs between the events of two tokens, so what surrounds it is serialised once.
        frame = self._event(["?"], {"usage": None} if include_usage else {}).decode()
        self._before_choice, _, self._after_choice = frame.rpartition('"?"')

    @abstractmethod
    def streamed_choice(self, event: Event) -> Mapping[str, object] | None:
        """Gives what a stream says about one token, or None if there is nothing to say yet."""

    @abstractmethod
    def report(self) -> Mapping[str, object]:
        """Gives the fields that only the end of a reply has, such as `timings`."""

    def chunk(self, events: Sequence[Event]) -> bytes:
        before, after = self._before_choice, self._after_choice
        choices = map(self.streamed_choice, events)
        return "".join([before + to_json(choice) + after for choice in choices if choice]).encode()

    def last_chunk(self, events: Sequence[Event]) -> bytes:
        earlier, last = self.chunk(events[:-1]), [self.streamed_choice(events[-1])]
        if not self._include_usage:
            return earlier + self._event(last, self.report()) + DONE
        totals = {"usage": usage(self.request), **self.report()}
        return earlier + self._event(last, {"usage": None}) + self._event([], totals) + DONE

    def _event(self, choices: Sequence[object], rest: Mapping[str, object]) -> bytes:
        return data_event({**self.head, "object": self.chunk_object, "choices": choices, **rest})


def must_be_sent(event: Event) -> bool:
    """Tells whether a stream reports this token even if it adds no text."""
    return event.finish_reason is not None or event.logits is not None


def logits_fields(event: Event) -> LogitsFields:
    """Logits travel as base64, because printing millions of numbers would hold the GIL for seconds."""
    if event.logits is None:
        return {}
    num_tokens, vocab_size = event.logits.shape
    encoded = base64.b64encode(event.logits.astype("<f4", copy=False).tobytes()).decode()
    return {
        "token_ids": event.token_ids,
        "logits": {"shape": (num_tokens, vocab_size), "dtype": "float32", "base64": encoded},
    }
