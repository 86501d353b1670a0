"""Applies what is drawn over and between a page's words: strokes through them, fraction bars and form fields."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.inline import fraction
from tokenmill.rag.readers.pdf.words import Rule, Word, gap, text_of_line


def strike_out(words: list[Word], rules: Sequence[Rule], reading: Reading) -> None:
    """Empties the words that a line runs through. A line that reaches well past them belongs to a chart or a table."""
    by_height = _ByHeight(words)
    for rule in rules:
        crossed = [
            word
            for word in by_height.between(rule.position, rule.position + 30)
            if 0.15 < (word.baseline - rule.position) / word.size < 0.5 and rule.start < word.centre < rule.end
        ]
        if crossed:
            overhang = max(min(word.left for word in crossed) - rule.start, rule.end - max(w.right for w in crossed))
            if overhang < 1.5 * crossed[0].size:
                reading.leave_out("struck-out text")
                for word in crossed:
                    word.text = ""


def with_fractions(words: list[Word], rules: Sequence[Rule]) -> tuple[list[Word], bool]:
    """Joins what stands above and below a bar in a line of text. The line under a sum has no text beside it.

    It also tells whether anything looked like a fraction, joined or not.
    """
    has_fractions = False
    by_height = _ByHeight(words)
    replaced: dict[Word, Word | None] = {}
    for rule in rules:
        near = [word for word in by_height.between(rule.position - 12, rule.position + 20) if word not in replaced]
        inside = [word for word in near if word.left > rule.start - 1 and word.right < rule.end + 1]
        above = [word for word in inside if 0 < rule.position - word.baseline < word.size]
        below = [word for word in inside if 0.5 * word.size < word.baseline - rule.position < 1.4 * word.size]
        if not (above and below):
            continue
        # A fraction's bar is no wider than its words, while a table's rule spans the whole cell.
        left, right = min(word.left for word in above + below), max(word.right for word in above + below)
        has_fractions |= max(left - rule.start, rule.end - right) < 0.35 * above[0].size
        bar = Word("", rule.start, rule.end, rule.position, 0)
        level = (word for word in near if 0.15 < (word.baseline - rule.position) / word.size < 0.45)
        if beside := next((word for word in level if -1 < gap(word, bar) < word.size), None):
            above, below = (sorted(part, key=lambda word: word.order) for part in (above, below))
            text = fraction(text_of_line(above), text_of_line(below))
            has_fractions = True
            replaced |= dict.fromkeys(above + below)
            # It is set apart, so that "2" before "1/2" does not become "21/2".
            left = rule.start + 0.2 * beside.size
            replaced[above[0]] = replace(beside, text=text, left=left, right=rule.end, order=above[0].order)
    return [kept for word in words if (kept := replaced.get(word, word))], has_fractions


def with_fields(words: list[Word], fields: Sequence[tuple[str, Word]]) -> list[Word]:
    """Puts each field's value into the line of its label. A field with nothing beside it is named instead."""
    placed = list(words)
    for name, field in sorted(fields, key=lambda each: (round(each[1].baseline), each[1].left)):
        level = [word for word in placed if abs(word.middle - field.baseline) < max(field.size, word.size) / 2]
        if level:
            # A check box stands before its label, and any other field after it.
            before = [word for word in level if word.left < field.left]
            neighbour = max(before, key=lambda word: word.left) if before else min(level, key=lambda word: word.left)
            index = placed.index(neighbour) + bool(before)
            value = replace(neighbour, text=field.text, left=field.left + 2, right=field.right - 2, is_bold=False)
            value.follows_space = True
        else:
            above = [word for word in placed if word.baseline < field.baseline]
            index = placed.index(max(reversed(above), key=lambda word: round(word.baseline))) + 1 if above else 0
            value = replace(field, size=min(field.size, 10))
        is_labelled = bool(level) and (bool(before) or field.text.startswith("["))
        # Programs give fields names such as "Text12" or "f1_01[0]", which say nothing.
        if not is_labelled and re.search(r"[^\W\d_]{3}", name) and not re.match(r"(?i)text|field|check ?box", name):
            value.text = f"{name.removesuffix(':')}: {value.text}"
        placed.insert(index, value)
    for order, word in enumerate(placed):
        word.order = order
    return placed


class _ByHeight:
    def __init__(self, words: Sequence[Word]) -> None:
        self._words = sorted(words, key=lambda word: word.baseline)
        self._baselines = [word.baseline for word in self._words]

    def between(self, top: float, bottom: float) -> list[Word]:
        return self._words[bisect_left(self._baselines, top) : bisect_right(self._baselines, bottom)]
