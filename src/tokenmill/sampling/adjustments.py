"""One request's bias and penalties, as the changes to its logits that a backend applies."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.batch import ADJUSTMENT
from tokenmill.types.sampling import SamplingParams

# There is a row for each token that is treated specially. `count` is how often the answer holds it.
_ROW = np.dtype([("token", "i4"), ("repeated", "?"), ("ends", "?"), ("count", "i4"), ("bias", "f4")])


def has_penalties(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


class Adjuster:
    def __init__(self, params: SamplingParams, prompt_ids: Iterable[int], end_ids: frozenset[int]) -> None:
        self._params, self._is_counting = params, has_penalties(params)
        repeated = set(prompt_ids) if params.repetition_penalty != 1 else set()
        barred = end_ids if params.min_tokens else frozenset()
        tokens = sorted({*repeated, *barred, *params.logit_bias})
        self._rows = np.array([(t, t in repeated, t in barred, 0, params.logit_bias.get(t, 0)) for t in tokens], _ROW)

    def add(self, token: int) -> None:
        """Counts a token that the answer has gained."""
        self._rows = self._with(self._rows, token)

    def adjustments(self, first_output: int, answered: int, draft: Sequence[int]) -> list[NDArray[np.void]]:
        """Gives the changes for the token after `answered` others, and then for the one after each drafted token."""
        params, rows, outputs = self._params, self._rows, []
        for index in range(len(draft) + 1):
            if index:
                rows = self._with(rows, draft[index - 1])
            out = np.empty(len(rows), ADJUSTMENT)
            out["output"], out["token"] = first_output + index, rows["token"]
            out["repetition"] = np.where(rows["repeated"], params.repetition_penalty, 1)
            penalty = params.frequency_penalty * rows["count"] + params.presence_penalty * (rows["count"] > 0)
            out["shift"] = rows["bias"] - penalty
            if answered + index < params.min_tokens:
                out["shift"][rows["ends"]] = -np.inf
            outputs.append(out)
        return outputs

    def _with(self, rows: NDArray[np.void], token: int) -> NDArray[np.void]:
        """Gives the rows with one more token counted. It leaves `rows` alone, so a draft needs no undoing."""
        if not self._is_counting:
            return rows
        place = rows["token"] == token
        if not place.any():
            return np.concatenate([rows, np.array([(token, True, False, 1, 0)], _ROW)])
        rows = rows.copy()
        rows["repeated"][place] = True
        rows["count"][place] += 1
        return rows
