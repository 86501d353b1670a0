"""The bodies of Ollama's requests. Fields that cannot change an answer, such as `keep_alive`, are ignored."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tokenmill.server.schema import MAX_MESSAGES, Body, JsonObject, ModelName, Strict
from tokenmill.server.wire.bodies import TopCount
from tokenmill.server.wire.vectors import MAX_INPUTS


def _lower_case(role: object) -> object:
    return role.lower() if isinstance(role, str) else role


def _as_list(texts: object) -> object:
    return [texts] * bool(texts) if isinstance(texts, str) else texts


Images = Annotated[list[str], Field(fail_fast=True, description="Each is a file in base64.")] | None


class CalledFunction(Strict):
    name: str
    arguments: JsonObject | None = None


class OllamaCall(Strict):
    id: str | None = None
    function: CalledFunction


class OllamaMessage(Strict):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lower_case)]
    content: str | None = None
    thinking: str | None = None
    images: Images = None
    tool_calls: Annotated[list[OllamaCall], Field(fail_fast=True)] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class AnswerBody(Body):
    """These fields are the same on both routes that generate."""

    model: ModelName = None
    stream: bool = True
    format: Literal["", "json"] | JsonObject = ""
    options: JsonObject = Field(default_factory=dict)
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


class OllamaChatBody(AnswerBody):
    messages: Annotated[list[OllamaMessage], Field(max_length=MAX_MESSAGES, fail_fast=True, default_factory=list)]
    tools: Annotated[list[JsonObject], Field(fail_fast=True, default_factory=list)]


class OllamaGenerateBody(AnswerBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: Annotated[list[int], Field(fail_fast=True, default_factory=list)]
    raw: bool = False
    images: Images = None


class OllamaEmbedBody(Body):
    model: ModelName = None
    input: Annotated[
        list[str],
        Field(max_length=MAX_INPUTS, fail_fast=True, default_factory=list),
        BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
    ]
    truncate: bool = False  # Ollama's default is true, but a text is never cut unless the client asks.
    dimensions: int = 0


class OllamaEmbeddingsBody(Body):
    model: ModelName = None
    prompt: str = ""


class OllamaShowBody(Body):
    model: ModelName = None
    name: str | None = None  # This is the older name of `model`.
