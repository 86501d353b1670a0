"""Defines what is drawn on a page, and joins words into lines.

Positions are in points on the page as it is read: x grows to the right, and y grows downwards.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.rag.readers.inline import Run, Script, join_runs


@dataclass(eq=False, slots=True)
class Word:
    """Holds characters that touch and share a font. An exponent is a word of its own."""

    text: str  # This is empty if the word is hidden or struck out. It keeps its room, or that would look like a gap.
    left: float
    right: float
    baseline: float
    size: float
    follows_space: bool = True
    follows_space_glyph: bool = False  # The file itself has a space here. PDFium infers others from gaps.
    is_bold: bool = False
    order: int = 0  # Programs draw a page in the order in which it is read, so this tells its columns apart.

    @property
    def centre(self) -> float:
        return (self.left + self.right) / 2

    @property
    def middle(self) -> float:
        """Returns the height of the middle of a small letter."""
        return self.baseline - 0.3 * self.size


class Rule(NamedTuple):
    """Is a horizontal or a vertical line."""

    position: float
    start: float
    end: float


Line = list[Word]


def lines_of(words: Iterable[Word]) -> list[Line]:
    """Cuts words, in the order in which they are drawn, where they move to another line."""
    lines: list[Line] = []
    largest = None
    for word in words:
        if largest and abs(word.baseline - largest.baseline) <= 0.62 * max(word.size, largest.size):
            lines[-1].append(word)
            largest = word if word.size > largest.size else largest
        else:
            lines.append([word])
            largest = word
    return [line for line in lines if any(word.text for word in line)]


def main_word(line: Sequence[Word]) -> Word:
    return max(line, key=lambda word: word.size)


def gap(one: Word, other: Word) -> float:
    return max(other.left - one.right, one.left - other.right)


def text_of_line(line: Sequence[Word]) -> str:
    return " ".join(join_runs(_runs(line)).split())


def _runs(line: Sequence[Word]) -> Iterator[Run]:
    base, before, last_script = main_word(line), None, ""
    for word in line:
        rise = (base.baseline - word.baseline) / base.size
        script: Script = ""
        # A script is smaller, or is a number that touches what it belongs to. Other text may just sit a little higher.
        is_touching_number = before and gap(before, word) < 0.1 * base.size and word.text[-1:].isdecimal()
        if abs(rise) > 0.1 and (word.size < 0.95 * base.size or is_touching_number):
            is_near = before is None or gap(before, word) < base.size
            script = "" if not is_near else "super" if rise > 0.18 else "sub" if rise < 0 else ""
        if before:
            # PDFium puts a space wherever the baseline moves.
            distance = gap(before, word) / base.size
            if distance > 0.17 or (word.follows_space and script == last_script and distance > 0.02):
                yield Run(" ", script if script == last_script else "")
        yield Run(word.text, script)
        if not script:
            base = word if word.size > 0.8 * base.size else base
        before, last_script = word, script
