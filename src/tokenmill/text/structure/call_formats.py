"""How each family of models writes a tool call."""

import re
from dataclasses import dataclass, replace

MISTRAL_ID_LENGTH = 9  # its templates refuse any other
MISTRAL_ID = f"[A-Za-z0-9]{{{MISTRAL_ID_LENGTH}}}"
_ARGUMENTS_KEY = re.compile(r'"arguments\\?":')
_OTHER_CALL_TAGS = ("<function=", "<arg_key>", "<tool_calls>")  # of formats that share Hermes's outer tag


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """An answer's calls are: an opening, `lead`, the calls with `between` them, and `closing`.

    One call is: its name, `after_name`, its arguments as JSON, and `after_arguments`. Mistral's models see an id in
    each call of the history, and so may write one, which is not used.
    """

    name: str
    openings: tuple[str, ...]
    lead: str = ""
    after_name: str
    after_arguments: str = ""
    between: str
    closing: str = ""
    id_marker: str = ""  # what may precede an id just after the name
    has_id_field: bool = False  # whether `, "id": "..."` may follow the arguments
    markers: tuple[str, ...] = ()  # parts of the above that a vocabulary may have as special tokens
    follows_text: bool = True  # otherwise an opening counts only at the start of the answer


HERMES = CallFormat(
    name="hermes",
    openings=("<tool_call>",),
    lead='\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    between='\n<tool_call>\n{"name": "',
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA3 = CallFormat(
    name="llama3",
    openings=tuple(
        tag + start for tag in ("", "<|python_tag|>") for start in ('{"name": "', '{"type": "function", "name": "')
    ),
    after_name='", "parameters": ',
    after_arguments="}",
    between='; {"name": "',
    markers=("<|python_tag|>",),
    follows_text=False,
)
MISTRAL = CallFormat(
    name="mistral",
    openings=("[TOOL_CALLS]",),
    lead='[{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    between=', {"name": "',
    closing="]",
    has_id_field=True,
    markers=("[TOOL_CALLS]",),
)
_MISTRAL_SPACED = replace(MISTRAL, lead=f" {MISTRAL.lead}")  # with a sentencepiece vocabulary, such as 7B v0.3's
_MISTRAL_NAMED = CallFormat(
    name="mistral",
    openings=("[TOOL_CALLS]",),
    after_name="[ARGS]",
    between="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[ARGS]"),
)
_MISTRAL_WITH_IDS = replace(_MISTRAL_NAMED, id_marker="[CALL_ID]", markers=(*_MISTRAL_NAMED.markers, "[CALL_ID]"))
# For templates that know nothing of tools. The prompt teaches it in plain text, so it has no special tokens.
GENERIC = replace(HERMES, name="generic", markers=())


def call_format_of(template: str) -> CallFormat:
    """Recognised by what the template writes for a call in the history."""
    if "tools" not in template:
        return GENERIC
    if "[TOOL_CALLS]" in template and "[ARGS]" in template:
        return _MISTRAL_WITH_IDS if "[CALL_ID]" in template else _MISTRAL_NAMED
    if "[TOOL_CALLS]" in template:
        return _MISTRAL_SPACED if "[TOOL_CALLS] [" in template else MISTRAL
    if "<tool_call>" in template:
        holds_json = _ARGUMENTS_KEY.search(template) and not any(tag in template for tag in _OTHER_CALL_TAGS)
        return HERMES if holds_json else GENERIC
    return LLAMA3 if "ipython" in template and '"parameters": ' in template else GENERIC
