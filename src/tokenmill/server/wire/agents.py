"""What coding agents send that would otherwise change the start of their prompt from one step to the next.

Templates list the tools at the start of the prompt, so any change to that list would lose the whole prefix cache. The
list therefore stays as it first was. A tool that is added later is described at that place in the conversation, and
one that is removed stays listed but cannot be called.
"""

import json
import logging
from dataclasses import replace
from functools import lru_cache

from tokenmill.errors import InvalidRequestError, quoted
from tokenmill.llm.conversation import Conversation
from tokenmill.server.schema import JsonObject

_log = logging.getLogger("tokenmill.server")


class AgentTools:
    """Follows the tools through one conversation. Each is a function with a name, a description and parameters."""

    def __init__(self, listed: list[JsonObject]) -> None:
        self._listed = listed
        self._known = {function["name"]: function for function in listed}
        self._num_listed = len(self._known)
        self._removed: set[str] = set()

    def add(self, function: JsonObject) -> str:
        """Gives the text that tells the model of the tool. It describes each tool only once."""
        name = function["name"]
        self._removed.discard(name)
        if self._known.get(name) == function:
            return f"You can now call the function {name}."
        self._known[name] = function
        return f"You can now call this function too:\n{json.dumps(function, ensure_ascii=False)}"

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"You can no longer call the function {name}."

    def as_chat_tools(self) -> list[JsonObject]:
        added = list(self._known.values())[self._num_listed :]
        return [{"type": "function", "function": function} for function in (*self._listed, *added)]

    def applied_to(self, conversation: Conversation) -> Conversation:
        """Takes a conversation that was made with `as_chat_tools`."""
        if not (tools := conversation.tools):
            return conversation
        if callable_now := {name: tool for name, tool in tools.callable.items() if name not in self._removed}:
            # Without any listed tool, a template would not say how to write a call.
            offered = tools.offered[: self._num_listed] or tools.offered
            return replace(conversation, tools=replace(tools, offered=offered, callable=callable_now))
        if tools.required:
            raise InvalidRequestError("tool_choice requires a tool that has been removed.", param="tool_choice")
        return replace(conversation, tools=None)


def without_billing_line(text: str) -> str:
    """Claude Code opens its system prompt with a line that changes between requests and says nothing to the model."""
    return text.partition("\n")[2] if text.startswith("x-anthropic-billing-header:") else text


def note_hosted_tool(kind: object) -> None:
    """Says in the log that a tool which only its vendor's servers can run was left out."""
    _note_once(quoted(kind))


@lru_cache(maxsize=64)  # An agent sends the same tools with every step.
def _note_once(kind: str) -> None:
    _log.warning("This server has no tool of the type %s, so it leaves that tool out of prompts.", kind)
