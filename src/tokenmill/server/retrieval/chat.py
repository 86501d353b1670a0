"""The chat route for the models called NAME+documents."""

import re
from dataclasses import dataclass, replace
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.rag.answering.citations import list_sources
from tokenmill.rag.answering.question import Question
from tokenmill.rag.library import Library
from tokenmill.server.body import parse_object
from tokenmill.server.dialect import Call, Job, SlowJob
from tokenmill.server.failures import HttpError
from tokenmill.server.openai.dialects import ChatDialect, find_model
from tokenmill.server.openai.params import conversation_of
from tokenmill.server.openai.schema import ChatBody, Message
from tokenmill.server.retrieval.answer import PendingAnswer
from tokenmill.server.retrieval.schema import ChatExtras
from tokenmill.server.retrieval.workers import Workers
from tokenmill.types.request import AnyRequest

SUFFIX = "+documents"

_HEADING = "\n\nSources:\n"
_SOURCE_LINES = re.compile(r"(?:- \[\d+\].*\n?)+")


def without_suffix(call: Call, name: object) -> object:
    return name.removesuffix(SUFFIX) if isinstance(name, str) and name not in call.models else name


class DocumentChatDialect:
    """Any other model's request goes to the plain dialect untouched."""

    id_prefix = ChatDialect.id_prefix

    def __init__(self, http: HttpRequest, library: Library, workers: Workers) -> None:
        self._http, self._library, self._workers = http, library, workers
        self._plain = ChatDialect()

    def prepare(self, call: Call, body: bytes) -> Job | SlowJob:
        fields = parse_object(body)
        if (name := without_suffix(call, fields.get("model"))) == fields.get("model"):
            return self._plain.prepare_fields(call, fields)
        call.stream = fields.get("stream") is True
        call.model = model = find_model(call.models, name)
        given, options = ChatBody.parse(fields), ChatExtras.parse(fields).options()
        question = Question(messages=[_message(each) for each in given.messages], **options.model_dump())
        answer = PendingAnswer(self._http, call, question)

        def job() -> Job:
            conversation = conversation_of(given, model)
            grounding = answer.ground(
                self._library,
                given.max_completion_tokens or given.max_tokens,
                lambda messages: replace(conversation, messages=messages).encode(model)[0],
            )
            call.addendum = _Citations(model.info.name + SUFFIX, answer)
            messages = grounding.layout.messages(grounding.shown)
            return self._plain.prepare_fields(call, {**fields, "model": model.info.name, "messages": messages})

        return SlowJob(job, self._workers)

    def refuse(self, error: HttpError) -> Response:
        return self._plain.refuse(error)


@dataclass(frozen=True)
class _Citations:
    model_name: str
    answer: PendingAnswer

    def footer(self, answer: str) -> str:
        """In the text, because that is all that most front ends show."""
        lines = list_sources((passage.number, passage.document_id) for passage in self.answer.grounding.used)
        return _HEADING + "\n".join(f"- {line}" for line in lines) if lines else ""

    def fields(self, request: AnyRequest) -> dict[str, Any]:
        fields = self.answer.finish(request)
        in_prompt_order = sorted(self.answer.grounding.used, key=lambda passage: passage.number)
        return fields | {"citations": [passage.document_id for passage in in_prompt_order]}


def _message(message: Message) -> dict[str, Any]:
    """Without our list of sources, which front ends send back. The model would imitate it, and miss the cache."""
    fields = message.model_dump(exclude_none=True) | {"content": message.content}
    if message.role == "assistant" and message.content:
        answer, heading, sources = message.content.rpartition(_HEADING)
        if heading and _SOURCE_LINES.fullmatch(sources):
            fields["content"] = answer
    return fields | {"role": "system"} if message.role == "developer" else fields
