"""Keeps a system message in the middle of a conversation where it stands.

Agents add such messages as they go. Some chat templates refuse them, some drop them, and some move them to the top,
which changes the start of the prompt and so loses the whole prefix cache.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from tokenmill.errors import InvalidRequestError

Message = Mapping[str, Any]

_PROBE = ("user", "assistant", "user", "system")


def shows_in_place(render: Callable[[Sequence[Message]], str]) -> bool:
    """Tries a chat template on a short conversation that ends with a system message."""
    texts = [f"Probe{index}" for index in range(len(_PROBE))]
    try:
        prompt = render([{"role": role, "content": text} for role, text in zip(_PROBE, texts, strict=True)])
    except InvalidRequestError:
        return False
    return prompt.find(texts[-1]) > prompt.find(texts[-2])


def has_later_ones(messages: Sequence[Message]) -> bool:
    return any(map(_is_system, messages[1:]))


def folded(messages: Sequence[Message]) -> list[Message]:
    """Makes one message of the opening system messages, and puts each later one into the turn that it stands in.

    It does not become a user's message of its own if that can be avoided, because many templates demand that the roles
    alternate, and others drop the reasoning that precedes the user's last message.
    """
    opening = len([*takewhile(_is_system, messages)])
    turns = [[messages[0]]]
    for index, message in enumerate(messages[1:], 1):
        last = turns[-1]
        joins_earlier = _is_system(message) and last[0].get("role") != "assistant"
        is_awaited = message.get("role") == "user" and index > opening and _is_system(last[0]) and _is_system(last[-1])
        if joins_earlier or is_awaited:
            last.append(message)
        else:
            turns.append([message])
    return [_joined(turn, opens=index == 0) for index, turn in enumerate(turns)]


def _is_system(message: Message) -> bool:
    return message.get("role") in ("system", "developer")


def _joined(turn: Sequence[Message], *, opens: bool) -> Message:
    first = {**turn[0], "role": "user"} if _is_system(turn[0]) and not opens else turn[0]
    if len(turn) == 1:
        return first
    texts = [message.get("content") or "" for message in turn]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequestError("The content of a message must be text.", param="messages")
    return {**first, "content": "\n\n".join(filter(None, texts))}
