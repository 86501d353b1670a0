"""Frustratingly Simple Decoding (arXiv 2305.12675): an n-gram model of the text so far penalises repetition."""

from collections import Counter
from collections.abc import Sequence


class RepetitionModel:
    """Counts every run of 1 to `n` tokens as it appears, so a penalty costs the same at any length of text."""

    def __init__(self, history: Sequence[int], n: int, beta: float) -> None:
        self._n = n
        self._beta = beta
        self._length = len(history)
        self._tail = tuple(history[-n:])
        self._counts: Counter[tuple[int, ...]] = Counter()
        for size in range(1, n + 1):
            self._counts.update(zip(*(history[start:] for start in range(size)), strict=False))

    def append(self, token: int) -> None:
        self._length += 1
        self._tail = (*self._tail, token)[-self._n :]
        for start in range(len(self._tail)):
            self._counts[self._tail[start:]] += 1

    def penalty(self, token: int) -> float:
        """Says how likely the text so far makes `token`, from 0 to 1. Longer contexts weigh more."""
        occurrences = self._counts.get((token,), 0)
        if not occurrences or self._length < self._n - 1:
            return 0.0
        penalty, weight = 0.0, 1.0
        for size in range(self._n - 1, 0, -1):
            context = self._tail[-size:]
            if followed := self._counts.get((*context, token)):
                penalty += weight * self._beta * followed / self._counts[context]
                weight *= 1 - self._beta
        return penalty + weight * occurrences / self._length
