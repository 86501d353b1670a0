"""Corrects published chat templates where they fail on valid tools, or show a turn otherwise than the model wrote it.

A prompt that differs from what the model wrote misses the prefix cache from that point on. Each repair is a pattern
that matches one known passage. A revision of the template without that passage is left as its publisher wrote it.
"""

import re
from typing import NamedTuple


class _Repair(NamedTuple):
    family: str  # Only a template that holds this text is repaired.
    passage: str  # Any run of blanks in it matches any other.
    replacement: str


_HARMONY, _GEMMA4 = "<|channel|>analysis<|message|>", "<|tool_call>call:"
_GEMMA4_CALLS = "{%- for tool_call in message['tool_calls'] -%}"
_GEMMA4_EMPTY_THOUGHT = r"{{- '<|channel>thought\n<channel|>' -}}"

_REPAIRS = [
    # gpt-oss names the channel before the recipient and writes compact JSON, as in OpenAI's guide to Harmony.
    _Repair(
        _HARMONY,
        '{{- "<|start|>assistant to=" }} {{- "functions." + tool_call.name + "<|channel|>commentary " }}',
        '{{- "<|start|>assistant<|channel|>commentary to=functions." + tool_call.name + " <|constrain|>" }}',
    ),
    _Repair(_HARMONY, "tool_call.arguments|tojson }}", "tool_call.arguments|tojson(separators=(',', ':')) }}"),
    # The default of an enum can be a number or null.
    _Repair(_HARMONY, 'default: " + param_spec.default }}', 'default: " ~ param_spec.default }}'),
    # The model knows three levels of effort, and the OpenAI API has more.
    _Repair(
        _HARMONY,
        '"Reasoning: " + reasoning_effort',
        '"Reasoning: " + {"none": "low", "minimal": "low", "xhigh": "high"}.get(reasoning_effort, reasoning_effort)',
    ),
    # With reasoning off, the larger Gemma 4 models are prompted with an empty thought, which the history leaves out.
    _Repair(
        _GEMMA4_EMPTY_THOUGHT,
        _GEMMA4_CALLS,
        "{%- if not enable_thinking | default(false) and not message.get('reasoning_content')"
        " and loop.previtem and loop.previtem['role'] == 'user' -%}"
        f"{_GEMMA4_EMPTY_THOUGHT}{{%- endif -%}}{_GEMMA4_CALLS}",
    ),
    # The template moves the text before a call behind the call's result, and then ends the turn without an answer.
    _Repair(
        _GEMMA4,
        _GEMMA4_CALLS,
        "{%- if message['content'] is string -%}{{- message['content'] | trim -}}"
        f"{{%- set message = dict(message, content='') -%}}{{%- endif -%}}{_GEMMA4_CALLS}",
    ),
    # It hides a parameter that is named like a keyword of JSON Schema, such as "description" or "type".
    _Repair(_GEMMA4, "if key not in standard_keys -%}", "if key not in standard_keys or value is mapping -%}"),
    # It spells true and false as JSON does, but null as Python does.
    _Repair(_GEMMA4, "{{- argument -}}", "{{- 'null' if argument is none else argument -}}"),
]


def repaired(template: str) -> str:
    is_repairable = [repair for repair in _REPAIRS if repair.family in template]
    if template.count(_GEMMA4_EMPTY_THOUGHT) > 1:  # This revision shows the empty thought in the history itself.
        is_repairable = [repair for repair in is_repairable if repair.family != _GEMMA4_EMPTY_THOUGHT]
    for _, passage, replacement in is_repairable:
        template = replacement.join(re.split(r"\s+".join(map(re.escape, passage.split())), template))
    return template
