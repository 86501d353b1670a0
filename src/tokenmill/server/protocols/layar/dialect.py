"""Translates the body of a request to `/generate` into a question for the documents."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from tokenmill.errors import InvalidRequestError
from tokenmill.llm.request import Request
from tokenmill.rag.answering.prompt import PlainConversation
from tokenmill.rag.answering.question import DEFAULT_ANSWER_TOKENS, DEFAULT_HITS, Message, Question
from tokenmill.server.dialect import Dialect
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.models import split_documents_suffix
from tokenmill.server.protocols.layar.reply import GenerateWriter
from tokenmill.server.protocols.layar.schema import DocumentRetriever, GenerateBody, Source
from tokenmill.server.retrieval.step import DocumentStep
from tokenmill.server.wire.bodies import GenerationBody
from tokenmill.server.wire.requests import sampling_params
from tokenmill.server.wire.unsupported import refuse_unsupported

T = TypeVar("T")

_RANDOMNESS = ("temperature", "top_k", "top_p", "min_p", "decoding_strategy")
_SAMPLING = GenerationBody.model_fields.keys() - {"model", "stream", "return_logits"}
_MAX_IGNORED_NAMED = 20


def translate(http: HttpRequest, fields: dict[str, Any]) -> tuple[Request, GenerateWriter]:
    http.stream = fields.get("stream") is True
    name, _ = split_documents_suffix(http.models, fields.get("model"))
    model = http.choose_model(name)
    refuse_unsupported(fields, _SAMPLING | GenerateBody.model_fields.keys())
    sampling = {name: fields.pop(name) for name in _SAMPLING if name in fields}
    if not sampling.keys() & _RANDOMNESS:
        sampling["temperature"] = 0  # An answer should repeat what its sources say, so it takes no chances unasked.
    options = GenerationBody.parse(sampling)
    params = sampling_params(options, model, DEFAULT_ANSWER_TOKENS)
    body = GenerateBody.parse(fields)
    question = _question(body)
    request = Request(model, PlainConversation(question.messages), params)
    http.documents = DocumentStep(http.raw, request, question, options.token_limit, collection=body.collection)
    ignored = list(dict.fromkeys(_ignored(body, "")))[:_MAX_IGNORED_NAMED]
    warnings = [f"These fields have no effect here: {', '.join(ignored)}."] if ignored else []
    return request, GenerateWriter(http, http.documents, warnings)


GENERATE = Dialect("gen-", translate)


def _question(body: GenerateBody) -> Question:
    for index, source in enumerate(body.sources):
        _check_source(source, f"sources[{index}]")
    nested = body.retriever.document or DocumentRetriever()
    is_summary = body.task == "summarize"
    chunking = body.summarize if is_summary else body.conversation
    ids = [source.document_id for source in body.sources if source.document_id] + (body.document_ids or [])
    names_sources = bool(body.sources) or body.document_ids is not None
    num_hits = _first(body.num_hits, nested.num_hits)
    return Question(
        messages=_messages(body),
        task=body.task,
        document_ids=ids if names_sources else None,
        raw_texts=[source.raw_text for source in body.sources if source.raw_text],
        where=_first(body.filter, nested.lookup_filter) or {},
        num_hits=DEFAULT_HITS if num_hits is None else num_hits,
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
    """Names the fields, at any depth, that the body has and our schema does not."""
    if isinstance(value, list):
        for item in value:
            yield from _ignored(item, prefix)
    elif isinstance(value, BaseModel):
        yield from (prefix + name[:80] for name, extra in (value.model_extra or {}).items() if extra is not None)
        for name in type(value).model_fields:
            yield from _ignored(getattr(value, name), f"{prefix}{name}.")
