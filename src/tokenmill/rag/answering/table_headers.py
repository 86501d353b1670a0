"""Finds the columns of a Markdown table for a passage that begins below its header."""

import re

_RULE = re.compile(r"^(\|.*)\n[ \t]*\|[-:| \t]*-[ \t:|]*\r?$", re.MULTILINE)
_OTHER_LINE = re.compile(r"^(?!\|).*\n", re.MULTILINE)
_MAX_HEADER_CHARS = 1000


def may_lack_header(passage: str) -> bool:
    return passage.startswith("|") and not _RULE.match(passage)


def header_above(text: str, start: int) -> str | None:
    """Gives the header and the rule under it, if the offset lies in the rows of a table."""
    top = text.rfind("\n\n", 0, start) + 1
    top = max((line.end() for line in _OTHER_LINE.finditer(text, top, start)), default=top)
    header = _RULE.match(text, top, top + _MAX_HEADER_CHARS)
    return header[0] if header and top < start else None
