"""Inferflow's two forms of request, a query or a list of messages, and its two forms of reply."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from tokenmill.images.parts import refuse_images
from tokenmill.llm import prompts
from tokenmill.llm.base_request import BaseRequest
from tokenmill.llm.checks import check_prompt_chars
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.request import EncoderRequest, Request
from tokenmill.server.dialect import Dialect
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.models import find_entry
from tokenmill.server.protocols.inferflow.replies import ANY_ORIGIN, BUSY, MaskWriter, NativeWriter, native_refusal
from tokenmill.server.protocols.inferflow.requests import in_openai_terms, wants_stream
from tokenmill.server.wire.bodies import ChatBody, GenerationBody
from tokenmill.server.wire.chat_reply import ChatWriter
from tokenmill.server.wire.requests import chat_params, conversation_of, output_constraint_of, sampling_params
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.types.query import Query
from tokenmill.types.request import Prompt

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel


class _InferflowConversation(Conversation):
    def encode(self, model: "ServedModel") -> tuple[Prompt, AnswerFormat]:
        """As in Inferflow, a last message from the assistant is the start of the answer."""
        *earlier, last = self.messages
        if model.info.is_encoder_decoder or model.settings.decoder_template or last["role"] != "assistant":
            return super().encode(model)
        text = last["content"] or ""
        check_prompt_chars(model.info, len(text), "messages")
        start = model.tokenizer.encode(text, add_special=False, parse_special=False)
        prompt, answer_format = Conversation.encode(replace(self, messages=earlier), model)
        return Prompt(prompt.ids + start), answer_format


def _native(http: HttpRequest, fields: dict[str, Any]) -> tuple[BaseRequest, NativeWriter]:
    """Only sampling is honoured, because Inferflow's own reply has no place for tools, choices or reasoning."""
    http.stream = wants_stream(fields, default=True)
    model = _choose_model(http, fields)
    if model.info.task == "fill-mask":
        masks = EncoderRequest(model, prompts.masks_of_query(model, _query(model, fields)))
        return masks, MaskWriter(http, masks)
    translated, warning = in_openai_terms(fields, model, supported=(), stream=http.stream)
    if "messages" in fields:
        body = ChatBody.parse(translated)
        params = chat_params(body, model)
        prompt, _ = _conversation(body, model).encode(model)
        request = Request(model, [prompt], params, answer_format=prompts.plain_chat_format(model))
    else:
        request = _query_request(model, fields, translated)
    return request, NativeWriter(http, request, warning)


def _openai_style(http: HttpRequest, fields: dict[str, Any]) -> tuple[Request, ChatWriter]:
    # Inferflow streams unless told not to, but OpenAI's own clients cannot read a stream that they did not ask for.
    is_openai_client = "OpenAI/" in http.raw.headers.get("user-agent", "")
    http.stream = wants_stream(fields, default=not is_openai_client)
    model = _choose_model(http, fields)
    supported = ChatBody.model_fields if "messages" in fields else ()
    translated, warning = in_openai_terms(fields, model, supported=supported, stream=http.stream)
    if "messages" in fields:
        body = ChatBody.parse(translated)
        params = chat_params(body, model)
        request = Request(model, _conversation(body, model), params, n=body.n)
        writer = ChatWriter(http, request, logprobs=body.logprobs, include_usage=body.wants_usage)
    else:
        request = _query_request(model, fields, translated)
        writer = ChatWriter(http, request)
    warned = {"x-tokenmill-warning": warning.encode("unicode_escape").decode()} if warning else {}
    writer.headers = {**writer.headers, **ANY_ORIGIN, **warned}
    return request, writer


def _openai_style_refusal(error: HttpError, stream: bool) -> Response:
    response = error_response(replace(error, code=BUSY) if error.error_class == "overload" else error)
    response.headers.update(ANY_ORIGIN)
    return response


NATIVE = Dialect("query-", _native, native_refusal, streams_by_default=True)
OPENAI_STYLE = Dialect("chatcmpl-", _openai_style, _openai_style_refusal)


def _choose_model(http: HttpRequest, fields: Mapping[str, Any]) -> "ServedModel":
    """Inferflow ignores the name of the model, so an unknown one gets the default instead of an error."""
    name = fields.get("model")
    entry = find_entry(http.raw, name if isinstance(name, str) and http.models.find(name) else None)
    return http.choose_model(entry.name, entry.task)  # The same request generates or fills masks, as the model can.


def _conversation(body: ChatBody, model: "ServedModel") -> Conversation:
    conversation = conversation_of(body, model, output_constraint_of(body))
    refuse_images(conversation.messages, "Inferflow's routes take none. Use /v1/chat/completions")
    return replace(_InferflowConversation(**vars(conversation)), continues=False)


def _query_request(model: "ServedModel", fields: Mapping[str, Any], translated: Mapping[str, Any]) -> Request:
    prompt = prompts.from_query(model, _query(model, fields))
    return Request(model, [prompt], sampling_params(GenerationBody.parse(translated), model, None))


def _query(model: "ServedModel", fields: Mapping[str, Any]) -> Query:
    query = Query.from_fields(fields)
    check_prompt_chars(model.info, len(query.system_prompt) + len(query.text) + len(query.res_prefix), "text")
    return query
