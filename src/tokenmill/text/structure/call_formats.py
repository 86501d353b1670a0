"""How each family of models writes a tool call."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """An answer's calls are: an opening, `lead`, the calls with `between` them, and `closing`.

    One call is: its name, `after_name`, its arguments as JSON, and `after_arguments`.
    """

    name: str
    openings: tuple[str, ...]
    lead: str = ""
    after_name: str
    after_arguments: str = ""
    between: str
    closing: str = ""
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
# For templates that know nothing of tools. The prompt teaches it in plain text, so it has no special tokens.
GENERIC = replace(HERMES, name="generic", markers=())


def call_format_of(template: str) -> CallFormat:
    """Recognised by what the template writes for a call in the history."""
    if "tools" not in template:
        return GENERIC
    if "[TOOL_CALLS]" in template:
        return _MISTRAL_NAMED if "[ARGS]" in template else _MISTRAL_SPACED if "[TOOL_CALLS] [" in template else MISTRAL
    if "<tool_call>" in template:
        holds_xml = "<function=" in template or "<arg_key>" in template
        return GENERIC if holds_xml else HERMES
    return LLAMA3 if "ipython" in template and '"parameters": ' in template else GENERIC
