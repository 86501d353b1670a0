"""One request's strategy and the state that it keeps between tokens."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tokenmill.sampling.random import uniform
from tokenmill.sampling.strategies import filters
from tokenmill.sampling.strategies.filters import Indices, Probabilities
from tokenmill.sampling.strategies.fsd import RepetitionModel
from tokenmill.types.strategy import Strategy

_MIN_TEMPERATURE = 0.001
_RANDOM_FSD_STEPS = 10  # random_fsd tosses a coin for this many tokens, and is plain FSD from then on.
_COIN_STREAM = 1


class StrategySampler:
    def __init__(
        self,
        strategy: Strategy,
        *,
        temperature: float,
        seed: int,
        prompt_ids: Sequence[int],
        banned_ids: frozenset[int],
        end_ids: frozenset[int],
    ) -> None:
        self._name = strategy.name
        self._parameters = {**strategy.defaults, **strategy.parameters}
        self._temperature = temperature
        self._seed = seed
        self._banned_ids = banned_ids
        self._end_ids = end_ids
        self._pool_size = 1 if strategy.name == "greedy" else int(self._parameters["pool_size"])
        self._bypasses_left = int(self._parameters["eos_bypassing_max"])
        self._position = 0
        self._max_surprise_bits = 2 * self._parameters["tau"] if strategy.name == "mirostat" else math.inf
        self._repetition = None
        if strategy.name in ("fsd", "random_fsd"):
            self._repetition = RepetitionModel(prompt_ids, int(self._parameters["n"]), self._parameters["beta"])
        # The pool stays full even if every banned token is among the candidates.
        self.num_candidates = self._pool_size + len(banned_ids)

    def choose(self, ids: NDArray[np.int32], logits: NDArray[np.float32]) -> int:
        """Gives an index into the candidates, which come by falling raw logit. Call it once for each new token."""
        all_ids, all_logits = ids.tolist(), logits.tolist()
        pool = [index for index, token in enumerate(all_ids) if token not in self._banned_ids][: self._pool_size] or [0]
        tokens = [all_ids[index] for index in pool]
        p = self._softmax([all_logits[index] for index in pool])

        if self._repetition is not None and not self._coin_says_sample():
            kept = filters.top_k(p, int(self._parameters["k"]))
            choice = self._least_repetitive(self._repetition, tokens, p[: len(kept)])
        else:
            kept = self._filter(p)
            choice = self._sample(p, kept)
        if self._bypasses_left and tokens[choice] in self._end_ids:
            choice = self._bypass_end(tokens, kept, choice)

        if self._repetition is not None:
            self._repetition.append(tokens[choice])
        self._position += 1
        return pool[choice]

    def _softmax(self, logits: list[float]) -> Probabilities:
        if self._temperature == 0:
            return [1.0] + [0.0] * (len(logits) - 1)
        highest, temperature = logits[0], max(self._temperature, _MIN_TEMPERATURE)
        weights = [math.exp((logit - highest) / temperature) for logit in logits]
        total = sum(weights)
        return [weight / total for weight in weights]

    def _coin_says_sample(self) -> bool:
        tosses = self._name == "random_fsd" and self._position < _RANDOM_FSD_STEPS
        return tosses and uniform(self._seed, self._position, _COIN_STREAM) < 0.5

    def _least_repetitive(self, repetition: RepetitionModel, tokens: list[int], p: Probabilities) -> int:
        alpha = self._parameters["alpha"]
        pairs = zip(tokens, p, strict=False)
        scores = [(1 - alpha) * probability - alpha * repetition.penalty(token) for token, probability in pairs]
        return scores.index(max(scores))

    def _filter(self, p: Probabilities) -> Indices:
        parameters = self._parameters
        match self._name:
            case "top_p" | "random_fsd":
                return filters.top_p(p, parameters["top_p"], int(parameters["min_k"]), int(parameters["max_k"]))
            case "min_p":
                return filters.min_p(p, parameters["min_p"])
            case "tfs":
                return filters.tail_free(p, parameters["z"])
            case "typical":
                return filters.typical(p, parameters["p"])
            case "mirostat":
                return filters.at_most_surprising(p, self._max_surprise_bits)
            case _:  # This is top_k, or greedy with its pool of one.
                return filters.top_k(p, int(parameters["max_k"]))

    def _sample(self, p: Probabilities, kept: Indices) -> int:
        edges = list(accumulate(p[index] for index in kept))
        point = uniform(self._seed, self._position) * edges[-1]
        choice = kept[bisect_right(edges, point, hi=len(edges) - 1)]
        if self._name == "mirostat":
            surprise_bits = -math.log2(p[choice] / edges[-1])
            self._max_surprise_bits -= self._parameters["eta"] * (surprise_bits - self._parameters["tau"])
        return choice

    def _bypass_end(self, tokens: list[int], kept: Indices, choice: int) -> int:
        """Gives the likeliest kept token that would not end the text, if there is one."""
        others = [index for index in kept if tokens[index] not in self._end_ids]
        if not others:
            return choice
        self._bypasses_left -= 1
        return min(others)
