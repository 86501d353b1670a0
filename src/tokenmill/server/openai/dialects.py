"""Turns completion and chat requests into jobs for the engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from tokenmill.errors import InvalidRequestError, quoted
from tokenmill.llm import prompts
from tokenmill.llm.checks import check_prompt_chars, check_token_ids
from tokenmill.llm.conversation import Conversation, constraint_maker
from tokenmill.server.body import parse_object
from tokenmill.server.dialect import Call, Job
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.openai.choices import ChatChoice, CompletionChoice
from tokenmill.server.openai.params import conversation_of, output_constraint_of, sampling_params
from tokenmill.server.openai.replies import ChatWriter, CompletionWriter
from tokenmill.server.openai.schema import MAX_CHOICES, ChatBody, CompletionBody, GenerationBody
from tokenmill.server.openai.unsupported import refuse_unsupported
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.types.observation import Task
from tokenmill.types.query import Query
from tokenmill.types.request import Prompt

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

DEFAULT_COMPLETION_TOKENS = 16
MAX_ECHOED_LOGPROBS = 2**21  # in one reply, alternatives included


def find_model(models: Mapping[str, "ServedModel"], name: object, task: Task = "generate") -> "ServedModel":
    """Without a name, the first that can do the task, or else the first of all."""
    if name in (None, ""):
        return min(models.values(), key=lambda model: model.info.task != task)
    if not isinstance(name, str):
        raise InvalidRequestError("model must be a string.", param="model")
    return named_model(models, name)


def named_model(models: Mapping[str, "ServedModel"], name: str) -> "ServedModel":
    if name not in models:
        message = f"The model {quoted(name)} is not served here. Choose from: {', '.join(models)}."
        raise HttpError(404, "model_not_found", message, param="model")
    return models[name]


class OpenAIDialect(ABC):
    body_type: type[GenerationBody]

    def prepare(self, call: Call, body: bytes) -> Job:
        return self.prepare_fields(call, parse_object(body))

    def prepare_fields(self, call: Call, fields: Mapping[str, Any]) -> Job:
        call.stream = fields.get("stream") is True
        call.model = find_model(call.models, fields.get("model"))
        refuse_unsupported(fields, self.body_type.model_fields)
        return self.job(call, call.model, fields)

    @abstractmethod
    def job(self, call: Call, model: "ServedModel", fields: Mapping[str, Any]) -> Job: ...

    def refuse(self, error: HttpError) -> Response:
        return error_response(error)


class CompletionDialect(OpenAIDialect):
    id_prefix = "cmpl-"
    body_type = CompletionBody

    def job(self, call: Call, model: "ServedModel", fields: Mapping[str, Any]) -> Job:
        body = CompletionBody.parse(fields)
        if (num_choices := body.n * len(body.prompt)) > MAX_CHOICES:
            message = f"n times the number of prompts is {num_choices}, and the limit is {MAX_CHOICES}."
            raise InvalidRequestError(message, param="n")
        wants_logprobs = body.logprobs is not None and body.logprobs is not False  # 0 asks for the actual tokens'
        params = sampling_params(
            body,
            model,
            DEFAULT_COMPLETION_TOKENS,
            top_logprobs=body.logprobs or 0,
            prompt_logprobs=body.echo and (wants_logprobs or body.max_tokens == 0),
            num_choices=num_choices,
        )
        encoded = [_encode_prompt(model, body, prompt) for prompt in body.prompt]
        if body.echo:
            _check_echo(encoded, body.n * (1 + params.top_logprobs))
        answer_format = AnswerFormat(model.tokenizer, output_constraint_of(body))
        echoes = [_echo(model, *each) if body.echo else ((), "") for each in zip(body.prompt, encoded, strict=True)]
        choices = [
            CompletionChoice(answer_format, logprobs=wants_logprobs, echo_ids=ids, echo_text=text)
            for ids, text in echoes
            for _ in range(body.n)
        ]
        writer = CompletionWriter(call, choices, copies=body.n, include_usage=_wants_usage(body))
        return Job(
            encoded[0], params, writer, constraint_maker(model, encoded[0], answer_format, params), body.n, encoded[1:]
        )


class ChatDialect(OpenAIDialect):
    id_prefix = "chatcmpl-"
    body_type = ChatBody

    def job(self, call: Call, model: "ServedModel", fields: Mapping[str, Any]) -> Job:
        body = ChatBody.parse(fields)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError('top_logprobs needs "logprobs": true.', param="top_logprobs")
        params = sampling_params(body, model, None, top_logprobs=body.top_logprobs, num_choices=body.n)
        prompt, answer_format = self.encode(model, conversation_of(body, model, output_constraint_of(body)))
        choices = [ChatChoice(call, answer_format, logprobs=body.logprobs) for _ in range(body.n)]
        writer = ChatWriter(call, choices, copies=body.n, include_usage=_wants_usage(body))
        return Job(prompt, params, writer, constraint_maker(model, prompt, answer_format, params), body.n)

    def encode(self, model: "ServedModel", conversation: Conversation) -> tuple[Prompt, AnswerFormat]:
        return conversation.encode(model)


def _encode_prompt(model: "ServedModel", body: CompletionBody, prompt: str | list[int]) -> Prompt:
    if isinstance(prompt, str):
        check_prompt_chars(model.info, len(prompt), "prompt")
    templates = Query(
        encoder_input_template=body.encoder_input_template, decoder_input_template=body.decoder_input_template
    )
    return prompts.from_text(model, prompt, add_special=body.add_special_tokens, templates=templates)


def _echo(model: "ServedModel", given: str | list[int], encoded: Prompt) -> tuple[list[int], str]:
    if isinstance(given, str):
        return encoded.ids, given
    check_token_ids(model.info, given, "prompt")
    return given, model.tokenizer.decode(given, keep_special=True)


def _check_echo(encoded: list[Prompt], entries_per_token: int) -> None:
    if (entries := entries_per_token * sum(len(prompt.ids) for prompt in encoded)) > MAX_ECHOED_LOGPROBS:
        raise InvalidRequestError(
            f"With echo the reply would list {entries} tokens, alternatives included, and the limit is "
            f"{MAX_ECHOED_LOGPROBS}. Send fewer prompts at a time, or lower n or logprobs.",
            param="echo",
        )


def _wants_usage(body: GenerationBody) -> bool:
    return bool(body.stream_options and body.stream_options.include_usage)
