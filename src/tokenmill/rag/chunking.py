"""Cuts a text along its paragraphs and sentences, into spans that are measured in a model's tokens."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

CountTokens = Callable[[Sequence[str]], list[int]]

_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n|[\f\u2029]")
_CLOSERS = "\"'”’»)\\]」』）"
_NOT_ABBREVIATED = r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Jr|No|vs)\.)(?<!\b(?:Mrs|Fig|e\.g|i\.e)\.)"
_SENTENCE_END = re.compile(
    rf"[.!?…؟।]{_NOT_ABBREVIATED}[{_CLOSERS}]{{0,3}}\s(?![a-z])"
    rf"|[。！？]+[{_CLOSERS}]*"
    r"|\n(?=[ \t]{0,16}(?:[-*•#|]|\d{1,3}[.)]\s))"  # This matches before a list item, a heading or a table's row.
    rf"|{_PARAGRAPH_END.pattern}"
)
# A sentence that is too long is cut at these places, the best first.
_BREAKS = (_SENTENCE_END, re.compile(r"\n"), re.compile(r"[,;:]\s|[，；：、]"), re.compile(r"\s+"))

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


def sentences(text: str) -> list[Span]:
    return list(_cut(text, Span(0, len(text)), _SENTENCE_END))


def split(text: str, count_tokens: CountTokens, max_tokens: int) -> list[Span]:
    """Returns few spans that do not overlap, and that hold all of the text but for the white space between them."""
    cutter = _Cutter(text, count_tokens, max_tokens)
    return [span for section in _sections(text) for span in cutter.without_overlap(section)]


def chunk(text: str, count_tokens: CountTokens, max_tokens: int) -> list[Span]:
    """Returns the spans to search, which are whole paragraphs or, where those do not fit, overlapping sentences."""
    cutter = _Cutter(text, count_tokens, max_tokens)
    return [span for section in _sections(text) for span in cutter.by_paragraph(section)]


def windows(text: str, count_tokens: CountTokens, max_tokens: int) -> list[Span]:
    """Returns, for each sentence of a short text, the longest span that starts there and fits."""
    return _Cutter(text, count_tokens, max_tokens).sliding(Span(0, len(text)))


@dataclass(frozen=True)
class _Cutter:
    text: str
    count_tokens: CountTokens
    max_tokens: int

    def without_overlap(self, section: Span) -> list[Span]:
        return self._spans(list(self._runs(self._pieces(section))))

    def sliding(self, section: Span) -> list[Span]:
        pieces = self._pieces(section)
        return self._spans([pieces[first : self._reach(pieces, first)] for first in range(len(pieces))])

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
        if level < len(_BREAKS):
            parts = list(_cut(self.text, span, _BREAKS[level]))
        else:
            middle = (span.start + span.end) // 2
            parts = [Span(span.start, middle), Span(middle, span.end)]
        pieces = []
        for piece in self._measure(parts):
            is_final = piece.tokens <= self.max_tokens or piece.end - piece.start == 1
            pieces += [piece] if is_final else self._pieces(Span(piece.start, piece.end), level + 1)
        return pieces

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


def _cut(text: str, span: Span, boundary: re.Pattern[str]) -> Iterator[Span]:
    """Yields the parts that end at each boundary, without the white space around them."""
    start = span.start
    for end in [*(match.end() for match in boundary.finditer(text, span.start, span.end)), span.end]:
        part = text[start:end].lstrip()
        if part:
            yield Span(end - len(part), end - len(part) + len(part.rstrip()))
        start = end


def _sections(text: str) -> Iterator[Span]:
    start = 0
    while len(text) - start > _SECTION_CHARS:
        earliest, latest = start + _SECTION_CHARS // 2, start + _SECTION_CHARS
        matches = (boundary.search(text, earliest, latest) for boundary in (_PARAGRAPH_END, *_BREAKS))
        end = next((match.end() for match in matches if match), latest)
        yield Span(start, end)
        start = end
    yield Span(start, len(text))
