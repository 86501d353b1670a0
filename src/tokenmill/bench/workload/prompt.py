"""Describes what one request asks for, whatever the protocol."""

from dataclasses import dataclass
from typing import Any, Protocol

Messages = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: list[int]


Content = str | TokenIds | Messages


@dataclass(frozen=True, slots=True)
class Prompt:
    content: Content
    output_tokens: int
    input_tokens: int | None = None  # This is the length that the server should count, where that is known.
    repeated: bool = False  # A prompt that was sent before in this run may be in a prefix cache.
    body: dict[str, Any] | None = None  # A file's further fields, such as tools, are laid over the protocol's own.
    keeps_answer: bool = False  # A later turn will quote the answer.
    turn: int | None = None
    trace_line: int | None = None
    images: tuple[str, ...] = ()  # These JPEG files, in base64, open the first message of the user.


class PromptSource(Protocol):
    """One source serves a whole run, so that no level and no user replays another's prompts."""

    def next(self) -> Prompt: ...


def as_messages(content: str | Messages) -> Messages:
    return content if isinstance(content, list) else [{"role": "user", "content": content}]


def message_text(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
