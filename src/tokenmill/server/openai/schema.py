"""The bodies of OpenAI's generation requests. Fields not named here, nor in `unsupported`, cannot change an answer."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from tokenmill.errors import InvalidRequestError
from tokenmill.types.sampling import MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS
from tokenmill.types.strategy import Strategy

MAX_MESSAGES = 8192
MAX_COPIES = 128  # `n`
MAX_CHOICES = 2048  # `n` times the number of prompts
_MAX_PROBLEMS_SHOWN = 5
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")

JsonObject = dict[str, Any]
TextsOrIds = str | list[int] | list[str] | list[list[int]]
TokenCount = Annotated[int, Field(ge=1, lt=2**63)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _text_of_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)):
            raise ValueError(
                f'only parts like {{"type": "text", "text": "Hi"}} are supported, not {reprlib.repr(part)}'
            )
    return "\n".join(part["text"] for part in content)


def _prompt_list(prompt: object) -> list[str | list[int]]:
    is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: Any = prompt if is_list else [prompt]
    if len(prompts) > MAX_CHOICES:
        raise ValueError(f"a list may hold {MAX_CHOICES} prompts, not {len(prompts)}")
    if all(isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int}) for each in prompts):
        return list(prompts)
    raise ValueError("must be a string, a list of token ids, or a list of either")


def _stop_list(stop: object) -> object:
    """Forms and scripts send an empty string for "none"."""
    strings = [stop] if isinstance(stop, str) else stop
    return [text for text in strings if text != ""] if isinstance(strings, list) else strings


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)  # built on first use, which spares the start-up


class TextPart(Strict):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


Text = Annotated[str | None, BeforeValidator(_text_of_parts, json_schema_input_type=str | list[TextPart] | None)]


class StreamOptions(Strict):
    include_usage: bool | None = None


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same
    tool_calls: Annotated[list[JsonObject], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None


class NamedSchema(Strict):
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Strict):
    """vLLM's."""

    model_config = ConfigDict(extra="forbid")

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None


class Body(Strict):
    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_SHOWN]
            message = " ".join(_describe(problem["loc"], problem["msg"]) for problem in problems)
            raise InvalidRequestError(message, param=_path(problems[0]["loc"])) from None


class GenerationBody(Body):
    """How to sample, which is the same on every route that generates."""

    model: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**63)] = 0
    temperature: float | None = None
    top_k: Annotated[int, Field(lt=2**31)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[str], Field(fail_fast=True), BeforeValidator(_stop_list, json_schema_input_type=str | list[str])
    ] = []
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_LISTED_TOKENS, fail_fast=True)] = []
    ignore_eos: bool = False
    logit_bias: Annotated[dict[str, float], Field(max_length=MAX_LISTED_TOKENS)] = {}
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for the same
    decoding_strategy: Annotated[
        Strategy | None, PlainValidator(Strategy.parse, json_schema_input_type=str | JsonObject)
    ] = None
    return_logits: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None


class ConstrainedBody(GenerationBody):
    """The ways to ask for structured output, of which a request may use one."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None  # these three are vLLM's older names
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None


class ChoicesBody(ConstrainedBody):
    n: Annotated[int, Field(ge=1, le=MAX_COPIES)] = 1


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompt_list, json_schema_input_type=TextsOrIds)]
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None  # 0 with `echo` only scores the prompt
    echo: bool = False
    logprobs: TopCount | Literal[False] | None = None
    add_special_tokens: bool = True
    encoder_input_template: str = ""  # these two are for encoder-decoder models; empty: the model's
    decoder_input_template: str = ""


class ConversationBody(Body):
    """What goes into a chat prompt."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[JsonObject], Field(fail_fast=True)] = []
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatBody(ChoicesBody, ConversationBody):
    logprobs: bool = False
    top_logprobs: TopCount = 0


def _path(location: tuple[int | str, ...]) -> str:
    """Without the steps that name a member of a union."""
    steps = [step for step in location if isinstance(step, int) or (step.isidentifier() and step != "str")]
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")


def _describe(location: tuple[int | str, ...], problem: str) -> str:
    problem = problem.removeprefix("Value error, ").partition(" or instance of ")[0]
    return f"{_path(location)}: {problem.rstrip('.')}."
