"""Puts tools, earlier calls and their results into a form that the model's template can show."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text.structure.call_formats import GENERIC, LLAMA3, MISTRAL, MISTRAL_ID_LENGTH, CallFormat
from tokenmill.text.structure.tools import Toolset

Message = Mapping[str, Any]

_INSTRUCTIONS = """You can call these functions:

{functions}

To call one, write exactly this, and then wait for its result:
{example}
If no function is needed, answer in plain words."""
_OPTIONAL_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def for_template(messages: Sequence[Message], tools: Toolset | None, style: CallFormat) -> list[Message]:
    history = [_with_parsed_calls(message, index) for index, message in enumerate(messages)]
    history = list(_results_in_call_order(history))
    if style is GENERIC:
        history = list(_as_plain_turns(history))
        return _with_instructions(history, tools) if tools else history
    if style is LLAMA3:
        return list(_one_call_a_turn(history))
    return list(map(_with_short_ids, history)) if style.name == MISTRAL.name else history


def tools_for_template(tools: Toolset, template: str) -> list[Mapping[str, Any]]:
    """A template that reads an optional field by name, as Hermes's does, fails on a function without it."""
    needed = {name: value for name, value in _OPTIONAL_FIELDS.items() if f".{name}" in template}
    functions = (tool["function"] for tool in tools.offered)
    return [{"type": "function", "function": {**function, **needed, **function}} for function in functions]


def _with_parsed_calls(message: Message, index: int) -> Message:
    """Clients send arguments as JSON text, and templates expect the object."""
    calls = []
    for call in message.get("tool_calls") or ():
        match call:
            case {"function": {"name": str(name)} as function}:
                parsed = {"name": name, "arguments": _parsed(function.get("arguments") or {})}
                calls.append({"id": str(call.get("id", "")), "type": "function", "function": parsed})
            case _:
                param = f"messages[{index}].tool_calls"
                example = '{"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}'
                raise InvalidRequestError(f"Each of {param} must look like {example}.", param=param)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "tool_calls": calls} if calls else rest


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # a call that was cut off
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
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [_written_call(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions]
    return {"role": message["role"], "content": "\n".join(filter(None, [message.get("content"), *calls]))}


def _written_call(name: str, arguments: str) -> str:
    return f"{GENERIC.openings[0]}{GENERIC.lead}{name}{GENERIC.after_name}{arguments}{GENERIC.after_arguments}"


def _with_instructions(history: Sequence[Message], tools: Toolset) -> list[Message]:
    """In the first message, whichever role it has: some templates refuse a system message."""
    shown = ({key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools.offered)
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(function, ensure_ascii=False) for function in shown),
        example=_written_call("function_name", '{"parameter": "value"}'),
    )
    first, *rest = history or [{"role": "system"}]
    paragraphs = [instructions, first.get("content") or ""]
    return [{**first, "content": "\n\n".join(paragraphs[::-1] if first["role"] == "system" else paragraphs)}, *rest]


def _one_call_a_turn(history: Sequence[Message]) -> Iterator[Message]:
    """Llama 3's template refuses parallel calls, so each goes just before its result."""
    waiting: dict[str, list[Message]] = {}
    for message in history:
        if message["role"] == "tool":
            yield from waiting.pop(message.get("tool_call_id") or next(iter(waiting), ""), ())
            yield message
            continue
        yield from (turn for turns in waiting.values() for turn in turns)
        waiting = {}
        for call in message.get("tool_calls", ()):
            waiting.setdefault(call["id"], []).append({**message, "tool_calls": [call]})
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
