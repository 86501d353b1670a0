"""The body of a request to /v1/messages. Fields that cannot change an answer, such as `cache_control`, are ignored."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tokenmill.server.schema import MAX_MESSAGES, Body, JsonObject, ModelName, Strict
from tokenmill.server.wire.bodies import GenerationBody


def _blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


# The many types of block are told apart as they are translated, which gives clearer refusals than a union would.
Blocks = Annotated[
    list[JsonObject], Field(fail_fast=True), BeforeValidator(_blocks, json_schema_input_type=str | list[JsonObject])
]


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = None
    format: OutputFormat | None = None


class PromptBody(Body):
    """These fields go into the prompt."""

    model: ModelName = None
    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Blocks = Field(default_factory=list)
    tools: Annotated[list[JsonObject], Field(fail_fast=True, default_factory=list)]
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # This is the older place of output_config.format.
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    @property
    def wants_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"


class MessagesBody(GenerationBody, PromptBody):
    stop_sequences: Annotated[list[str], Field(fail_fast=True, default_factory=list)]
