"""Drafts that come true at a stated rate. How well a text can be guessed is the one thing that no config tells."""

from functools import cache, partial
from random import Random

from tokenmill.engine.speculation.costs import ExpertLoad, StepCosts
from tokenmill.ops.batch import MAX_EXTRA_OUTPUTS
from tokenmill.predict.replica import SimulatedRequest
from tokenmill.predict.step_cost import Span, StepCost
from tokenmill.scheduler.pacing import MAX_DRAFT_TOKENS

_WRONG_GUESS = -1


class StatedDrafter:
    """Leaves it to the engine's own StepCosts to say which guesses are worth checking."""

    def __init__(self, rate: float, experts: ExpertLoad, guesser: StepCost | None, random: Random) -> None:
        """A guess is right at this `rate` if those before it are. `guesser` is the cost of a model that guesses."""
        self.drafting_s = 0.0  # The latest drafts took this long to make.
        self._rate, self._guesser, self._random = rate, guesser, random
        self._costs = cache(partial(StepCosts, experts=experts))
        self._tokens_read: dict[SimulatedRequest, int] = {}  # The guessing model has read this much of each request.

    def draft(self, decoding: list[SimulatedRequest]) -> dict[SimulatedRequest, list[int]]:
        self.drafting_s = 0.0
        if not decoding:
            return {}
        costs, drafting = self._costs(len(decoding)), decoding[:MAX_EXTRA_OUTPUTS]
        guess_s = self._guessing_s([(len(each.sequence.tokens), 1) for each in drafting])
        length, longest = 0, min(MAX_DRAFT_TOKENS, max(1, MAX_EXTRA_OUTPUTS // len(decoding)))
        while length < longest:
            if len(drafting) * (self._rate ** (length + 1) - costs.least_chance) * costs.token_s <= guess_s:
                break
            length += 1
        if not length:
            return {}
        self.drafting_s = self._guessing_s([*map(self._read_on, drafting)]) + (length - 1) * guess_s
        return {each: self._guesses(each, min(length, each.tokens_left - 1)) for each in drafting}

    def observe(self, sequences: int, drafted: int, accepted: int, seconds: float) -> None:
        self._costs(sequences).observe(drafted, accepted, seconds)

    def forget(self, request: SimulatedRequest, /) -> None:
        self._tokens_read.pop(request, None)

    def _guesses(self, request: SimulatedRequest, length: int) -> list[int]:
        coming = request.answer[request.tokens_given : request.tokens_given + length]
        return [token if self._random.random() < self._rate else _WRONG_GUESS for token in coming]

    def _guessing_s(self, spans: list[Span]) -> float:
        return self._guesser.seconds(spans, len(spans)) if self._guesser else 0.0

    def _read_on(self, request: SimulatedRequest) -> Span:
        first, end = self._tokens_read.get(request, 0), len(request.sequence.tokens)
        self._tokens_read[request] = end
        return first, max(1, end - first)
