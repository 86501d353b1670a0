"""Decides, step by step, which guesses are worth checking."""

from functools import cache, partial

from tokenmill.engine.generation import Generation
from tokenmill.engine.speculation.costs import ExpertLoad, StepCosts
from tokenmill.engine.speculation.draft_model import DraftModel
from tokenmill.engine.speculation.earlier import EarlierRequests
from tokenmill.engine.speculation.lookup import BREAK, Lookup, as_text
from tokenmill.engine.speculation.mtp import MtpDrafter
from tokenmill.ops.batch import MAX_EXTRA_OUTPUTS
from tokenmill.scheduler.pacing import MAX_DRAFT_TOKENS
from tokenmill.types.timeline import now

_HOPELESS = 0.9  # Where a guess needs better odds than this, even looking for one is a waste.
_PROMISING = 0.6
# A draft model costs time even when it is wrong, so it runs on an account: what it has saved, plus this share of all.
_ALLOWANCE = 0.01
_MAX_CREDIT_S = 2.0


class Speculator:
    def __init__(self, model: DraftModel | MtpDrafter | None, experts: ExpertLoad) -> None:
        self._model = model
        self._lookups: dict[Generation, Lookup] = {}
        self._earlier = EarlierRequests()
        self._costs = cache(partial(StepCosts, experts=experts))  # Each number of sequences has costs of its own.
        self._credit_s = _MAX_CREDIT_S
        self._model_has_drafted = False

    def draft(self, decoding: list[Generation]) -> dict[Generation, list[int]]:
        """Makes drafts for the sequences that decode in one step."""
        costs, drafts, undrafted = self._costs(len(decoding)), {}, {}
        self._model_has_drafted = False
        if not decoding or (least_chance := costs.least_chance) > _HOPELESS:
            return {}
        longest = min(MAX_DRAFT_TOKENS, max(1, MAX_EXTRA_OUTPUTS // len(decoding)))
        for generation in decoding[:MAX_EXTRA_OUTPUTS]:
            sequence, lookup = generation.sequence, self._lookup_of(generation)
            lookup.follow(sequence.tokens, sequence.known)
            room = 0 if sequence.placeholders else min(longest, generation.tokens_left - 1)
            draft, forced = lookup.draft(room, least_chance), generation.forced_tokens(room)
            if draft := draft if draft[: len(forced)] == forced else forced:
                drafts[generation] = draft
            elif room > 0:
                undrafted[generation] = room
        if self._model and undrafted and self._credit_s > 0:
            start = now()
            drafts |= self._model.draft(undrafted, costs)
            self._credit_s -= now() - start
            self._model_has_drafted = True
        return drafts

    def is_promising(self, generation: Generation, sequences: int) -> bool:
        """Tells whether a draft in the sequence's next step is worth waiting for the token of this step."""
        least_chance = self._costs(sequences).least_chance
        if self._model and self._credit_s > 0:
            return least_chance <= _HOPELESS
        return generation in self._lookups and self._lookups[generation].chance > max(_PROMISING, least_chance)

    def observe(self, sequences: int, drafted: int, accepted: int, seconds: float) -> None:
        """A step without prompts has run."""
        costs = self._costs(sequences)
        costs.observe(drafted, accepted, seconds)
        saved_s = accepted * costs.plain_s / sequences - drafted * costs.draft_s if self._model_has_drafted else 0
        self._credit_s = min(_MAX_CREDIT_S, self._credit_s + saved_s + _ALLOWANCE * seconds)

    def forget(self, generation: Generation) -> None:
        self._lookups.pop(generation, None)
        self._earlier.add(generation)
        if self._model:
            self._model.forget(generation)

    def _lookup_of(self, generation: Generation) -> Lookup:
        if generation not in self._lookups:
            examples = "".join(as_text(ids) + BREAK for ids in generation.examples)
            self._lookups[generation] = Lookup(examples + self._earlier.of(generation.author))
        return self._lookups[generation]
