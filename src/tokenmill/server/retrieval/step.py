"""Answering from documents, as a step that a request may ask for between its translation and the engine."""

import re
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, Self

from starlette.requests import Request as RawRequest
from typing_extensions import TypedDict

from tokenmill.images.parts import refuse_images
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.request import Request
from tokenmill.rag.answering.citations import citation, list_sources
from tokenmill.rag.answering.grounding import Grounding
from tokenmill.rag.answering.question import DEFAULT_CHUNK_SIZE, Message, Question
from tokenmill.rag.answering.stopwatch import Stopwatch
from tokenmill.rag.results import Passage
from tokenmill.server.models import DOCUMENTS_SUFFIX
from tokenmill.server.retrieval import collections
from tokenmill.server.retrieval.schema import ChatExtras
from tokenmill.types.observation import RetrievalRecord, Timing

PROVIDER = "tokenmill"

_HEADING = "\n\nSources:\n"
_SOURCE_LINES = re.compile(r"(?:- \[\d+\].*\n?)+")


class UsedChunk(TypedDict):
    documentId: str
    chunkId: str
    provider: str
    text: str
    start: int
    end: int
    score: float | None
    number: int
    relevance: float | None
    name: str
    pages: list[int]
    sheet: str | None
    slide: int | None
    heading: str | None
    attachment: str | None
    citation: str  # This is the name and the place in words.
    excerpt: str


class DocumentStep:
    """A dialect asks for the step by putting one of these into `http.documents`, and may report its results.

    It is made as soon as the body is parsed, so that the wait for a worker is told apart from the work.
    """

    def __init__(
        self,
        raw: RawRequest,
        request: Request,
        question: Question,
        max_tokens: int | None,
        *,
        collection: str | None = None,
        lists_sources: bool = False,
    ) -> None:
        """With `lists_sources` the answer's text ends with its sources, since that is all that most front ends show."""
        reads_store = question.document_ids is None or len(question.document_ids) > 0
        self._library = (collections.to_read if reads_store else collections.to_read_if_allowed)(raw, collection)
        self.grounding = Grounding(request, question, max_tokens, Stopwatch(raw.state.timeline.started))
        self.workers: Executor = raw.app.state.retrieval.answerers  # The step may take minutes, so it has its own.
        self.record: RetrievalRecord | None = None  # `finish` sets it.
        self._state = raw.app.state
        self._lists_sources = lists_sources
        self.grounding.stopwatch.lap("process_input_data")

    @classmethod
    def for_chat(cls, raw: RawRequest, request: Request, fields: Mapping[str, Any], max_tokens: int | None) -> Self:
        """Makes the step for a chat with NAME+documents[:COLLECTION]. The body's `fields` may hold search options."""
        assert isinstance(request.input, Conversation)
        refuse_images(request.input.messages, f"an answer from documents takes none. Leave out {DOCUMENTS_SUFFIX}")
        messages = [_without_sources(message) for message in request.input.messages]
        extras = ChatExtras.parse(fields)
        question = Question(messages=messages, **extras.options().model_dump(exclude={"collection"}))
        _, colon, in_name = fields["model"].rpartition(DOCUMENTS_SUFFIX)[2].partition(":")
        collection = collections.named(raw, in_name if colon else None, extras.collection, extras.retrieval.collection)
        return cls(raw, request, question, max_tokens, collection=collection, lists_sources=True)

    def run(self) -> None:
        grounding = self.grounding
        grounding.stopwatch.lap("queue")
        grounding.apply(self._library)
        if self._lists_sources and grounding.used:
            lines = list_sources((each.number, _as_text(citation(each.name, each.place))) for each in grounding.used)
            grounding.request.footer = _HEADING + "\n".join(f"- {line}" for line in lines)
        grounding.request.prepare()

    def finish(self) -> None:
        """Counts a completed answer in the model's running timings."""
        grounding, request = self.grounding, self.grounding.request
        seconds = grounding.stopwatch.finish(request.timeline)
        self.record = RetrievalRecord(
            timings=self._state.telemetry.timings.add(request.model.info.name, seconds),
            num_hits=grounding.question.num_hits,
            chunk_size=grounding.question.chunk_size or DEFAULT_CHUNK_SIZE,
            chunks_used=len(grounding.used),
            raw_text_tokens=grounding.raw_text_tokens,
        )

    @property
    def model_name(self) -> str:
        return self.grounding.request.model.info.name + collections.model_suffix(self._library.collection)

    @property
    def timings(self) -> Mapping[str, Timing]:
        return self.record.timings if self.record else {}

    @property
    def chunks_used(self) -> list[UsedChunk]:
        return [_chunk(passage) for passage in self.grounding.used]

    @property
    def citations(self) -> list[str]:
        """Names the document of each passage, in the order of their numbers in the prompt."""
        return [passage.document_id for passage in sorted(self.grounding.used, key=lambda passage: passage.number)]


def _chunk(passage: Passage) -> UsedChunk:
    return {
        "documentId": passage.document_id,
        "chunkId": f"{passage.document_id}#{passage.start}-{passage.end}",
        "provider": PROVIDER,
        "text": passage.text,
        "start": passage.start,
        "end": passage.end,
        "score": passage.score,
        "number": passage.number,
        "relevance": passage.relevance,
        "name": passage.name,
        "pages": passage.pages,
        "sheet": passage.sheet,
        "slide": passage.slide,
        "heading": passage.heading,
        "attachment": passage.attachment,
        "citation": citation(passage.name, passage.place),
        "excerpt": passage.excerpt,
    }


def _as_text(cited: str) -> str:
    """Front ends render Markdown, in which a document's name or heading must not become a link, an image or a tag."""
    return re.sub(r"[\\\[<]", r"\\\g<0>", cited)


def _without_sources(message: Message) -> Message:
    """Front ends send our list of sources back. The model would imitate it, and the prefix cache would miss."""
    if message["role"] == "assistant" and message["content"]:
        answer, heading, sources = message["content"].rpartition(_HEADING)
        if heading and _SOURCE_LINES.fullmatch(sources):
            return {**message, "content": answer}
    return message
