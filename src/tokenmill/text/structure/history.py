"""Rewrites tools, earlier calls, their results and earlier reasoning so that the model's template can show them."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text.messages import REASONING_FIELDS, MarkedText
from tokenmill.text.structure import harmony
from tokenmill.text.structure.argument_syntax import NamedArguments
from tokenmill.text.structure.call_formats import GENERIC, MISTRAL_ID_LENGTH, CallFormat, call_format_of
from tokenmill.text.structure.tools import Toolset

Message = Mapping[str, Any]

_INSTRUCTIONS = """You can call these functions:

{functions}

To call one, write exactly this, and then wait for its result:
{example}
If no function is needed, answer in plain words."""
_OPTIONAL_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def for_template(messages: Sequence[Message], tools: Toolset | None, template: str) -> list[Message]:
    call_format = call_format_of(template)
    history = [_with_parsed_calls(message, index, call_format) for index, message in enumerate(messages)]
    history = list(_results_in_call_order(history))
    if "[THINK]" in template and "reasoning_content" not in template:
        history[:-1] = map(_with_reasoning_in_content, history[:-1])  # The last message may be one to continue.
    match call_format.name:
        case "generic":
            history = list(_as_plain_turns(history))
            return _with_instructions(history, tools) if tools else history
        case "llama3":
            return list(_one_call_a_turn(history))
        case "harmony":
            return list(_one_call_a_turn(list(map(_with_remark_after_reasoning, history))))
        case "mistral":
            return list(map(_with_short_ids, history))
        case "lfm2":
            return [_with_calls_in_content(message, call_format) for message in history]
        case "gemma4" if "tool_call_id" not in template:
            return _with_results_beside_calls(history)
    return history


def tools_for_template(tools: Toolset, template: str) -> list[Mapping[str, Any]]:
    """A template that reads an optional field by name, as Hermes's does, fails on a function without it."""
    needed = {
        name: value for name, value in _OPTIONAL_FIELDS.items() if f".{name}" in template or f"'{name}']" in template
    }
    functions = (tool["function"] for tool in tools.offered)
    return [{"type": "function", "function": {**function, **needed, **function}} for function in functions]


def _with_parsed_calls(message: Message, index: int, call_format: CallFormat) -> Message:
    """Clients send arguments as JSON text, and templates expect the object."""
    calls = []
    for call in message.get("tool_calls") or ():
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = _parsed(function.get("arguments") or {})
                if isinstance(call_format.arguments, NamedArguments) and not isinstance(arguments, Mapping):
                    arguments = {}  # These formats cannot show the arguments of a call that was cut off.
                parsed = {"name": name, "arguments": arguments}
                calls.append({"id": str(call.get("id", "")), "type": "function", "function": parsed})
            case _:
                param = f"messages[{index}].tool_calls"
                example = '{"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}'
                raise InvalidRequestError(f"Each of {param} must look like {example}.", param=param)
    if calls and not isinstance(message.get("content") or "", str):
        raise InvalidRequestError(f"messages[{index}].content must be text.", param=f"messages[{index}].content")
    rest = _without(message, "tool_calls")
    return {**rest, "tool_calls": calls} if calls else rest


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # The call was cut off.
        return arguments


def _results_in_call_order(history: Sequence[Message]) -> Iterator[Message]:
    """Most templates show no ids, so a model takes the first result for that of the first call."""
    places: dict[object, int] = {}
    for are_results, group in groupby(history, key=lambda message: message["role"] == "tool"):
        messages = list(group)
        if not are_results:
            ids = [call["id"] for call in messages[-1].get("tool_calls", ())]
            places = {call_id: place for place, call_id in enumerate(ids)} if len(set(ids)) == len(ids) else {}
        elif all(str(result.get("tool_call_id")) in places for result in messages):
            messages.sort(key=lambda result: places[str(result["tool_call_id"])])
        yield from messages


def _as_plain_turns(history: Sequence[Message]) -> Iterator[Message]:
    for are_results, group in groupby(history, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from map(_with_calls_as_text, group)


def _with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = _written_calls(message, GENERIC)
    return {"role": message["role"], "content": "\n".join(filter(None, [message.get("content"), calls]))}


def _written_calls(message: Message, call_format: CallFormat) -> str:
    functions = (call["function"] for call in message["tool_calls"])
    try:
        return call_format.write((function["name"], function["arguments"]) for function in functions)
    except RecursionError:
        raise InvalidRequestError("The arguments of a tool call are nested too deeply.", param="messages") from None


def _with_calls_in_content(message: Message, call_format: CallFormat) -> Message:
    """Most of LFM2's templates do not show calls, and those that do leave the quotes in a string unescaped."""
    if "tool_calls" not in message:
        return message
    opening, closing = call_format.openings[0], call_format.closing
    calls = _written_calls(message, call_format).removeprefix(opening).removesuffix(closing)
    content = MarkedText((message.get("content") or "", opening, calls, closing))
    return {**_without(message, "tool_calls"), "content": content}


def _with_reasoning_in_content(message: Message) -> Message:
    """Mistral's templates look for reasoning only among the parts of a message's content."""
    if not (reasoning := _reasoning_of(message)) or not isinstance(content := message.get("content") or "", str):
        return message
    return {**message, "content": MarkedText(("", "[THINK]", reasoning, "[/THINK]", content))}


def _with_remark_after_reasoning(message: Message) -> Message:
    """Harmony's template refuses a call with both reasoning and text. The model wrote them as two messages."""
    if not ("tool_calls" in message and message.get("content") and (reasoning := _reasoning_of(message))):
        return message
    both = MarkedText((reasoning, harmony.END + harmony.NEXT_MESSAGE + harmony.COMMENTARY, message["content"]))
    return {**_without(message, "content", *REASONING_FIELDS), "thinking": both}


def _with_results_beside_calls(history: Sequence[Message]) -> list[Message]:
    """Gemma 4's first templates know no tool messages. They look for the results in the message that has the calls."""
    merged: list[dict[str, Any]] = []
    for message in history:
        if message["role"] != "tool" or not (merged and (calls := merged[-1].get("tool_calls"))):
            merged.append(dict(message))
            continue
        results = merged[-1].get("tool_responses") or []
        in_place = calls[min(len(results), len(calls) - 1)]
        call = next((call for call in calls if call["id"] and call["id"] == message.get("tool_call_id")), in_place)
        result = {"name": call["function"]["name"], "response": message.get("content") or ""}
        merged[-1]["tool_responses"] = [*results, result]
    return [*merged]


def _reasoning_of(message: Message) -> str:
    texts = (message.get(field) for field in REASONING_FIELDS if message["role"] == "assistant")
    return next((text for text in texts if isinstance(text, str)), "")


def _without(message: Message, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in keys}


def _with_instructions(history: Sequence[Message], tools: Toolset) -> list[Message]:
    """Puts them in the first message, whichever role it has, since some templates refuse a system message."""
    shown = (_without(tool["function"], "strict") for tool in tools.offered)
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(function, ensure_ascii=False) for function in shown),
        example=GENERIC.write([("function_name", {"parameter": "value"})]),
    )
    first, *rest = history or [{"role": "system"}]
    paragraphs = [instructions, first.get("content") or ""]
    return [{**first, "content": "\n\n".join(paragraphs[::-1] if first["role"] == "system" else paragraphs)}, *rest]


def _one_call_a_turn(history: Sequence[Message]) -> Iterator[Message]:
    """The templates of Llama 3 and Harmony show one call in a message, so each goes just before its result."""
    waiting: dict[str, list[Message]] = {}
    for message in history:
        if message["role"] == "tool":
            yield from waiting.pop(message.get("tool_call_id") or next(iter(waiting), ""), ())
            yield message
            continue
        yield from (turn for turns in waiting.values() for turn in turns)
        waiting = {}
        for index, call in enumerate(message.get("tool_calls", ())):
            said = _without(message, "content", *REASONING_FIELDS) if index else message
            waiting.setdefault(call["id"], []).append({**said, "tool_calls": [call]})
        if not waiting:
            yield message
    yield from (turn for turns in waiting.values() for turn in turns)


def _with_short_ids(message: Message) -> Message:
    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": _short_id(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(str(message.get("tool_call_id", "")))}
    return message


def _short_id(call_id: str) -> str:
    if len(call_id) == MISTRAL_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:MISTRAL_ID_LENGTH]
