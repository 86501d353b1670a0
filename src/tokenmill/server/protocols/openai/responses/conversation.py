"""Turns the items and tools of a request to /v1/responses into the chat route's messages and functions."""

from typing import TYPE_CHECKING

from tokenmill.errors import InvalidRequestError
from tokenmill.images.parts import ImageReader
from tokenmill.llm.conversation import Conversation
from tokenmill.server.protocols.openai.responses.schema import Item, ResponsesBody
from tokenmill.server.protocols.openai.responses.tools import (
    CUSTOM_PARAMETER,
    TOOL_SEARCH,
    Functions,
    chat_tool_choice,
    function_name,
)
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.agents import AgentTools
from tokenmill.server.wire.bodies import ConversationBody
from tokenmill.server.wire.requests import conversation_of, reasoning_fields

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

_NEEDED_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "tool_search_call": ("arguments",),
    "tool_search_output": ("tools",),
    "additional_tools": ("tools",),
}


def translate_conversation(body: ResponsesBody, model: "ServedModel", functions: Functions) -> Conversation:
    tools = AgentTools(functions.of(body.tools, "tools"))
    messages: list[JsonObject] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    images = ImageReader()
    for index, item in enumerate(body.input):
        if missing := [name for name in _NEEDED_FIELDS.get(item.type, ()) if getattr(item, name) is None]:
            param = f"input[{index}].{missing[0]}"
            raise InvalidRequestError(f"{param}: an item of the type {item.type} needs this field.", param=param)
        if isinstance(item.content, list):
            item.content = images.message(dict(item), f"input[{index}]")["content"]
        if isinstance(item.output, list):
            item.output = images.content(item.output, f"input[{index}].output")
        added = "\n\n".join(map(tools.add, functions.of(item.tools or [], f"input[{index}].tools")))
        _add_item(messages, item, added)
    fields = {
        "messages": messages,
        "tools": tools.as_chat_tools(),
        "tool_choice": chat_tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_budget_tokens": body.reasoning_budget_tokens,
        "chat_template_kwargs": body.chat_template_kwargs,
        **reasoning_fields(model, body.reasoning.effort if body.reasoning else None),
    }
    return tools.applied_to(conversation_of(ConversationBody.parse(fields), model, body.output_constraint()))


def _add_item(messages: list[JsonObject], item: Item, added_tools: str) -> None:
    """An assistant's turn is several items: its reasoning, its text and its calls, in that order."""
    last = messages[-1] if messages else {}
    match item.type:
        case "function_call_output" | "custom_tool_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        case "tool_search_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": added_tools or "None found."})
        case "additional_tools":
            messages.append({"role": "system", "content": added_tools})
        case "reasoning":
            messages.append({"role": "assistant", "reasoning_content": item.content})
        case "function_call" | "custom_tool_call" | "tool_search_call":
            if last.get("role") != "assistant":
                messages.append({"role": "assistant"})
            name = TOOL_SEARCH if item.type == "tool_search_call" else function_name(item.namespace, item.name)
            arguments = {CUSTOM_PARAMETER: item.input} if item.type == "custom_tool_call" else item.arguments
            call = {"id": item.call_id, "function": {"name": name, "arguments": arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
        case "message" if item.role == last.get("role") == "assistant" and "content" not in last:
            last["content"] = item.content
        case "message":
            messages.append({"role": item.role, "content": item.content})
        case "web_search_call":
            pass  # Another server made it, and the item does not hold what was found.
