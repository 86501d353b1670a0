"""How often one request's guesses come true."""

import math
from collections.abc import Sequence

# A model's guess starts with these chances of being right, one for each fifth of its own probability for it.
CONFIDENCE_PRIORS = (0.25, 0.45, 0.65, 0.8, 0.95)

_PRIOR_TRIALS = 3.0
_MEMORY = 0.97  # Old guesses fade, because an answer may turn from quoting to inventing, and back.


def grade_of(logprob: float) -> int:
    grades = len(CONFIDENCE_PRIORS)
    return 0 if math.isnan(logprob) else min(int(math.exp(logprob) * grades), grades - 1)


class Odds:
    """Guesses are graded by how good they looked, and each grade has a record of its own."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._hits = [prior * _PRIOR_TRIALS for prior in priors]
        self._trials = [_PRIOR_TRIALS] * len(priors)

    def chance(self, grade: int) -> float:
        return self._hits[grade] / self._trials[grade]

    def record(self, grade: int, hit: bool) -> None:
        self._hits[grade] = self._hits[grade] * _MEMORY + hit
        self._trials[grade] = self._trials[grade] * _MEMORY + 1
