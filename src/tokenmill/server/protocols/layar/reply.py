"""Layar's reply. A stream's last event is the whole reply, except for the content that went before it."""

from collections.abc import Mapping, Sequence
from typing import Literal

from typing_extensions import TypedDict

from tokenmill.llm.events import Event, joined
from tokenmill.server.dialect import ReplyWriter
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.replies import DONE, data_event
from tokenmill.server.retrieval.step import PROVIDER, DocumentStep, UsedChunk
from tokenmill.server.wire.usage import Usage, usage
from tokenmill.types.observation import Timing


class UsedDocument(TypedDict):
    id: str
    name: str
    provider: str


class GenerateReply(TypedDict):
    content: str
    type: Literal["system"]  # This is as in messageHistory, so that a client can append the reply there as it is.
    id: str
    model: str
    finish_reason: Literal["stop", "length"]
    usage: Usage
    draft_n: int  # These two stand beside `timings`, because each entry of that is a step.
    draft_n_accepted: int
    sourcesUsed: list[str]
    documentsUsed: list[UsedDocument]
    chunksUsed: list[UsedChunk]
    foundNothing: bool  # If so, no passage was relevant, and the content says that.
    warnings: list[str]
    timings: Mapping[str, Timing]


class GenerateWriter(ReplyWriter):
    def __init__(self, http: HttpRequest, documents: DocumentStep, warnings: list[str]) -> None:
        super().__init__(http)
        self._documents = documents
        self._warnings = warnings

    def whole(self, events: Sequence[Event]) -> GenerateReply:
        answer, grounding = joined(events), self._documents.grounding
        request = grounding.request
        names = {passage.document_id: passage.name for passage in grounding.used}
        return {
            "content": answer.text,
            "type": "system",
            "id": self.http.id,
            "model": request.model.info.name,
            "finish_reason": "length" if answer.finish_reason == "length" else "stop",
            "usage": usage(request),
            "draft_n": request.last_choice.drafted_tokens,
            "draft_n_accepted": request.last_choice.accepted_tokens,
            "sourcesUsed": list(names),
            "documentsUsed": [{"id": id_, "name": name, "provider": PROVIDER} for id_, name in names.items()],
            "chunksUsed": self._documents.chunks_used,
            "foundNothing": grounding.found_nothing,
            "warnings": grounding.warnings + self._warnings,
            "timings": self._documents.timings,
        }

    def chunk(self, events: Sequence[Event]) -> bytes:
        return b"".join([data_event({"content": event.text}) for event in events if event.parts])

    def last_chunk(self, events: Sequence[Event]) -> bytes:
        return self.chunk(events[:-1]) + data_event(self.whole(events[-1:])) + DONE
