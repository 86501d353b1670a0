"""Inferflow's two forms of request, and its two forms of reply."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from tokenmill.llm import prompts
from tokenmill.llm.checks import check_prompt_chars
from tokenmill.llm.conversation import Conversation
from tokenmill.server.body import parse_object
from tokenmill.server.dialect import Call, EncoderJob, Job
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.inferflow.replies import ANY_ORIGIN, BUSY, MaskWriter, NativeWriter, native_refusal
from tokenmill.server.inferflow.requests import translate, wants_stream
from tokenmill.server.openai.choices import ChatChoice
from tokenmill.server.openai.dialects import ChatDialect, CompletionDialect, find_model
from tokenmill.server.openai.replies import ChatWriter
from tokenmill.server.openai.schema import ChatBody
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.types.query import Query
from tokenmill.types.request import Prompt

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel


class NativeDialect:
    id_prefix = "query-"

    def __init__(self) -> None:
        self._call: Call | None = None

    def prepare(self, call: Call, body: bytes) -> Job | EncoderJob:
        self._call = call
        model, fields = _open(call, body, stream=True)
        if model.info.task == "fill-mask":
            return EncoderJob(prompts.masks_of_query(model, _query(model, fields)), MaskWriter(call, None))
        job, warning = _job(call, model, fields)
        return replace(job, writer=NativeWriter(call, warning))

    def refuse(self, error: HttpError) -> Response:
        return native_refusal(error, stream=self._call is None or self._call.stream)


class OpenAIStyleDialect:
    id_prefix = ChatDialect.id_prefix

    def __init__(self, *, stream: bool) -> None:
        self._stream_by_default = stream

    def prepare(self, call: Call, body: bytes) -> Job:
        model, fields = _open(call, body, stream=self._stream_by_default)
        job, warning = _job(call, model, fields, ChatBody.model_fields if "messages" in fields else ())
        writer = job.writer
        if not isinstance(writer, ChatWriter):
            writer = ChatWriter(call, [ChatChoice(call, AnswerFormat(model.tokenizer))])
        warned = {"x-tokenmill-warning": warning.encode("unicode_escape").decode()} if warning else {}
        writer.headers = {**writer.headers, **ANY_ORIGIN, **warned}
        return replace(job, writer=writer)

    def refuse(self, error: HttpError) -> Response:
        response = error_response(replace(error, code=BUSY) if error.error_class == "overload" else error)
        response.headers.update(ANY_ORIGIN)
        return response


class _Messages(ChatDialect):
    def encode(self, model: "ServedModel", conversation: Conversation) -> tuple[Prompt, AnswerFormat]:
        """As in Inferflow, a last message from the assistant is the start of the answer."""
        messages, conversation = conversation.messages, replace(conversation, continues=False)
        if model.info.is_encoder_decoder or model.settings.decoder_template or messages[-1]["role"] != "assistant":
            return super().encode(model, conversation)
        text = messages[-1]["content"] or ""
        check_prompt_chars(model.info, len(text), "messages")
        start = model.tokenizer.encode(text, add_special=False, parse_special=False)
        prompt, answer_format = super().encode(model, replace(conversation, messages=messages[:-1]))
        return Prompt(prompt.ids + start), answer_format


def _open(call: Call, body: bytes, *, stream: bool) -> tuple["ServedModel", dict[str, Any]]:
    call.stream = stream
    fields = parse_object(body)
    call.stream = wants_stream(fields, stream)
    name = fields.get("model")
    call.model = find_model(call.models, name if isinstance(name, str) and name in call.models else None)
    return call.model, fields


def _job(
    call: Call, model: "ServedModel", fields: Mapping[str, Any], supported: Collection[str] = ()
) -> tuple[Job, str | None]:
    """The job as OpenAI's routes would answer it, and a warning for the client.

    Beyond sampling, only the `supported` parameters are honoured: Inferflow's own reply has no place for the rest.
    """
    translation = translate(
        fields,
        supported,
        stream=call.stream,
        context=model.info.max_context,
        has_own_strategy=bool(model.settings.strategy),
    )
    if "messages" in fields:
        return _Messages().job(call, model, translation.fields), translation.warning
    prompt = prompts.from_query(model, _query(model, fields))
    job = CompletionDialect().job(call, model, translation.fields | {"prompt": prompt.ids})
    return replace(job, prompt=prompt), translation.warning


def _query(model: "ServedModel", fields: Mapping[str, Any]) -> Query:
    query = Query.from_fields(fields)
    check_prompt_chars(model.info, len(query.system_prompt) + len(query.text) + len(query.res_prefix), "text")
    return query
