"""Inferflow's two forms of request, and its two forms of reply."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from tokenmill.server.body import parse_object
from tokenmill.server.dialect import Call, Job, check_prompt_chars
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.inferflow.replies import ANY_ORIGIN, BUSY, NativeWriter, native_refusal
from tokenmill.server.inferflow.requests import translate, wants_stream
from tokenmill.server.openai.dialects import ChatDialect, CompletionDialect
from tokenmill.server.openai.replies import ChatWriter
from tokenmill.text.inferflow_template import encode_query
from tokenmill.types.query import Query

if TYPE_CHECKING:
    from tokenmill.llm.host import ServedModel


class NativeDialect:
    id_prefix = "query-"

    def __init__(self) -> None:
        self._call: Call | None = None

    def prepare(self, call: Call, body: bytes) -> Job:
        self._call = call
        job, warning = _prepare(call, body, stream=True)
        return replace(job, writer=NativeWriter(call, warning))

    def refuse(self, error: HttpError) -> Response:
        return native_refusal(error, stream=self._call is None or self._call.stream)


class OpenAIStyleDialect:
    id_prefix = ChatDialect.id_prefix

    def __init__(self, *, stream: bool) -> None:
        self._stream_by_default = stream

    def prepare(self, call: Call, body: bytes) -> Job:
        job, warning = _prepare(call, body, stream=self._stream_by_default)
        assert call.model is not None
        writer = job.writer if isinstance(job.writer, ChatWriter) else ChatWriter(call, call.model.info.name, False)
        warned = {"x-tokenmill-warning": warning.encode("unicode_escape").decode()} if warning else {}
        writer.headers = {**writer.headers, **ANY_ORIGIN, **warned}
        return replace(job, writer=writer)

    def refuse(self, error: HttpError) -> Response:
        response = error_response(replace(error, code=BUSY) if error.error_class == "overload" else error)
        response.headers.update(ANY_ORIGIN)
        return response


class _Messages(ChatDialect):
    def encode(self, model: "ServedModel", messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """As in Inferflow, a last message from the assistant is the start of the answer."""
        if model.settings.decoder_template or messages[-1]["role"] != "assistant":
            return super().encode(model, messages)
        start = model.tokenizer.encode(messages[-1]["content"] or "", add_special=False, parse_special=False)
        return super().encode(model, messages[:-1]) + start


def _prepare(call: Call, body: bytes, *, stream: bool) -> tuple[Job, str | None]:
    """The job as OpenAI's routes would answer it, and a warning for the client."""
    call.stream = stream
    fields = parse_object(body)
    call.stream = wants_stream(fields, stream)
    name = fields.get("model")
    call.model = model = call.models.get(name if isinstance(name, str) else "") or next(iter(call.models.values()))
    translation = translate(
        fields, stream=call.stream, context=model.info.max_context, has_own_strategy=bool(model.settings.strategy)
    )
    if "messages" in fields:
        return _Messages().job(call, model, translation.fields), translation.warning
    query = Query.from_fields(fields)
    check_prompt_chars(model, len(query.system_prompt) + len(query.text) + len(query.res_prefix), "text")
    prompt_ids = encode_query(model.tokenizer, model.settings.decoder_template, query)
    return CompletionDialect().job(call, model, translation.fields | {"prompt": prompt_ids}), translation.warning
