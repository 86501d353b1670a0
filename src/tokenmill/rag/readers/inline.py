"""Spells in plain text what a format says by position, font or counting: scripts, symbols and list numbers."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

from tokenmill.rag.readers.contents import Reading

Script = Literal["", "super", "sub"]

_SUBSCRIPT_DIGITS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_ONE_TERM = re.compile(r"[-−+]?\d+(?:\.\d+)?|[^\W\d]+|.")
# These mean the same on the line as above it.
_NO_EXPONENT = re.compile(r"st|nd|rd|th|er|re|ère|ème|TM|[®™©°*†‡′″]+|\[.*\]")
_SYMBOL_FONT = re.compile(r"(?:[A-Z]{6}\+)?(Symbol|Webdings|Wingdings) ?([23]?)(?:MT|-Regular)?", re.IGNORECASE)
_WORD_BULLET = "\uf0b7"  # This is from Symbol, but keeps its code when another font stands in for that.
_PRIVATE = re.compile("[\ue000-\uf8ff]")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10, "ix": 9, "v": 5,
          "iv": 4, "i": 1}  # fmt: skip


class Run(NamedTuple):
    text: str
    script: Script = ""


def join_runs(runs: Iterable[Run]) -> str:
    """Joins runs first, since editors cut one exponent into several."""
    groups = groupby((run for run in runs if run.text), key=lambda run: run.script)
    pieces = [Run("".join(run.text for run in group), script) for script, group in groups]
    texts = [scripted(*piece) for piece in pieces]
    for index, (text, script) in enumerate(pieces[:-1]):
        # Without brackets, x^2y would not say where the exponent ends.
        if script and texts[index][0] in "^_" and texts[index][-1].isalnum() and texts[index + 1][0].isalnum():
            texts[index] = f"{texts[index][0]}({text})"
    return "".join(texts)


def scripted(text: str, script: Script) -> str:
    """Returns ^6, ^(n+1), ₂ or _max."""
    core = text.strip()
    if not script or not core or (script == "super" and _NO_EXPONENT.fullmatch(core)):
        return text
    if script == "sub" and core.isdecimal():
        return text.translate(_SUBSCRIPT_DIGITS)
    return text.replace(core, ("^" if script == "super" else "_") + bracketed(core), 1)


def bracketed(text: str) -> str:
    return text if _ONE_TERM.fullmatch(text) else f"({text})"


def fraction(above: str, below: str) -> str:
    return f"{bracketed(above)}/{bracketed(below)}"


def in_font(text: str, font: str, reading: Reading, *, only_private: bool = False) -> str:
    """Returns the characters that a font shows. In Symbol, "m" is μ, so "5 mg" would be a thousand times too much.

    Files store such a character as its code, or moved into the private range that begins at U+F000.
    """
    if match := _SYMBOL_FONT.fullmatch(font):
        from mammoth.docx.dingbats import dingbats

        name = f"{match[1].title()} {match[2]}".strip()
        codes = (0xF000,) if only_private else (0, 0xF000)
        shown = {ord(each): dingbats.get((name, ord(each) & 0xFF)) for each in text if ord(each) & ~0xFF in codes}
        text = text.translate({code: character for code, character in shown.items() if character})
    text, num_unknown = _PRIVATE.subn("\ufffd", text.replace(_WORD_BULLET, "•"))
    if num_unknown:
        reading.warn("Symbols that only their font knows were replaced with \ufffd.")
    return text


def numeral(number: int, style: str) -> str:
    """Spells a list item's number in one of the styles that HTML calls 1, a, A, i and I."""
    if style in ("a", "A") and 0 < number < 800:
        return chr(ord(style) + (number - 1) % 26) * ((number + 25) // 26)
    if style in ("i", "I") and 0 < number < 4000:
        spelled = ""
        for letters, value in _ROMAN.items():
            times, number = divmod(number, value)
            spelled += letters * times
        return spelled if style == "i" else spelled.upper()
    return str(number)


def checkbox(is_checked: bool) -> str:
    return "[x]" if is_checked else "[ ]"
