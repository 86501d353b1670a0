"""Turns OpenAI's two generation requests into jobs for the engine."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from tokenmill.errors import InvalidRequestError
from tokenmill.llm import prompts
from tokenmill.llm.checks import check_prompt_chars
from tokenmill.server.body import parse_object
from tokenmill.server.dialect import Call, Job
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.openai.params import sampling_params
from tokenmill.server.openai.replies import ChatWriter, CompletionWriter
from tokenmill.server.openai.schema import ChatBody, CompletionBody, GenerationBody, Message
from tokenmill.server.openai.unsupported import refuse_unsupported
from tokenmill.types.observation import Task
from tokenmill.types.query import Query
from tokenmill.types.request import Prompt

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

DEFAULT_COMPLETION_TOKENS = 16


def find_model(models: Mapping[str, "ServedModel"], name: object, task: Task = "generate") -> "ServedModel":
    """Without a name, the first that can do the task, or else the first of all."""
    if name in (None, ""):
        return min(models.values(), key=lambda model: model.info.task != task)
    if not isinstance(name, str):
        raise InvalidRequestError("model must be a string.", param="model")
    return named_model(models, name)


def named_model(models: Mapping[str, "ServedModel"], name: str) -> "ServedModel":
    if name not in models:
        message = f"The model {reprlib.repr(name)} is not served here. Choose from: {', '.join(models)}."
        raise HttpError(404, "model_not_found", message, param="model")
    return models[name]


class OpenAIDialect(ABC):
    def prepare(self, call: Call, body: bytes) -> Job:
        return self.prepare_fields(call, parse_object(body))

    def prepare_fields(self, call: Call, fields: Mapping[str, Any]) -> Job:
        call.stream = fields.get("stream") is True
        call.model = find_model(call.models, fields.get("model"))
        refuse_unsupported(fields)
        return self.job(call, call.model, fields)

    @abstractmethod
    def job(self, call: Call, model: "ServedModel", fields: Mapping[str, Any]) -> Job: ...

    def refuse(self, error: HttpError) -> Response:
        return error_response(error)


class CompletionDialect(OpenAIDialect):
    id_prefix = "cmpl-"

    def job(self, call: Call, model: "ServedModel", fields: Mapping[str, Any]) -> Job:
        body = CompletionBody.parse(fields)
        params = sampling_params(body, model, DEFAULT_COMPLETION_TOKENS)
        if isinstance(body.prompt, str):
            check_prompt_chars(model.info, len(body.prompt), "prompt")
        templates = Query(
            encoder_input_template=body.encoder_input_template, decoder_input_template=body.decoder_input_template
        )
        prompt = prompts.from_text(model, body.prompt, add_special=body.add_special_tokens, templates=templates)
        return Job(prompt, params, CompletionWriter(call, model.info.name, _wants_usage(body)))


class ChatDialect(OpenAIDialect):
    id_prefix = "chatcmpl-"

    def job(self, call: Call, model: "ServedModel", fields: Mapping[str, Any]) -> Job:
        body = ChatBody.parse(fields)
        params = sampling_params(body, model, None)
        messages = [_template_input(message, index) for index, message in enumerate(body.messages)]
        check_prompt_chars(model.info, sum(len(str(value)) for each in messages for value in each.values()), "messages")
        return Job(self.encode(model, messages), params, ChatWriter(call, model.info.name, _wants_usage(body)))

    def encode(self, model: "ServedModel", messages: Sequence[Mapping[str, Any]]) -> Prompt:
        return prompts.from_messages(model, messages)


def _template_input(message: Message, index: int) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        param = f"messages[{index}].content"
        raise InvalidRequestError(f"{param}: only an assistant's message may be without content.", param=param)
    role = "system" if message.role == "developer" else message.role
    return {**message.model_dump(exclude_none=True), "role": role, "content": message.content}


def _wants_usage(body: GenerationBody) -> bool:
    return bool(body.stream_options and body.stream_options.include_usage)
