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
from tokenmill.server.openai.replies import ChatWriter, CompletionWriter
from tokenmill.server.openai.schema import ChatBody, CompletionBody, GenerationBody, Message
from tokenmill.server.openai.unsupported import refuse_unsupported
from tokenmill.types.observation import Task
from tokenmill.types.query import Query
from tokenmill.types.request import Prompt
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.strategy import Strategy

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

DEFAULT_COMPLETION_TOKENS = 16
MAX_LOGITS = 2**23  # values in one reply: 32 MiB before base64
_RANDOM_SEED = -1  # as in vLLM and llama.cpp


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
        fields = parse_object(body)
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
        params = _sampling_params(body, model, DEFAULT_COMPLETION_TOKENS)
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
        params = _sampling_params(body, model, None)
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


def _sampling_params(body: GenerationBody, model: "ServedModel", default_max_tokens: int | None) -> SamplingParams:
    max_tokens = body.max_completion_tokens or body.max_tokens or default_max_tokens
    if body.return_logits:
        _check_logits_allowed(model, max_tokens)
    return SamplingParams(
        max_tokens=max_tokens,
        temperature=body.temperature,
        top_k=body.top_k or 0,
        top_p=1.0 if body.top_p is None else body.top_p,
        seed=None if body.seed == _RANDOM_SEED else body.seed,
        stop=tuple(body.stop),
        ignore_eos=body.ignore_eos,
        strategy=_strategy(body, model.settings.strategy),
        return_logits=body.return_logits,
    )


def _strategy(body: GenerationBody, default: Strategy | None) -> Strategy | None:
    if body.decoding_strategy is None:
        return default if body.top_k is None and body.top_p is None else None
    if body.top_k not in (None, 0, -1) or body.top_p not in (None, 1):
        raise InvalidRequestError(
            "decoding_strategy takes the place of top_k and top_p. Give them as its parameters, "
            'as in {"name": "top_p", "top_p": 0.8, "max_k": 40}.',
            param="decoding_strategy",
        )
    return body.decoding_strategy.inheriting(default)


def _check_logits_allowed(model: "ServedModel", max_tokens: int | None) -> None:
    if not model.settings.allow_logits:
        raise InvalidRequestError(
            "return_logits needs a server started with --allow-logits, or with return_output_tensors in its ini file.",
            param="return_logits",
        )
    limit = MAX_LOGITS // model.info.vocab_size
    if max_tokens is None or max_tokens > limit:
        raise InvalidRequestError(f"With return_logits, set max_tokens to {limit} or less.", param="max_tokens")
