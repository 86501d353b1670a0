"""The body of a request to /v1/responses."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tokenmill.errors import InvalidRequestError
from tokenmill.server.schema import MAX_MESSAGES, JsonObject, Strict
from tokenmill.server.wire.bodies import GenerationBody, Parts, ReasoningBudget, TokenCount, TopCount
from tokenmill.text.structure.output_constraints import ANY_OBJECT, OutputConstraint, json_constraint


class Item(Strict):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
        "web_search_call",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None
    output: Parts = None
    tools: Annotated[list[JsonObject], Field(fail_fast=True)] | None = None


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: JsonObject | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Strict):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # No chat template has such a control.


class ReasoningOptions(Strict):
    effort: str | None = None


def _items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(GenerationBody):
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES - 1, fail_fast=True),
        BeforeValidator(_items, json_schema_input_type=str | list[Item]),
    ]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Annotated[list[JsonObject], Field(fail_fast=True, default_factory=list)]
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    reasoning_budget_tokens: ReasoningBudget = -1
    include: Annotated[list[str], Field(fail_fast=True, default_factory=list)]
    top_logprobs: TopCount = 0
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    metadata: JsonObject = Field(default_factory=dict)

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def output_constraint(self) -> OutputConstraint | None:
        wanted = self.text and self.text.format
        if not wanted or wanted.type == "text":
            return None
        schema = ANY_OBJECT if wanted.type == "json_object" else wanted.definition
        if schema is None:
            raise InvalidRequestError("text.format needs a schema.", param="text.format")
        return json_constraint(schema, "text.format")
