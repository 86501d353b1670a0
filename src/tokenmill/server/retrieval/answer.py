"""An answer from documents in the making, as /generate and the chat route both see it."""

from dataclasses import asdict
from typing import Any

from starlette.requests import Request as HttpRequest

from tokenmill.rag.answering.grounding import Grounding
from tokenmill.rag.answering.prompt import Encode
from tokenmill.rag.answering.question import DEFAULT_CHUNK_SIZE, Question
from tokenmill.rag.answering.stopwatch import Stopwatch
from tokenmill.rag.library import Library
from tokenmill.rag.results import Passage
from tokenmill.server.access import require_reader
from tokenmill.server.dialect import Call
from tokenmill.server.failures import shutting_down
from tokenmill.types.observation import RetrievalRecord
from tokenmill.types.request import AnyRequest


class PendingAnswer:
    """Made as soon as the request is parsed, so that the wait for a worker is told apart from the work."""

    grounding: Grounding  # from `ground` on

    def __init__(self, http: HttpRequest, call: Call, question: Question) -> None:
        if question.document_ids is None or question.document_ids:
            require_reader(http)
        self._http, self._call, self._question = http, call, question
        self._stopwatch = Stopwatch(call.timeline.started)
        self._stopwatch.lap("process_input_data")

    def ground(self, library: Library, max_tokens: int | None, encode: Encode | None = None) -> Grounding:
        call, stopwatch = self._call, self._stopwatch
        assert call.model is not None
        stopwatch.lap("queue")
        self._check_wanted()
        self.grounding = Grounding(
            library, call.model, self._question, max_tokens, stopwatch, self._check_wanted, call.side_requests, encode
        )
        return self.grounding

    def finish(self, request: AnyRequest) -> dict[str, Any]:
        """The reply's fields about its sources and its time. Counts the answer in the running timings, once."""
        call, grounding = self._call, self.grounding
        if call.retrieval is None:
            seconds = self._stopwatch.finish(request.timeline)
            call.retrieval = RetrievalRecord(
                timings=self._http.app.state.telemetry.timings.add(grounding.layout.model.info.name, seconds),
                num_hits=self._question.num_hits,
                chunk_size=self._question.chunk_size or DEFAULT_CHUNK_SIZE,
                chunks_used=len(grounding.used),
                raw_text_tokens=grounding.raw_text_tokens,
            )
        return {
            "chunksUsed": [_chunk(passage) for passage in grounding.used],
            "warnings": grounding.warnings,
            "timings": {name: asdict(timing) for name, timing in call.retrieval.timings.items()},
        }

    def _check_wanted(self) -> None:
        if self._call.abandoned.is_set():
            raise shutting_down()  # the only cause that a client can still hear of


def _chunk(passage: Passage) -> dict[str, Any]:
    return {
        "documentId": passage.document_id,
        "chunkId": f"{passage.document_id}#{passage.start}-{passage.end}",
        "provider": "tokenmill",
        "text": passage.text,
        "start": passage.start,
        "end": passage.end,
        "score": passage.score,
        "number": passage.number,
    }
