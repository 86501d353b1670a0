"""POST /generate, in the shape of Certara Layar's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.answering.question import DEFAULT_ANSWER_TOKENS, DEFAULT_HITS, Message, Question
from tokenmill.rag.library import Library
from tokenmill.server.body import parse_object
from tokenmill.server.dialect import Call, Job, SlowJob
from tokenmill.server.failures import HttpError, error_json, error_response
from tokenmill.server.openai.dialects import find_model
from tokenmill.server.openai.params import sampling_params
from tokenmill.server.openai.replies import DONE, STREAM_HEADERS, to_json
from tokenmill.server.openai.schema import GenerationBody
from tokenmill.server.openai.unsupported import refuse_unsupported
from tokenmill.server.retrieval.answer import PendingAnswer
from tokenmill.server.retrieval.chat import without_suffix
from tokenmill.server.retrieval.schema import DocumentRetriever, GenerateBody, Source
from tokenmill.server.retrieval.workers import Workers
from tokenmill.server.timings import usage
from tokenmill.types.request import AnyRequest, Output

T = TypeVar("T")

_RANDOMNESS = ("temperature", "top_k", "top_p", "min_p", "decoding_strategy")
_SAMPLING = GenerationBody.model_fields.keys() - {"model", "stream", "return_logits"}
_MAX_IGNORED_NAMED = 20


class GenerateDialect:
    id_prefix = "gen-"

    def __init__(self, http: HttpRequest, library: Library, workers: Workers) -> None:
        self._http, self._library, self._workers = http, library, workers

    def prepare(self, call: Call, body: bytes) -> SlowJob:
        fields = parse_object(body)
        call.stream = fields.get("stream") is True
        call.model = model = find_model(call.models, without_suffix(call, fields.get("model")))
        refuse_unsupported(fields, _SAMPLING | GenerateBody.model_fields.keys())
        sampling = {name: fields.pop(name) for name in _SAMPLING if name in fields}
        # An answer should repeat what its sources say, so it takes no chances unless it is asked to.
        options = GenerationBody.parse(sampling if sampling.keys() & _RANDOMNESS else sampling | {"temperature": 0})
        params = sampling_params(options, model, DEFAULT_ANSWER_TOKENS)
        given = GenerateBody.parse(fields)
        answer = PendingAnswer(self._http, call, _question(given))

        def job() -> Job:
            grounding = answer.ground(self._library, options.max_completion_tokens or options.max_tokens)
            if ignored := list(dict.fromkeys(_ignored(given, "")))[:_MAX_IGNORED_NAMED]:
                grounding.warnings.append(f"These fields have no effect here: {', '.join(ignored)}.")
            return Job(grounding.layout.prompt(grounding.shown), params, _Writer(call, model.info.name, answer))

        return SlowJob(job, self._workers)

    def refuse(self, error: HttpError) -> Response:
        return error_response(error)


def _question(body: GenerateBody) -> Question:
    for index, source in enumerate(body.sources):
        _check_source(source, f"sources[{index}]")
    nested = body.retriever.document or DocumentRetriever()
    is_summary = body.task == "summarize"
    chunking = body.summarize if is_summary else body.conversation
    ids = [source.document_id for source in body.sources if source.document_id] + (body.document_ids or [])
    return Question(
        messages=_messages(body),
        task=body.task,
        document_ids=ids if body.sources or body.document_ids is not None else None,
        raw_texts=[source.raw_text for source in body.sources if source.raw_text],
        where=_first(body.filter, nested.lookup_filter) or {},
        num_hits=DEFAULT_HITS if (num_hits := _first(body.num_hits, nested.num_hits)) is None else num_hits,
        chunk_size=_first(body.chunk_size, chunking.chunk_size),
        mode=body.mode,
        rerank=_first(body.rerank, nested.reranker),
        min_similarity=_first(body.min_similarity, nested.relevance_threshold),
        search_text=body.rag_query,
        skip_search=body.rag_skip_enabled,
        instructions=body.prompts.summarization if is_summary else None,
    )


def _messages(body: GenerateBody) -> list[Message]:
    system = [{"role": "system", "content": body.prompts.system}] if body.prompts.system else []
    turns = [{"role": "user" if turn.type == "user" else "assistant", "content": turn.content} for turn in body.history]
    content = "Summarise the text." if body.task == "summarize" and not body.content.strip() else body.content
    return [*system, *turns, {"role": "user", "content": content}]


def _check_source(source: Source, param: str) -> None:
    """Some clients send an empty string for each field that they do not use."""
    if source.saved_list_id:
        message = f"{param}: there are no saved lists here. Name each documentId, or filter by metadata."
        raise InvalidRequestError(message, param=param)
    if not (source.document_id or source.raw_text):
        raise InvalidRequestError(f"{param} needs a documentId or a rawText.", param=param)


def _first(flat: T | None, nested: T | None) -> T | None:
    return nested if flat is None else flat


def _ignored(value: object, prefix: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _ignored(item, prefix)
    elif isinstance(value, BaseModel):
        yield from (prefix + name[:80] for name, extra in (value.model_extra or {}).items() if extra is not None)
        for name in type(value).model_fields:
            yield from _ignored(getattr(value, name), f"{prefix}{name}.")


class _Writer:
    """A stream's last event is the whole reply, but for the content that went before it."""

    def __init__(self, call: Call, model_name: str, answer: PendingAnswer) -> None:
        self.headers: Mapping[str, str] = STREAM_HEADERS if call.stream else {"content-type": "application/json"}
        self._call, self._model_name, self._answer = call, model_name, answer

    def chunk(self, outputs: Sequence[Output]) -> bytes:
        return b"".join([_event({"content": output.text}) for output in outputs if output.text])

    def finish(self, outputs: Sequence[Output], request: AnyRequest) -> bytes:
        earlier, last = (outputs[:-1], outputs[-1:]) if self._call.stream else ((), outputs)
        ids = list(dict.fromkeys(passage.document_id for passage in self._answer.grounding.used))
        reply = {
            "content": "".join(output.text for output in last),
            "type": "system",  # as in messageHistory, to which a client can append the reply as it is
            "id": self._call.id,
            "model": self._model_name,
            "finish_reason": outputs[-1].finish_reason,
            "usage": usage(request),
            "draft_n": request.drafted_tokens,  # beside `timings`, every entry of which is a step
            "draft_n_accepted": request.accepted_tokens,
            "sourcesUsed": ids,
            "documentsUsed": [{"id": each, "provider": "tokenmill"} for each in ids],
            **self._answer.finish(request),
        }
        return self.chunk(earlier) + _event(reply) + DONE if self._call.stream else to_json(reply).encode()

    def fail(self, error: HttpError) -> bytes:
        return b"data: " + error_json(error) + b"\n\n" + DONE


def _event(fields: Mapping[str, Any]) -> bytes:
    return f"data: {to_json(fields)}\n\n".encode()
