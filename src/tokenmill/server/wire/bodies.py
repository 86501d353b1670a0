"""OpenAI's fields for sampling and for conversations.

A field that is named neither here nor in `unsupported` cannot change an answer, and is ignored.
"""

# ruff: noqa: RUF012 - pydantic copies a mutable default for each instance

import reprlib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator

from tokenmill.images.parts import MEDIA_PARTS, TEXT_PARTS
from tokenmill.server.schema import MAX_MESSAGES, Body, JsonObject, ModelName, Strict
from tokenmill.server.wire.priority import PriorityBody
from tokenmill.types.sampling import MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS
from tokenmill.types.strategy import Strategy

MAX_COPIES = 128  # `n` may be at most this.

ReasoningBudget = Annotated[int, Field(ge=-1)]  # -1 sets no limit.
TokenCount = Annotated[int, Field(ge=1, lt=2**63)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _joined_if_text(content: object) -> object:
    """Parts with an image stay as they are, for an ImageReader that knows their place in the request."""
    if not isinstance(content, list) or any(isinstance(p, dict) and p.get("type") in MEDIA_PARTS for p in content):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") in TEXT_PARTS and isinstance(part.get("text"), str)):
            expected = 'only images and parts like {"type": "text", "text": "Hi"} are supported'
            raise ValueError(f"{expected}, not {reprlib.repr(part)}")
    return "\n".join(part["text"] for part in content)


def _stop_list(stop: object) -> object:
    """Forms and scripts send an empty string for "none"."""
    strings = [stop] if isinstance(stop, str) else stop
    return [text for text in strings if text != ""] if isinstance(strings, list) else strings


class TextPart(Strict):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


class ImageUrl(Strict):
    url: str = Field(description="A data URL, such as data:image/png;base64,iVBORw0... No other URL is opened.")


class ImagePart(Strict):
    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | str


Parts = Annotated[
    str | list[Any] | None,
    BeforeValidator(_joined_if_text, json_schema_input_type=str | list[TextPart | ImagePart] | None),
]


class StreamOptions(Strict):
    include_usage: bool | None = None


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # This is vLLM's name for reasoning_content.
    tool_calls: Annotated[list[JsonObject], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None


class NamedSchema(Strict):
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Strict):
    """This is vLLM's way to ask for structured output."""

    model_config = ConfigDict(extra="forbid")

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None


class GenerationBody(PriorityBody):
    """These fields say how to sample, and are the same on every route that generates."""

    model: ModelName = None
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
    repeat_penalty: float | None = None  # This is llama.cpp's name for repetition_penalty.
    decoding_strategy: Annotated[
        Strategy | None, PlainValidator(Strategy.parse, json_schema_input_type=str | JsonObject)
    ] = None
    return_logits: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None

    @property
    def token_limit(self) -> int | None:
        """The newer name wins if both are given."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class ConstrainedBody(GenerationBody):
    """These are the ways to ask for structured output, of which a request may use one."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None  # These three are vLLM's older names for structured_outputs.
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None


class ChoicesBody(ConstrainedBody):
    n: Annotated[int, Field(ge=1, le=MAX_COPIES)] = 1


class ConversationBody(Body):
    """These fields go into a chat prompt."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[JsonObject], Field(fail_fast=True)] = []
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_budget_tokens: ReasoningBudget = -1
    thinking_token_budget: ReasoningBudget = -1  # This is vLLM's name for llama.cpp's reasoning_budget_tokens.
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatBody(ChoicesBody, ConversationBody):
    logprobs: bool = False
    top_logprobs: TopCount = 0
