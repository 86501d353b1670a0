"""Turns Anthropic's content blocks and tools into the chat route's messages and functions."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tokenmill.errors import InvalidRequestError, quoted
from tokenmill.images.parts import Content, ImageReader, joined, never_opened, refuse_audio_and_video
from tokenmill.llm.conversation import Conversation
from tokenmill.server.protocols.anthropic.schema import PromptBody, Turn
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.agents import AgentTools, note_hosted_tool, without_billing_line
from tokenmill.server.wire.bodies import ConversationBody
from tokenmill.server.wire.requests import conversation_of, reasoning_fields
from tokenmill.text.structure.output_constraints import json_constraint
from tokenmill.types.image import ImageFile

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_AS_BASE64 = 'as "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0..."}'


def translate_conversation(body: PromptBody, model: "ServedModel") -> Conversation:
    history = _History(body)
    last = history.messages[-1]
    config, choice = body.output_config, body.tool_choice
    effort = (config.effort if config else None) or "medium"
    fields: JsonObject = {
        "messages": history.messages,
        "tools": history.tools.as_chat_tools(),
        "continue_final_message": last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last,
        "chat_template_kwargs": body.chat_template_kwargs,
        **reasoning_fields(model, effort if body.wants_thinking else "none"),
    }
    if body.thinking and body.wants_thinking and body.thinking.budget_tokens is not None:
        fields["reasoning_budget_tokens"] = body.thinking.budget_tokens
    if choice:
        fields["tool_choice"] = _CHOICES.get(choice.type) or {"type": "function", "name": choice.name}
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    wanted = (config.format if config else None) or body.output_format
    constraint = json_constraint(wanted.definition, "output_config.format") if wanted else None
    return history.tools.applied_to(conversation_of(ConversationBody.parse(fields), model, constraint))


class _History:
    """Reads the messages in order, because a block may add or remove a tool."""

    def __init__(self, body: PromptBody) -> None:
        self._declared: dict[str, JsonObject] = {}
        self._images = ImageReader()
        self.tools = AgentTools(list(self._listed_functions(body)))
        self.messages: list[JsonObject] = []
        if system := _content(self._pieces(body.system, "system")):
            self.messages.append({"role": "system", "content": system})
        for role, blocks in _merged(body.messages):
            self._add_turn(role, blocks)
        if not self.messages:
            raise InvalidRequestError("messages has no content. Send at least one message with text.", param="messages")

    def _listed_functions(self, body: PromptBody) -> Iterator[JsonObject]:
        """A deferred tool waits until a search finds it, unless that search would be the server's to run."""
        defers = not any(str(tool.get("type")).startswith("tool_search_tool") for tool in body.tools)
        demanded = body.tool_choice and body.tool_choice.name
        for index, tool in enumerate(body.tools):
            function = self._declare(tool, f"tools[{index}]")
            if function and not (defers and tool.get("defer_loading") and function["name"] != demanded):
                yield function

    def _declare(self, tool: JsonObject, param: str) -> JsonObject | None:
        """Gives None for a tool that Anthropic defines, such as its web search."""
        if tool.get("type") not in (None, "custom"):
            note_hosted_tool(tool["type"])
            return None
        if not isinstance(tool.get("name"), str):
            raise InvalidRequestError(f'{param} must look like {{"name": "f", "input_schema": {{...}}}}.', param=param)
        fields = {"name": "name", "description": "description", "parameters": "input_schema", "strict": "strict"}
        function = {ours: tool[theirs] for ours, theirs in fields.items() if tool.get(theirs) is not None}
        self._declared[tool["name"]] = function
        return function

    def _add_turn(self, role: str, blocks: list[tuple[JsonObject, str]]) -> None:
        pieces, thoughts, calls = [], [], []
        for block, param in blocks:
            match role, block:
                case "assistant", {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                case "assistant", {"type": "redacted_thinking"}:
                    pass  # Only Anthropic's servers can read it.
                case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                    calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})
                case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                    result = self._pieces(block.get("content") or [], f"{param}.content")
                    content = _content(_marked_as_error(result) if block.get("is_error") else result)
                    self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
                case _:
                    pieces.append(self._piece(block, param))
        message: JsonObject = {"role": role, "content": _content(pieces)}
        message |= {"reasoning_content": _paragraphs(thoughts)} if thoughts else {}
        message |= {"tool_calls": calls} if calls else {}
        if message["content"] or calls or thoughts:
            self.messages.append(message)

    def _pieces(self, content: Any, param: str) -> list[str | ImageFile]:
        if isinstance(content, str):
            return [content]
        if not isinstance(content, list):
            raise InvalidRequestError(f"{param} must be a string or a list of blocks.", param=param)
        return [self._piece(block, f"{param}[{index}]") for index, block in enumerate(content)]

    def _piece(self, block: Any, param: str) -> str | ImageFile:
        kind = block.get("type") if isinstance(block, dict) else None
        match block:
            case {"type": "text", "text": str(text)}:
                return without_billing_line(text) if param.startswith("system") else text
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _paragraphs([str(block.get("title") or ""), str(block.get("context") or ""), text])
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"name": str(name)},
            }:
                return self.tools.add(self._declared[name]) if name in self._declared else self.tools.remove(name)
            case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                function = self._declare(tool, f"{param}.tool.definition")
                return self.tools.add(function) if function else ""
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return self.tools.remove(name)
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                return self._images.from_base64(data, param)
            case {"type": "image"}:
                raise never_opened(param, _AS_BASE64)
        refuse_audio_and_video(kind, param)
        message = f"{param}: a block of the type {quoted(kind)} is not supported here, or lacks a field that it needs."
        raise InvalidRequestError(message, param=param)


def _merged(turns: list[Turn]) -> Iterator[tuple[str, list[tuple[JsonObject, str]]]]:
    """Neighbours with the same role count as one turn. Each block comes with its place in the request."""
    for role, group in groupby(enumerate(turns), key=lambda numbered: numbered[1].role):
        blocks = [(block, f"messages[{i}].content[{j}]") for i, turn in group for j, block in enumerate(turn.content)]
        yield role, blocks


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _content(pieces: list[str | ImageFile]) -> Content:
    return joined([piece for piece in pieces if piece], "\n\n")


def _marked_as_error(result: list[str | ImageFile]) -> list[str | ImageFile]:
    first, *rest = [piece for piece in result if piece] or [""]
    return [f"Error: {first}", *rest] if isinstance(first, str) else ["Error:", first, *rest]
