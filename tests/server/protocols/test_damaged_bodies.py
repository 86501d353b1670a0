"""Any one value of an agent's request may be of the wrong kind, and that is never the server's fault."""

import copy
import json
from contextlib import suppress
from types import SimpleNamespace

import pytest

from support.calling import model_with
from support.llama_cpp_samples import require_samples
from support.published_formats import tokenizer_for
from tokenmill.errors import InvalidRequestError
from tokenmill.server.body import parse_object
from tokenmill.server.routes import OPERATIONS

WRONG = [None, True, -1, 1.5, "", "x", [], [7], [{}], {}, {"type": []}]
SCHEMA = {"type": "object"}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA}
BODIES = {
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "title": "t", "source": {"type": "text", "data": "a"}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "1",
                        "content": [{"type": "tool_reference", "tool_name": "g"}],
                    }
                ],
            },
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"name": "h"}}}]},
        ],
        "tools": [
            {"name": "f", "description": "d", "input_schema": SCHEMA},
            {"type": "custom", "name": "g", "defer_loading": True},
        ],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"effort": "low"},
        "stop_sequences": ["a"],
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": "a"},
            {"type": "custom_tool_call", "call_id": "1", "name": "c", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "a"},
            {"type": "tool_search_call", "call_id": "2", "arguments": {}},
            {"type": "tool_search_output", "call_id": "2", "tools": [dict(FUNCTION)]},
        ],
        "tools": [
            {"type": "custom", "name": "c", "format": {"syntax": "regex", "definition": "a"}},
            {"type": "namespace", "name": "n", "description": "d", "tools": [dict(FUNCTION)]},
            {"type": "tool_search", "execution": "client"},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
    },
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "a", "images": []},
            {
                "role": "assistant",
                "thinking": "a",
                "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {}}}],
            },
            {"role": "tool", "tool_name": "f", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "options": {"num_predict": 5, "stop": ["a"], "repeat_last_n": 0, "mirostat": 0},
        "think": "low",
    },
    "/api/generate": {"prompt": "a", "suffix": "", "system": "a", "template": "", "context": [1], "format": SCHEMA},
}


def damaged(value):
    """Gives copies in which one value, at any depth, is replaced or missing."""
    for key in value if isinstance(value, dict) else range(len(value)):
        inner = damaged(value[key]) if isinstance(value[key], dict | list) else ()
        for replacement in (*WRONG, *inner):
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed
        changed = copy.copy(value)
        del changed[key]
        yield changed


@pytest.mark.parametrize("path", BODIES)
def test_a_damaged_body_is_accepted_or_refused_as_invalid(path):
    require_samples()
    (dialect,) = [each.dialect for group in OPERATIONS.values() for each in group if each.paths == path]
    model = model_with(tokenizer_for("Qwen3.5-4B"))
    http = SimpleNamespace(models={}, choose_model=lambda *_: model)

    def prepare(body):
        request, _ = dialect.translate(http, parse_object(json.dumps(body).encode()))
        request.prepare()

    prepare(BODIES[path])
    for body in damaged(BODIES[path]):
        with suppress(InvalidRequestError):
            prepare(body)
