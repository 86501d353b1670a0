"""Finds prompts that missed the prefix cache although most of them had been sent before."""

from collections.abc import Callable

from tokenmill.telemetry.diagnosis.words import Severity, Words
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.selection import Selection
from tokenmill.wording import counted

MIN_REPEATED_TOKENS = 256

# SQLite takes the plain columns from the row that has the maximum.
_FACTS = """
    count(*) AS requests, total(repeated_tokens) AS all_repeated, max(repeated_tokens),
    id, prompt_tokens, parted_at_token, parted_at_message, parted_within"""
_ADVICE = {
    "tools": "Send the same tools in the same order with every request.",
    "system": "Move what changes, such as the time or an id, from the system prompt to the last message.",
    "assistant": "Send earlier answers back unchanged. Some chat templates drop their reasoning at each new question.",
}


def case_of(selection: Selection) -> Document:
    return selection.rows(f"SELECT {_FACTS} FROM {selection.requests} AND repeated_tokens >= {MIN_REPEATED_TOKENS}")[0]


def _prompt_changed(case: Document) -> Words:
    if not case["requests"]:
        return None
    within = case["parted_within"]
    place = "the list of tools" if within == "tools" else f"message {case['parted_at_message']} ({within})"
    return (
        "Changed prompts miss the prefix cache",
        f"{counted(case['requests'], 'prompt')} began like an earlier one of the same caller and then parted from it. "
        f"So about {counted(case['all_repeated'], 'token')} that had been sent before were computed again. The worst, "
        f"{case['id']}, parted at token {case['parted_at_token']:,} of {case['prompt_tokens']:,}"
        + (f", in {place}." if within else "."),
        _ADVICE.get(within, "Add to the end of a prompt, and leave what was sent before as it is."),
    )


CONDITIONS: tuple[tuple[str, Severity, Callable[[Document], Words]], ...] = (
    ("prompt_changed", "problem", _prompt_changed),
)
