"""Finds the tables that have no lines between their columns, by the gaps that run down through their rows."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tokenmill.rag.readers.pdf.ruled import WordRows
from tokenmill.rag.readers.pdf.words import Line, Word, gap, main_word, text_of_line
from tokenmill.rag.readers.tables import is_figure

_MIN_GAP = 0.9  # This is in units of the font's size, as the other distances here are. A space is about 0.3.
# These belong to the text after them, however far away it is.
_MARKER = re.compile(r"[^\w\s–—-]|o|\[.\]|\(?(?:\d{1,3}|[a-zA-Z]|[ivx]+)[.)]")
# This matches "5 kg" or "40.00 CR".
_QUANTITY = re.compile(r"\W{0,2}\d[\d., ]{0,20}\D{1,5}")


class _Phrase(NamedTuple):
    words: list[Word]
    left: float
    right: float
    baseline: float
    size: float
    text: str

    def overlaps(self, left: float, right: float) -> bool:
        return self.left < right and left < self.right


_Level = list[_Phrase]  # These stand at the same height.


def aligned_tables(lines: Sequence[Line]) -> Iterator[WordRows]:
    """Takes the lines of one column of the page."""
    run: list[_Level] = []
    for level in [*_levels([phrase for line in lines for phrase in _phrases(line)]), []]:
        if run and not (level and _continues(run, level)):
            while run and len(run[-1]) == 1 and not (len(run) > 1 and _is_wrapped(run[-2], run[-1])):
                run.pop()
            top = _count_above_header(run)
            tables = (_table(part) and _table(_recut(part)) for part in (run[:top], run[top:]))
            yield from filter(None, tables)
            run = []
        if run or len(level) > 1:
            run.append(level)


def _count_above_header(run: list[_Level]) -> int:
    """A letterhead, with words on the left and on the right, may stand right above a table."""
    counts = list(map(len, run[:12]))
    top = counts.index(max(counts)) if counts else 0
    if not top or any(is_figure(each.text) for each in run[top]) or max(counts[:top]) > counts[top] * 2 / 3:
        return 0
    # The line above belongs to the header if it has a heading over several columns, or a heading's first line.
    is_in_header = run[top - 1][0].left > run[top][0].right and _distance(run[top - 1], run[top]) < 2.2
    return top - is_in_header


def _is_far(before: Word, word: Word) -> bool:
    return gap(before, word) > _MIN_GAP * max(word.size, before.size)


def _recut(levels: list[_Level]) -> list[_Level]:
    """Cuts again what is known to be a table, where a narrower gap is enough to part two cells."""
    has_glyphs = any(word.follows_space_glyph for level in levels for each in level for word in each.words[1:])

    def is_apart(before: Word, word: Word) -> bool:
        return gap(before, word) > (0.15 if has_glyphs and not word.follows_space_glyph else 0.7) * word.size

    return [[part for each in level for part in _phrases(each.words, is_apart)] for level in levels]


def _phrases(line: Line, is_apart: Callable[[Word, Word], bool] = _is_far) -> Iterator[_Phrase]:
    groups = [[line[0]]]
    for word in line[1:]:
        is_marked = len(groups[-1]) == 1 and _MARKER.fullmatch(groups[-1][0].text)
        if is_apart(groups[-1][-1], word) and not is_marked:
            groups.append([])
        groups[-1].append(word)
    for words in groups:
        main, left, right = main_word(words), min(word.left for word in words), max(word.right for word in words)
        yield _Phrase(words, left, right, main.baseline, main.size, text_of_line(words))


def _levels(phrases: list[_Phrase]) -> list[_Level]:
    levels: list[_Level] = []
    for phrase in sorted(phrases, key=lambda each: each.baseline):
        if not levels or phrase.baseline - levels[-1][0].baseline > 0.3 * phrase.size:
            levels.append([])
        levels[-1].append(phrase)
    return [sorted(level, key=lambda each: each.left) for level in levels]


def _distance(upper: _Level, lower: _Level) -> float:
    return (lower[0].baseline - upper[0].baseline) / max(upper[0].size, lower[0].size)


def _continues(run: list[_Level], level: _Level) -> bool:
    """A table ends at a wide gap, or at text that runs across its columns."""
    wide = [each for each in run[-8:] if len(each) > 1]
    if not wide or _distance(run[-1], level) > 3.2:
        return False
    return len(level) > 1 or not _spans(level[0], wide[-1:])


def _spans(phrase: _Phrase, levels: Sequence[_Level]) -> bool:
    return any(sum(other.overlaps(phrase.left, phrase.right) for other in level) > 1 for level in levels)


def _is_wrapped(upper: _Level, lower: _Level) -> bool:
    """Tells the rest of a row's long cells from a new row. A line with a figure is never joined to the one above."""
    distance = _distance(upper, lower)
    if distance < 0.85:  # Cells of different heights are centred beside each other.
        return True
    if distance > 1.45 or any(is_figure(each.text) or _QUANTITY.fullmatch(each.text) for each in lower):
        return False
    is_indented = len(upper) > 1 and lower[0].left > upper[0].right
    return is_indented or (len(lower) == 1 and lower[0].text[:1].islower())


def _table(levels: list[_Level]) -> WordRows | None:
    wide = [level for level in levels if len(level) > 1]
    if len(wide) < 2:
        return None
    columns = _columns(levels, sorted(wide, key=len)[-20:])
    if len(columns) < 2:
        return None
    rows: WordRows = []
    for number, level in enumerate(levels):
        if not number or not _is_wrapped(levels[number - 1], level):
            rows.append([[] for _ in columns])
        for phrase in level:
            covered = [index for index, column in enumerate(columns) if phrase.overlaps(*column)]
            first, *others = covered or [min(range(len(columns)), key=lambda at: abs(columns[at][0] - phrase.left))]
            rows[-1][first] += phrase.words
            for index in others:
                rows[-1][index] = rows[-1][index] or rows[-1][first]
    # Prose in two columns has long lines in both, and a loosely justified paragraph has gaps that do not line up.
    stacks = [[each for level in levels for each in level if each.overlaps(*column)] for column in columns]
    is_prose = all(median(len(each.text) for each in stack) > 30 for stack in stacks)
    return rows if len(rows) > 1 and not is_prose and any(map(_is_aligned, stacks[1:])) else None


def _is_aligned(stack: list[_Phrase]) -> bool:
    """Justified lines end together too, so only figures count as aligned on the right."""
    return any(
        abs(upper.left - lower.left) < 1
        or abs(upper.left + upper.right - lower.left - lower.right) < 2
        or is_figure(lower.text)
        for upper, lower in pairwise(stack)
    )


def _columns(levels: list[_Level], fullest: list[_Level]) -> list[tuple[float, float]]:
    columns: list[tuple[float, float]] = []
    for left, right in sorted(
        (each.left, each.right) for level in levels for each in level if not _spans(each, fullest)
    ):
        if columns and left < columns[-1][1]:
            columns[-1] = columns[-1][0], max(right, columns[-1][1])
        else:
            columns.append((left, right))
    # A heading that is set to the left may miss its figures, which are set to the right.
    has_heading = [any(each.overlaps(*column) for each in levels[0]) for column in columns]
    has_values = [any(each.overlaps(*column) for level in levels[1:] for each in level) for column in columns]
    for index in reversed(range(len(columns) - 1)):
        if has_heading[index] and not has_values[index] and not has_heading[index + 1]:
            columns[index : index + 2] = [(columns[index][0], columns[index + 1][1])]
    return columns
