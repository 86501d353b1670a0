"""How each family of models writes a tool call, and how a chat template tells which family it belongs to."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text.structure.argument_syntax import (
    JSON_WORDS,
    PYTHON_WORDS,
    JsonArguments,
    NamedArguments,
    Notation,
    Words,
)

MISTRAL_ID_LENGTH = 9  # Mistral's templates refuse an id of any other length.
MISTRAL_ID = f"[A-Za-z0-9]{{{MISTRAL_ID_LENGTH}}}"
_ARGUMENTS_KEY = re.compile(r'"arguments\\?":')


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """An answer's calls are an opening, `lead`, the calls with `between` them, and `closing`.

    One call is its name, `after_name`, its arguments and `after_arguments`. Any part of these texts that the model's
    vocabulary has as a special token stands for that token. Mistral's models see an id in each call of the history and
    so may write one, which is not used.
    """

    name: str
    openings: tuple[str, ...]
    lead: str = ""
    after_name: str
    arguments: JsonArguments | NamedArguments = JsonArguments()  # noqa: RUF009 - it is frozen
    after_arguments: str = ""
    between: str = ""  # A format without this has one call in an answer.
    closing: str = ""
    id_marker: str = ""  # This may follow the name, with an id after it.
    has_id_field: bool = False  # If so, `, "id": "..."` may follow the arguments.
    follows_text: bool = True  # If not, an opening counts only at the start of the answer.
    ends_reasoning: bool = False  # If so, the model may begin a call without closing its reasoning first.

    @property
    def texts(self) -> list[str]:
        """Lists all the fixed texts of the format."""
        texts = [*self.openings, self.lead, self.after_name, self.after_arguments, self.between, self.closing]
        if isinstance(syntax := self.arguments, NamedArguments):
            texts += [syntax.before_key, syntax.after_key, syntax.after_value, *syntax.notation.quotes]
        return [*texts, self.id_marker]

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Writes calls, each given as a name and its arguments, as the model would."""
        each = (name + self.after_name + self.arguments.write(values) + self.after_arguments for name, values in calls)
        return self.openings[0] + self.lead + self.between.join(each) + self.closing


HERMES = CallFormat(
    name="hermes",
    openings=("<tool_call>",),
    lead='\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    between='\n<tool_call>\n{"name": "',
)
# This one is for templates that know nothing of tools. The prompt teaches it in plain text, without special tokens.
GENERIC = replace(HERMES, name="generic")
LLAMA3 = CallFormat(
    name="llama3",
    openings=tuple(
        tag + start for tag in ("", "<|python_tag|>") for start in ('{"name": "', '{"type": "function", "name": "')
    ),
    after_name='", "parameters": ',
    after_arguments="}",
    between='; {"name": "',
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
)
_MISTRAL_SPACED = replace(MISTRAL, lead=f" {MISTRAL.lead}")  # SentencePiece vocabularies, as in 7B v0.3, add the space.
_MISTRAL_NAMED = CallFormat(name="mistral", openings=("[TOOL_CALLS]",), after_name="[ARGS]", between="[TOOL_CALLS]")
_MISTRAL_WITH_IDS = replace(_MISTRAL_NAMED, id_marker="[CALL_ID]")

# A call is one of the messages that a Harmony answer consists of. harmony.py describes the others.
HARMONY = CallFormat(
    name="harmony",
    openings=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
    after_name=" <|constrain|>json<|message|>",
    arguments=JsonArguments(is_compact=True),
)

GEMMA4 = CallFormat(
    name="gemma4",
    openings=("<|tool_call>",),
    lead="call:",
    after_name="{",
    arguments=NamedArguments(
        after_key=":",
        separator=",",
        closing="}",
        notation=Notation(
            comma=",",
            colon=":",
            quotes=('<|"|>',),
            has_escapes=False,
            has_bare_keys=True,
            sorts_keys=True,
            words=JSON_WORDS,
        ),
    ),
    after_arguments="<tool_call|>",
    between="<|tool_call>call:",
)


def _qwen_xml(gap: str, words: Words) -> CallFormat:
    return CallFormat(
        name="qwen-xml",
        openings=("<tool_call>",),
        lead="\n<function=",
        after_name=">\n",
        arguments=NamedArguments(
            before_key="<parameter=", after_key=">\n", after_value="\n</parameter>\n", words=words
        ),
        after_arguments="</function>\n</tool_call>",
        between=f"{gap}<tool_call>\n<function=",
        ends_reasoning=True,
    )


def _glm(after_name: str, after_key: str, after_value: str, after_arguments: str, gap: str) -> CallFormat:
    """Each argument is a line break or nothing. Laguna, Ling and Spark use this format too, each with its own."""
    return CallFormat(
        name="glm",
        openings=("<tool_call>",),
        after_name=after_name,
        arguments=NamedArguments(
            before_key="<arg_key>",
            after_key=f"</arg_key>{after_key}<arg_value>",
            after_value=f"</arg_value>{after_value}",
            words=JSON_WORDS,
        ),
        after_arguments=f"{after_arguments}</tool_call>",
        between=f"{gap}<tool_call>",
    )


def _lfm2(*quotes: str) -> CallFormat:
    words = Words(("True", "true"), ("False", "false"), ("None", "null"))
    return CallFormat(
        name="lfm2",
        openings=("<|tool_call_start|>",),
        lead="[",
        after_name="(",
        arguments=NamedArguments(
            after_key="=",
            separator=", ",
            closing=")",
            notation=Notation(quotes=quotes, words=words),
            writes_objects_as_json=True,
        ),
        between=", ",
        closing="]<|tool_call_end|>",
    )


# Templates of one family differ in their line breaks, quotes and constants. The usual variant comes first.
_QWEN_XML_VARIANTS = [_qwen_xml(gap, words) for gap in ("\n", "") for words in (PYTHON_WORDS, JSON_WORDS)]
_GLM_VARIANTS = [_glm(*breaks) for breaks in product(("", "\n"), repeat=5)]
_LFM2_VARIANTS = [_lfm2('"', "'"), _lfm2("'", '"')]
LFM2 = _LFM2_VARIANTS[0]
_SAMPLE_CALLS = [("first", {"a": "text", "b": True}), ("second", {"c": 1})]


@lru_cache(maxsize=64)
def call_format_of(template: str) -> CallFormat:
    """Recognises the format by what the template writes for a call in the history."""
    if "tools" not in template:
        return GENERIC
    if "<|channel|>analysis<|message|>" in template and "<|call|>" in template:
        return HARMONY
    if "<|tool_call>call:" in template:
        return GEMMA4
    if "[TOOL_CALLS]" in template and "[ARGS]" in template:
        return _MISTRAL_WITH_IDS if "[CALL_ID]" in template else _MISTRAL_NAMED
    if "[TOOL_CALLS]" in template:
        return _MISTRAL_SPACED if "[TOOL_CALLS] [" in template else MISTRAL
    if "<tool_call>" in template:
        if "<function=" in template:
            return _variant_in(template, _QWEN_XML_VARIANTS)
        if "<arg_key>" in template:
            return _variant_in(template, _GLM_VARIANTS)
        return HERMES if _ARGUMENTS_KEY.search(template) and "<tool_calls>" not in template else GENERIC
    if "<|tool_call_start|>" in template or "<|tool_list_start|>" in template or "List of tools: [" in template:
        return _variant_in(template, _LFM2_VARIANTS)
    return LLAMA3 if "ipython" in template and '"parameters": ' in template else GENERIC


def _variant_in(template: str, variants: Sequence[CallFormat]) -> CallFormat:
    """Has the template render two calls, and finds the variant that writes them the same way."""
    from tokenmill.text.chat import ChatTemplate  # Jinja is slow to import.

    calls = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in _SAMPLE_CALLS]
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": calls},
    ]
    try:
        prompt, _ = ChatTemplate(template, {"bos_token": "", "eos_token": ""}, ()).render(messages)
    except InvalidRequestError:
        prompt = ""
    return next((variant for variant in variants if variant.write(_SAMPLE_CALLS) in prompt), variants[0])
