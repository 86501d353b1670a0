"""What a drafted token costs and what an accepted one saves, learned from the steps as they run.

One user's step waits for memory, so a few more tokens cost little. A full batch is busy with arithmetic, and there a
drafted token costs nearly as much as it can save. So does a token that makes a step read more experts.
"""

from dataclasses import dataclass

from tokenmill.ops.graph import Experts, Graph, Linear, weights_of

_MARGIN = 1.15  # The odds are estimates, and a guess that only breaks even is not worth their error.
_RECHECK_STEPS = 64  # A plain step now and then keeps the comparison true as contexts grow.
_LEAST_COST = 0.01
_REMEMBERED_TOKENS = 32


@dataclass(frozen=True)
class ExpertLoad:
    """Says how the weights that a step reads grow with its tokens, if tokens choose their experts independently."""

    share: float = 0.0  # Experts are this fraction of the weights that one token uses.
    chosen: float = 1.0  # A token chooses this fraction of a layer's experts.

    @classmethod
    def of(cls, graph: Graph) -> "ExpertLoad":
        layers = [op for op in graph.ops if isinstance(op, Experts)]
        if not layers:
            return cls()
        chosen = layers[0].routing.top_k / len(layers[0].experts)
        in_experts = chosen * sum(weight.size for op in layers for weight in weights_of(op))
        others = sum(weight.size for op in graph.ops if isinstance(op, Linear) for weight in weights_of(op))
        return cls(in_experts / (in_experts + others), chosen)

    def cost_of_one_more(self, tokens: int) -> float:
        """Gives what another token adds to the reading, as a fraction of what these tokens read."""
        unread = (1 - self.chosen) ** tokens
        return self.share * unread / (1 - self.share + self.share * (1 - unread) / self.chosen)


class StepCosts:
    """Tracks the costs of the decode steps that have a given number of sequences."""

    def __init__(self, sequences: int, experts: ExpertLoad = ExpertLoad()) -> None:
        self.plain_s = 0.0  # A step without drafts takes this long.
        self._sequences = sequences
        # Each drafted token lengthens a step by this fraction of a plain step.
        self._prior_cost = self._draft_cost = max(1 / (sequences + 3), experts.cost_of_one_more(sequences))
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
