"""A conversation as a prompt, in which only the template can write a control token.

Searching the messages for control strings is not enough: a template that trims, joins or edits them can assemble one
from harmless parts. So a conversation with any character that begins or ends a control string is rendered a second
time with those characters masked. The control strings in that rendering are the template's own.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError, nodes

from tokenmill.errors import InvalidRequestError
from tokenmill.text.controls import any_of
from tokenmill.text.jinja import chat_environment
from tokenmill.text.messages import REASONING_FIELDS, MarkedText
from tokenmill.text.unicode import require_unicode

_MAX_NESTING = 64
_FIRST_MASK = 0xD800  # Masks are surrogates, which no accepted message holds.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": True}


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str], controls: Collection[str]) -> None:
        environment = chat_environment()
        try:
            tree = environment.parse(source)
            literals = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self._template = environment.from_string(tree, globals={**variables, **_DEFAULTS})
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InvalidRequestError(
                f"The model's chat template is not valid Jinja: {error}. Correct it, or send a plain prompt.",
                param="messages",
            ) from None
        self._controls = any_of(controls)
        firsts, lasts = {control[0] for control in controls}, {control[-1] for control in controls}
        self._masks = {edge: chr(_FIRST_MASK + index) for index, edge in enumerate(sorted(firsts | lasts))}
        self._masking = str.maketrans(self._masks)
        # Templates look for tags such as </think> in a message, so these stay visible.
        self._tags = any_of(
            text
            for text in literals
            if len(text) > 2 and text[0] in firsts and text[-1] in lasts and not self._controls.search(text)
        )

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> tuple[str, list[str] | None]:
        """Gives the prompt and, if a message put a control string into it, also its parts.

        The parts alternate between text and the template's own control strings, and begin with text.
        """
        given = {**(variables or {}), "messages": list(map(_as_templates_expect, messages))}
        plain = _map_strings(given, _checked)
        prompt = self._render(plain)
        masked = {name: _map_strings(value, self._mask) for name, value in given.items()}
        if masked == plain:
            return prompt, None
        parts = self._controls.split(self._render(masked))
        if parts[1::2] == self._controls.findall(prompt):
            return prompt, None
        return prompt, self._unmask(parts, prompt)

    def render_open(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> tuple[str, list[str] | None]:
        """Works like `render`, but the prompt ends inside the last message, so that the model continues it."""
        *earlier, last = messages
        mark = secrets.token_hex(16)
        # The space after the mark tells whether the template trims its messages, as it then must this one.
        marked = {**last, "content": f"{last.get('content') or ''}{mark} "}
        prompt, parts = self.render([*earlier, marked], {**(variables or {}), "add_generation_prompt": False})
        pieces = parts or [prompt]
        index = next((index for index, piece in enumerate(pieces) if mark in piece), None)
        if index is None:
            message = "The model's chat template leaves out the last message's text, so it cannot be continued."
            raise InvalidRequestError(message, param="continue_final_message")
        before, _, after = pieces[index].partition(mark)
        kept = [*pieces[:index], before if after.startswith(" ") else before.rstrip()]
        return "".join(kept), parts and kept

    def _render(self, variables: Mapping[str, Any]) -> str:
        try:
            try:
                return self._template.render(variables)
            except Exception:
                messages = variables["messages"]
                if all("content" in message for message in messages):
                    raise
                # Templates that know nothing of tool calls take it for granted that every message has content.
                filled = [{"content": "", **message} for message in messages]
                return self._template.render(variables, messages=filled)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error).encode(errors="replace").decode()
            raise InvalidRequestError(
                f"The model's chat template does not accept these messages: {reason}", param="messages"
            ) from None

    def _mask(self, text: str) -> str:
        if text in _ROLES:  # Some templates make a control token of the role, as in '<|' + role + '|>'.
            return text
        text = self._controls.sub(lambda control: control[0].translate(self._masking), text)
        parts = self._tags.split(text)
        parts[::2] = [part.translate(self._masking) for part in parts[::2]]
        return "".join(parts)

    def _unmask(self, parts: list[str], prompt: str) -> list[str]:
        originals = {mask: edge for edge, mask in self._masks.items()}
        # A template that prints a whole object writes the masks in it as escapes.
        escapes = {json.dumps(mask).strip('"'): edge for mask, edge in originals.items()}
        originals |= {escape: edge for escape, edge in escapes.items() if escape not in prompt}
        pattern = re.compile("|".join(map(re.escape, originals)))
        return [pattern.sub(lambda mask: originals[mask[0]], part) for part in parts]


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """Like transformers, leaves out null fields and offers the reasoning under both names that templates read."""
    fields = {key: value for key, value in message.items() if value is not None}
    for name in REASONING_FIELDS:
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


def _checked(text: str) -> str:
    require_unicode(text, "messages")
    return str(text)


def _map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """Copies plain data with every string changed, keys included."""
    if depth > _MAX_NESTING:
        raise InvalidRequestError(
            f"A message or tool is nested more than {_MAX_NESTING} levels deep.", param="messages"
        )
    if isinstance(value, str):
        return change(value)
    if isinstance(value, MarkedText):
        return "".join(part if index % 2 else _map_strings(part, change) for index, part in enumerate(value.parts))
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise InvalidRequestError(f"A message holds a {type(value).__name__}; use JSON types only.", param="messages")
