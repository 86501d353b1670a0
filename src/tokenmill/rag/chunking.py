"""Cuts a text along its paragraphs and sentences, into spans that are measured in a model's tokens."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

CountTokens = Callable[[Sequence[str]], Sequence[int]]
# It takes some pieces of text, and gives a function that rates the run of them from one index up to another.
Rate = Callable[[Sequence[str]], Callable[[int, int], float]]

_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n|[\f\u2029]")
_CLOSERS = "\"'”’»)\\]」』）"
_NOT_ABBREVIATED = r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Jr|No|vs)\.)(?<!\b(?:Mrs|Fig|e\.g|i\.e)\.)"
_SENTENCE_END = re.compile(
    rf"[.!?…؟।]{_NOT_ABBREVIATED}[{_CLOSERS}]{{0,3}}\s(?![a-z])"
    rf"|[。！？]+[{_CLOSERS}]*"
    r"|\n(?=[ \t]{0,16}(?:[-*•#|]|\d{1,3}[.)]\s))"  # This matches before a list item, a heading or a table's row.
    rf"|{_PARAGRAPH_END.pattern}"
)
_LINE_END = re.compile(r"\n")
# The readers write a table's row as one line of "Column: value; Column: value". Markdown has a line for each row.
_CELL_END = re.compile(r";(?= [^;:\n]{1,120}: )")
_FIRST_CELL = re.compile(r"[^;:\n]{1,120}: ")
# A sentence or a cell that is too long is cut at these places, the best first.
_BREAKS = (_SENTENCE_END, _LINE_END, re.compile(r"[,;]\s|[，；、]"), re.compile(r"(?<!:)\s+"), re.compile(r"\s+|："))

# A tokenizer may read any length of unknown characters as one token, so characters count too.
_MAX_CHARS_PER_TOKEN = 16
# Texts are tokenised a section at a time, which bounds the memory that a long one takes.
_SECTION_CHARS = 1 << 17


class Span(NamedTuple):
    start: int
    end: int


class _Piece(NamedTuple):
    start: int
    end: int
    tokens: int


def paragraphs(text: str) -> list[Span]:
    return list(_cut(text, Span(0, len(text)), _PARAGRAPH_END))


def sentences(text: str) -> list[Span]:
    return list(_cut(text, Span(0, len(text)), _SENTENCE_END))


def split(text: str, count_tokens: CountTokens, max_tokens: int) -> list[Span]:
    """Returns few spans that do not overlap, and that hold all of the text but for the white space between them."""
    cutter = _Cutter(text, count_tokens, max_tokens)
    return [span for section in _sections(text, Span(0, len(text))) for span in cutter.without_overlap(section)]


def chunk(text: str, count_tokens: CountTokens, max_tokens: int, borders: Sequence[int] = ()) -> list[Span]:
    """Returns the spans to search, which are whole paragraphs or, where those do not fit, overlapping sentences.

    No span crosses one of the `borders`, which are ascending offsets.
    """
    cutter = _Cutter(text, count_tokens, max_tokens)
    sections = (section for pair in pairwise([0, *borders, len(text)]) for section in _sections(text, Span(*pair)))
    return [span for section in sections for span in cutter.by_paragraph(section)]


def best_window(text: str, count_tokens: CountTokens, max_tokens: int, rate: Rate) -> Span:
    """Returns the run of sentences of a short text that fits and is rated highest. The first wins a tie."""
    return _Cutter(text, count_tokens, max_tokens).best(Span(0, len(text)), rate)


@dataclass(frozen=True)
class _Cutter:
    text: str
    count_tokens: CountTokens
    max_tokens: int

    def without_overlap(self, section: Span) -> list[Span]:
        return self._spans(list(self._runs(self._pieces(section))))

    def best(self, span: Span, rate: Rate, level: int = 0) -> Span:
        """Only the winner is cut further and measured as a whole, so the work is in proportion to the text."""
        pieces = self._measure(self._parts(span, level))
        rating = rate([self.text[piece.start : piece.end] for piece in pieces])
        runs = [(first, self._reach(pieces, first)) for first in range(len(pieces))]
        first, stop = max(runs, key=lambda run: rating(*run))
        winner = pieces[first]
        if winner.tokens > self.max_tokens and winner.end - winner.start > 1:
            return self.best(Span(winner.start, winner.end), rate, level + 1)
        fitting = self._spans([pieces[first:stop]])
        rating = rate([self.text[start:end] for start, end in fitting]) if len(fitting) > 1 else rating
        return fitting[max(range(len(fitting)), key=lambda index: rating(index, index + 1))]

    def by_paragraph(self, section: Span) -> list[Span]:
        runs: list[list[_Piece]] = []
        for paragraph in self._measure(list(_cut(self.text, section, _PARAGRAPH_END))):
            # A heading or another short paragraph says too little alone, and leads into the next.
            lead = runs.pop() if runs and _tokens(runs[-1]) < self.max_tokens // 4 else []
            if _tokens(lead) + paragraph.tokens <= self.max_tokens:
                runs.append([*lead, paragraph])
            else:
                runs += self._overlapping_runs(lead + self._pieces(Span(paragraph.start, paragraph.end)))
        return self._spans(runs)

    def _pieces(self, span: Span, level: int = 0) -> list[_Piece]:
        """Returns the span's sentences, and cuts one that is too long into the largest parts that fit."""
        pieces = []
        for piece in self._measure(self._parts(span, level)):
            is_final = piece.tokens <= self.max_tokens or piece.end - piece.start == 1
            pieces += [piece] if is_final else self._pieces(Span(piece.start, piece.end), level + 1)
        return pieces

    def _parts(self, span: Span, level: int) -> list[Span]:
        """Cuts the span once. Each level cuts at worse places than the one before it."""
        text = self.text
        if level == 0:
            return [
                part for each in _cut(text, span, _PARAGRAPH_END) for part in _cut(text, each, _unit_end(text, each))
            ]
        if level <= len(_BREAKS):
            return list(_cut(text, span, _BREAKS[level - 1]))
        middle = (span.start + span.end) // 2
        return [Span(span.start, middle), Span(middle, span.end)]

    def _runs(self, pieces: Sequence[_Piece]) -> Iterator[list[_Piece]]:
        first = 0
        while first < len(pieces):
            stop = self._reach(pieces, first)
            yield list(pieces[first:stop])
            first = stop

    def _overlapping_runs(self, pieces: Sequence[_Piece]) -> Iterator[list[_Piece]]:
        """Yields runs of pieces that fit. For context, a run repeats the sentence before it if that is short.

        The last run reaches back as far as it can, so that it is never a short remainder.
        """
        first, last_run = 0, len(pieces) - self._reach(pieces[::-1], 0)
        while first < last_run:
            stop = self._reach(pieces, first)
            yield list(pieces[first:stop])
            repeats = pieces[stop - 1].tokens <= self.max_tokens // 4 and self._reach(pieces, stop - 1) > stop
            first = stop - 1 if repeats else stop
        yield list(pieces[last_run:])

    def _reach(self, pieces: Sequence[_Piece], first: int) -> int:
        """Returns the end of the longest run that starts at `first` and fits."""
        stop, room = first + 1, self.max_tokens - pieces[first].tokens
        while stop < len(pieces) and (room := room - pieces[stop].tokens) >= 0:
            stop += 1
        return stop

    def _spans(self, runs: list[list[_Piece]]) -> list[Span]:
        """Measures each run again as a whole and halves it if need be, as pieces may take more tokens together."""
        wholes = iter(self._measure([Span(run[0].start, run[-1].end) for run in runs if len(run) > 1]))
        spans = []
        for run in runs:
            whole = next(wholes) if len(run) > 1 else run[0]
            if whole.tokens <= self.max_tokens or len(run) == 1:
                spans.append(Span(whole.start, whole.end))
            else:
                spans += self._spans([run[: len(run) // 2], run[len(run) // 2 :]])
        return spans

    def _measure(self, spans: Sequence[Span]) -> list[_Piece]:
        # A span whose characters alone make it too long is not worth tokenising.
        floors = [math.ceil((end - start) / _MAX_CHARS_PER_TOKEN) for start, end in spans]
        texts = [
            self.text[start:end] if floor <= self.max_tokens else ""
            for (start, end), floor in zip(spans, floors, strict=True)
        ]
        counts = self.count_tokens(texts)
        return [_Piece(*span, max(floor, count)) for span, floor, count in zip(spans, floors, counts, strict=True)]


def _tokens(run: Sequence[_Piece]) -> int:
    return sum(piece.tokens for piece in run)


def _unit_end(text: str, paragraph: Span) -> re.Pattern[str]:
    """Returns where a paragraph is best cut. A full stop within a table's cell would part a value from its column."""
    if text.startswith("|", paragraph.start):
        return _LINE_END
    is_row = _FIRST_CELL.match(text, *paragraph) and _CELL_END.search(text, *paragraph)
    return _CELL_END if is_row else _SENTENCE_END


def _cut(text: str, span: Span, boundary: re.Pattern[str]) -> Iterator[Span]:
    """Yields the parts that end at each boundary, without the white space around them."""
    start = span.start
    for end in [*(match.end() for match in boundary.finditer(text, span.start, span.end)), span.end]:
        part = text[start:end].lstrip()
        if part:
            yield Span(end - len(part), end - len(part) + len(part.rstrip()))
        start = end


def _sections(text: str, span: Span) -> Iterator[Span]:
    start = span.start
    while span.end - start > _SECTION_CHARS:
        earliest, latest = start + _SECTION_CHARS // 2, start + _SECTION_CHARS
        matches = (boundary.search(text, earliest, latest) for boundary in (_PARAGRAPH_END, *_BREAKS))
        end = next((match.end() for match in matches if match), latest)
        yield Span(start, end)
        start = end
    yield Span(start, span.end)
