"""The bodies of OpenAI's generation requests. Fields not named here, nor in `unsupported`, cannot change an answer."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from tokenmill.errors import InvalidRequestError
from tokenmill.types.strategy import Strategy

MAX_MESSAGES = 8192
_MAX_PROBLEMS_SHOWN = 5


def _text_of_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError(
                f'only parts like {{"type": "text", "text": "Hi"}} are supported, not {reprlib.repr(part)}'
            )
    return "\n".join(part["text"] for part in content)


def _one_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("several prompts in one request are not supported; send one request for each")
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        return prompt
    raise ValueError("must be a string or a list of token ids")


def _stop_list(stop: object) -> object:
    """Forms and scripts send an empty string for "none"."""
    strings = [stop] if isinstance(stop, str) else stop
    return [text for text in strings if text != ""] if isinstance(strings, list) else strings


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_text_of_parts)] = None
    name: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None


class Body(_Strict):
    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_SHOWN]
            message = " ".join(_describe(problem["loc"], problem["msg"]) for problem in problems)
            raise InvalidRequestError(message, param=_path(problems[0]["loc"])) from None


class GenerationBody(Body):
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    temperature: float = 1.0
    top_k: Annotated[int, Field(lt=2**31)] | None = None
    top_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[str], Field(fail_fast=True), BeforeValidator(_stop_list)] = []
    ignore_eos: bool = False
    decoding_strategy: Annotated[Strategy | None, PlainValidator(Strategy.parse)] = None
    return_logits: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None


class CompletionBody(GenerationBody):
    prompt: Annotated[str | list[int], PlainValidator(_one_prompt)]
    add_special_tokens: bool = True
    encoder_input_template: str = ""  # these two are for encoder-decoder models; empty: the model's
    decoder_input_template: str = ""


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


def _path(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")


def _describe(location: tuple[int | str, ...], problem: str) -> str:
    problem = problem.removeprefix("Value error, ").partition(" or instance of ")[0]
    return f"{_path(location)}: {problem.rstrip('.')}."
