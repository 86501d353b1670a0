"""What the Python API gives back, and the assistant's message that it shares with the chat route."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one to describe a reply before Python 3.12.

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

AnswerEnd = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # This is JSON, which is complete unless the finish reason is "length".


@dataclass(frozen=True, kw_only=True, eq=False)
class Completion:
    text: str  # It leaves out reasoning and tool calls.
    token_ids: list[int]
    logprobs: list[float]  # Each token has one, under the model's own distribution.
    finish_reason: AnswerEnd
    prompt_tokens: int
    cached_tokens: int  # This many prompt tokens came from the prefix cache.
    # It gives the seconds of validation, queue, prefill and decode, and with images of image_encoding too.
    timings: dict[str, float]
    logits: "NDArray[np.float32] | None" = None  # With return_logits=True, each token has a row.
    top_logprobs: list[dict[int, float]] | None = None  # Each token has the likeliest ids, the best first.
    prompt_logprobs: list[float] | None = None  # Each prompt token but the first has one.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """Gives the answer as the assistant's turn, to add to the conversation."""
        return dict(assistant_message(self.text, self.reasoning, self.tool_calls))


class CalledFunction(TypedDict):
    name: str
    arguments: str


class MessageToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageToolCall]]


def assistant_message(content: str, reasoning: str, calls: list[ToolCall]) -> AssistantMessage:
    """Makes the assistant's turn in OpenAI's shape."""
    message: AssistantMessage = {"role": "assistant", "content": content or (None if calls else "")}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message
