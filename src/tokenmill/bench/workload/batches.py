"""Reads a line of a batch file, OpenAI's or Anthropic's, as a request that keeps its whole body."""

from dataclasses import dataclass
from typing import Any

from tokenmill.bench.workload.prompt import Messages

_PROTOCOL_BY_ROUTE = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/responses": "responses",
    "/messages": "anthropic",
}
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# The model is the one under test, and the figures time one streamed choice for each request.
_REPLACED = ("model", "stream", "stream_options", "n", "best_of", *_LIMITS)
# These fields hold the prompt, which a conversation builds anew for each turn.
PROMPT_FIELDS = ("messages", "prompt", "input", "instructions", "system")


@dataclass(frozen=True)
class WholeRequest:
    content: str | Messages  # This is the prompt alone, for the protocols that the body was not written for.
    body: dict[str, Any]
    protocol: str | None  # It is None if the line names no route that generates text.
    output_tokens: int | None = None
    wants_choices: bool = False


def batch_body(line: dict[str, Any]) -> dict[str, Any] | None:
    """OpenAI wraps a request in `body`, and Anthropic in `params`."""
    body = line.get("body", line.get("params") if "custom_id" in line else None)
    return body if isinstance(body, dict) else None


def whole_request(line: dict[str, Any], body: dict[str, Any], content: str | Messages) -> WholeRequest:
    limit = next((body[name] for name in _LIMITS if type(body.get(name)) is int and body[name] > 0), None)
    return WholeRequest(
        content=content,
        body={name: value for name, value in body.items() if name not in _REPLACED},
        protocol=_protocol(line, body),
        output_tokens=limit,
        wants_choices=body.get("n") not in (None, 1),
    )


def _protocol(line: dict[str, Any], body: dict[str, Any]) -> str | None:
    if "body" not in line:
        return "anthropic"
    if isinstance(url := line.get("url"), str):
        route = "/" + url.strip().strip("/")
        return next((name for end, name in _PROTOCOL_BY_ROUTE.items() if route.endswith(end)), None)
    # Without a route, a bare prompt may be meant as a question as well.
    return "chat" if "messages" in body else None
