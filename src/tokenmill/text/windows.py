"""Encodes text of any length in bounded memory.

The tokenizers library needs about 300 bytes for each character that it is given. So a long text is encoded in windows
that overlap, and two windows are joined only where they agree on every token over a long stretch. A token depends on
its neighbourhood alone, which makes the result the same as that of one call.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

import tokenizers

WINDOW_CHARS = 2**15
# A window's first and last tokens may be wrong, because it lacks their neighbours. The stretch between these two
# distances from the end of one window is far from both that end and the next window's start.
_OVERLAP_CHARS = 2048
_SEAM_START_CHARS, _SEAM_END_CHARS = 1536, 512

# These limits hold for the whole process, however many models and threads it has.
_FREE_CHARS = 2**11  # A text this short needs so little memory that it never waits for a turn.
_windows_in_memory = threading.BoundedSemaphore(4)
_wide_window_in_memory = threading.Lock()


def encode_all(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    """Gives each text's ids, without special tokens around them. A caller that stops early saves the rest's work."""
    batch: list[str] = []
    batch_chars = 0
    for text in texts:
        if batch_chars + len(text) > WINDOW_CHARS:
            yield from _encode_batch(backend, batch, batch_chars)
            batch, batch_chars = [], 0
        if len(text) > WINDOW_CHARS:
            yield _encode_long(backend, text)
        else:
            batch.append(text)
            batch_chars += len(text) + 1
    yield from _encode_batch(backend, batch, batch_chars)


def _encode_batch(backend: tokenizers.Tokenizer, texts: list[str], num_chars: int) -> list[list[int]]:
    with _turn(num_chars):  # Only the library's batch methods release the GIL.
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _encode_long(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    ids: list[int] = []
    shared: dict[int, int] = {}  # One object for each id makes a token cost 8 bytes instead of 40.
    window, taken_to = _Window(backend, text, 0, WINDOW_CHARS), 0
    while True:
        following = None
        if window.end < len(text):
            following = _Window(backend, text, window.restart, window.restart + WINDOW_CHARS)
            seam = window.end - _SEAM_START_CHARS, window.end - _SEAM_END_CHARS
            tokens = window.tail_between(*seam)
            if not tokens or tokens != following.head_between(*seam):
                # This happens inside one endless word, whose tokens depend on where it began.
                window = _Window(backend, text, window.start, 2 * window.end - window.start)
                continue
        first = window.head_index(taken_to)
        taken_to = window.end - _SEAM_END_CHARS
        kept = window.ids[first : window.tail_index(taken_to) if following else None]
        ids += map(shared.setdefault, kept, kept)
        if following is None:
            return ids
        window = following


_Token = tuple[int, int, int]  # These are its first character, the character after its last, and its id.


class _Window:
    """Holds the ids of `text[start:end]`, and the places of only those tokens that a neighbour may overlap."""

    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        with _turn(self.end - start):
            (encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
            self.ids: list[int] = encoding.ids
            indices = range(len(self.ids))

            def token(index: int) -> _Token:
                first, stop = encoding.token_to_chars(index) or (0, 0)
                return start + first, start + stop, self.ids[index]

            head_stop = bisect_left(indices, start + 2 * _OVERLAP_CHARS, key=lambda index: token(index)[0])
            self._tail_start = bisect_left(indices, self.end - _OVERLAP_CHARS, key=lambda index: token(index)[0])
            self._head = [*map(token, indices[:head_stop])]
            self._tail = [*map(token, indices[self._tail_start :])]
            self.restart = self._choose_restart(encoding)

    def head_index(self, position: int) -> int:
        """Gives the index of the first token that begins at this character or later."""
        return bisect_left(self._head, (position,))

    def tail_index(self, position: int) -> int:
        return self._tail_start + bisect_left(self._tail, (position,))

    def head_between(self, start: int, stop: int) -> list[_Token]:
        return [token for token in self._head if start <= token[0] < stop]

    def tail_between(self, start: int, stop: int) -> list[_Token]:
        return [token for token in self._tail if start <= token[0] < stop]

    def _choose_restart(self, encoding: tokenizers.Encoding) -> int:
        """The next window best begins with a word, or a run of digits could be grouped differently there."""
        before_seam = self.tail_between(0, self.end - _SEAM_START_CHARS)
        for index, (position, _, _) in enumerate(before_seam, self._tail_start):
            if index and encoding.token_to_word(index) != encoding.token_to_word(index - 1):
                return position
        return before_seam[0][0] if before_seam else self.end - _OVERLAP_CHARS


def _turn(num_chars: int) -> AbstractContextManager[object]:
    if num_chars <= _FREE_CHARS:
        return nullcontext()
    return _windows_in_memory if num_chars <= WINDOW_CHARS + 1 else _wide_window_in_memory
