"""What a drafted token costs and what an accepted one saves, learned from the steps as they run.

One user's step waits for memory, so a few more tokens cost little. A full batch is busy with arithmetic, and there a
drafted token costs nearly as much as it can save.
"""

_MARGIN = 1.15  # The odds are estimates, and a guess that only breaks even is not worth their error.
_RECHECK_STEPS = 64  # A plain step now and then keeps the comparison true as contexts grow.
_LEAST_COST = 0.01
_REMEMBERED_TOKENS = 32


class StepCosts:
    """Tracks the costs of the decode steps that have a given number of sequences."""

    def __init__(self, sequences: int) -> None:
        self.plain_s = 0.0  # A step without drafts takes this long.
        self._sequences = sequences
        # Each drafted token lengthens a step by this fraction of a plain step.
        self._prior_cost = self._draft_cost = 1 / (sequences + 3)
        self._evidence = 3  # That estimate rests on this many drafted tokens.
        # Recent steps took this many times as long as a plain one, and gave this many tokens.
        self._length, self._tokens = 1.0, float(sequences)
        self._steps_since_plain = _RECHECK_STEPS

    @property
    def draft_s(self) -> float:
        return self._draft_cost * self.plain_s

    @property
    def token_s(self) -> float:
        """Gives the time that an accepted token saves."""
        return self.plain_s * self._length / self._tokens

    @property
    def least_chance(self) -> float:
        """Gives the chance of acceptance at which a drafted token pays for itself. From 1 up, none does."""
        if self._steps_since_plain >= _RECHECK_STEPS:
            return 1.0
        return _MARGIN * self._draft_cost * self._tokens / self._length

    def observe(self, drafted: int, accepted: int, seconds: float) -> None:
        length = seconds / self.plain_s if drafted else 1.0
        if drafted:
            cost = min(max((length - 1) / drafted, _LEAST_COST), 1 / self._sequences)
            self._evidence = min(self._evidence, _REMEMBERED_TOKENS) + drafted
            self._draft_cost += (cost - self._draft_cost) * drafted / self._evidence
            self._steps_since_plain += 1
        else:
            self.plain_s += (seconds - self.plain_s) / (3 if self.plain_s else 1)
            # A few slow steps must not end drafting for good.
            self._draft_cost -= max(0.0, self._draft_cost - self._prior_cost) / 300
            self._steps_since_plain = 0
        self._length += (length - self._length) / 32
        self._tokens += (self._sequences + accepted - self._tokens) / 32
