"""The body of a request to /v1/responses, and the same request in the chat route's terms."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenmill.errors import InvalidRequestError
from tokenmill.server.schema import MAX_MESSAGES, JsonObject, Strict
from tokenmill.server.wire.bodies import ConversationBody, GenerationBody, ReasoningBudget, Text, TokenCount, TopCount
from tokenmill.text.structure.output_constraints import ANY_OBJECT, OutputConstraint, json_constraint

_NEEDED_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


class Item(Strict):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Text = None


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: JsonObject | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Strict):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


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

    def as_conversation(self) -> ConversationBody:
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields = {
            "messages": [*opening, *_messages(self.input)],
            "tools": [_chat_tool(tool, index) for index, tool in enumerate(self.tools)],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "reasoning_budget_tokens": self.reasoning_budget_tokens,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return ConversationBody.parse(fields)


def _messages(items: list[Item]) -> list[dict[str, Any]]:
    """An assistant's turn is several items: its reasoning, its text and its calls, in that order."""
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        if missing := [name for name in _NEEDED_FIELDS[item.type] if getattr(item, name) is None]:
            param = f"input[{index}].{missing[0]}"
            raise InvalidRequestError(f"{param}: an item of the type {item.type} needs this field.", param=param)
        last = messages[-1] if messages else {}
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "reasoning":
            messages.append({"role": "assistant", "reasoning_content": item.content})
        elif item.type == "function_call":
            if last.get("role") != "assistant":
                messages.append({"role": "assistant"})
            function = {"name": item.name, "arguments": item.arguments}
            messages[-1].setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif item.role == last.get("role") == "assistant" and "content" not in last:
            last["content"] = item.content
        else:
            messages.append({"role": item.role, "content": item.content})
    return messages


def _chat_tool(tool: JsonObject, index: int) -> JsonObject:
    if tool.get("type") != "function" or not isinstance(tool.get("name"), str):
        example = '{"type": "function", "name": "f", "parameters": {...}}'
        message = f"tools[{index}] must look like {example}. This server has no tools of its own."
        raise InvalidRequestError(message, param=f"tools[{index}]")
    function = {key: tool[key] for key in ("name", "description", "parameters", "strict") if key in tool}
    return {"type": "function", "function": function}
