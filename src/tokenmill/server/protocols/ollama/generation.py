"""Translates the bodies of /api/chat and /api/generate."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tokenmill.errors import InvalidRequestError
from tokenmill.images.parts import Content, ImageReader, joined
from tokenmill.llm import prompts
from tokenmill.llm.base_request import BaseRequest
from tokenmill.llm.checks import check_prompt_chars
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.infill import Infill
from tokenmill.llm.request import EmptyRequest, Request
from tokenmill.server.dialect import Dialect
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.protocols.ollama.models import served_name
from tokenmill.server.protocols.ollama.replies import ChatWriter, GenerateWriter, refuse
from tokenmill.server.protocols.ollama.schema import AnswerBody, OllamaChatBody, OllamaGenerateBody, OllamaMessage
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.bodies import ConversationBody, GenerationBody
from tokenmill.server.wire.requests import conversation_of, reasoning_fields, sampling_params
from tokenmill.server.wire.unsupported import refuse_unsupported
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.output_constraints import ANY_OBJECT, OutputConstraint, json_constraint
from tokenmill.text.structure.reasoning import knows_reasoning
from tokenmill.types.request import Prompt
from tokenmill.types.sampling import SamplingParams

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

_EFFORTS: dict[object, str] = {
    True: "medium",
    False: "none",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "max": "high",
}
_BARE_TEMPLATE = "{{.Prompt}}"  # Editors send this to have their prompt taken as it is.


class _Options(GenerationBody):
    """Ollama's other options, such as num_ctx and num_thread, set up its runner and are ignored."""

    num_predict: int = -1
    repeat_last_n: int = -1


def _chat(http: HttpRequest, fields: dict[str, Any]) -> tuple[BaseRequest, ChatWriter]:
    model, body = _choose_model(http, fields), OllamaChatBody.parse(fields)
    request: BaseRequest = EmptyRequest(model)
    if body.messages:
        last = body.messages[-1]
        conversation = {
            "messages": _messages(body.messages),
            "tools": [{"type": "function", **tool} for tool in body.tools],
            "continue_final_message": last.role == "assistant" and bool(last.content) and not last.tool_calls,
        }
        request = Request(model, _conversation(model, body, conversation), _params(model, body))
    return request, ChatWriter(http, request, body)


def _generate(http: HttpRequest, fields: dict[str, Any]) -> tuple[BaseRequest, GenerateWriter]:
    model, body = _choose_model(http, fields), OllamaGenerateBody.parse(fields)
    request = _generation(model, body) if body.prompt or body.suffix or body.images else EmptyRequest(model)
    return request, GenerateWriter(http, request, body)


CHAT = Dialect("ollama-", _chat, refuse, streams_by_default=True, takes_images=True)
GENERATE = Dialect("ollama-", _generate, refuse, streams_by_default=True, takes_images=True)


def _choose_model(http: HttpRequest, fields: dict[str, Any]) -> "ServedModel":
    http.stream = fields.get("stream") is not False
    return http.choose_model(served_name(http.models, fields.get("model")))


def _generation(model: "ServedModel", body: OllamaGenerateBody) -> Request:
    if body.template and "".join(body.template.split()) != _BARE_TEMPLATE:
        message = 'template is not supported. Apply it yourself, and send the result with "raw": true.'
        raise InvalidRequestError(message, param="template", code="unsupported_parameter")
    if body.raw and (body.system or body.context):
        raise InvalidRequestError("A raw prompt takes neither system nor context.", param="raw")
    if body.images and (name := next(filter(dict(body).get, ("raw", "template", "suffix", "context")), None)):
        message = f"images cannot be sent with {name}. Leave it out, or use /api/chat for a conversation."
        raise InvalidRequestError(message, param="images", code="unsupported_parameter")
    params, answer_format = _params(model, body), AnswerFormat(model.tokenizer, _constraint(body))
    if body.suffix and not body.raw:
        infill = Infill.of(model, "suffix")
        prompt, params = infill.prompt(body.prompt, body.suffix), infill.ending(params)
    elif body.raw or body.template or not (model.info.has_chat_template or body.images):
        text = "\n\n".join(filter(None, [body.system, body.prompt]))
        check_prompt_chars(model.info, len(text), "prompt")
        prompt = prompts.from_text(model, text)
    else:
        system = [{"role": "system", "content": body.system}] if body.system else []
        content = _content(body.prompt, body.images, "images", ImageReader())
        conversation = _conversation(model, body, {"messages": [*system, {"role": "user", "content": content}]})
        if not body.context:
            return Request(model, conversation, params)
        prompt, answer_format = conversation.encode(model)
    if body.context:  # These are the tokens of the earlier turns, which have the BOS token already.
        ids = prompt.ids[1:] if prompt.ids[:1] == [model.tokenizer.bos_id] == model.tokenizer.frame[0] else prompt.ids
        prompt = Prompt(body.context + ids, prompt.decoder_ids)
    return Request(model, [prompt], params, answer_format=answer_format)


def _params(model: "ServedModel", body: AnswerBody) -> SamplingParams:
    given = {name: value for name, value in body.options.items() if value is not None}
    refuse_unsupported(given, _Options.model_fields)
    options = _Options.parse(given)
    if options.repeat_last_n == 0:
        options.repeat_penalty = 1.0
    max_tokens = options.num_predict if options.num_predict > 0 else None
    return sampling_params(options, model, max_tokens, top_logprobs=body.top_logprobs)


def _constraint(body: AnswerBody) -> OutputConstraint | None:
    if not body.format:
        return None
    return json_constraint(body.format if isinstance(body.format, dict) else ANY_OBJECT, "format")


def _conversation(model: "ServedModel", body: AnswerBody, fields: JsonObject) -> Conversation:
    if body.think and not knows_reasoning(prompts.chat_template(model)):
        message = f"{model.info.name} does not support thinking. Leave think out."
        raise InvalidRequestError(message, param="think", code="unsupported_parameter")
    reasoning = reasoning_fields(model, _EFFORTS.get(body.think))
    return conversation_of(ConversationBody.parse(fields | reasoning), model, _constraint(body))


def _content(text: str, images: list[str] | None, param: str, reader: ImageReader) -> Content:
    """Ollama shows a model the images before the text."""
    return joined([*(reader.from_base64(each, f"{param}[{index}]") for index, each in enumerate(images or ())), text])


def _messages(messages: Sequence[OllamaMessage]) -> list[JsonObject]:
    """Gives ids to the calls and results that lack them. They depend on the place alone, so every step has the same."""
    translated, reader = [], ImageReader()
    unanswered = defaultdict[str | None, deque[str]](deque)  # The ids are listed by function, and all under None.
    for index, message in enumerate(messages):
        content = _content(message.content or "", message.images, f"messages[{index}].images", reader)
        fields: JsonObject = {"role": message.role, "content": content}
        fields["reasoning_content"] = message.thinking or None
        if message.role == "tool":
            waiting = unanswered[message.tool_name or None]
            fields["tool_call_id"] = message.tool_call_id or (waiting.popleft() if waiting else None)
            fields["name"] = message.tool_name
        elif message.tool_calls:
            unanswered.clear()
            fields["tool_calls"] = []
            for number, call in enumerate(message.tool_calls):
                call_id = call.id or f"call_{index}_{number}"
                fields["tool_calls"].append({"id": call_id, "function": dict(call.function)})
                unanswered[call.function.name].append(call_id)
                unanswered[None].append(call_id)
        translated.append(fields)
    return translated
