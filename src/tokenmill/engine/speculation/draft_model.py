"""Drafts with a small model that shares the large one's tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenmill.engine.generation import Generation
from tokenmill.engine.speculation.costs import StepCosts
from tokenmill.engine.speculation.odds import Odds
from tokenmill.ops.backend import ModelRunner
from tokenmill.runner.steps import run_step
from tokenmill.scheduler import Sequence, Step
from tokenmill.scheduler.block_pool import BlockPool
from tokenmill.scheduler.sequence import blocks_for
from tokenmill.types.timeline import now

_CATCH_UP_TOKENS = 64  # of a prompt, per step of the large model, so that no stream is held up
_PRIORS = (0.25, 0.45, 0.65, 0.8, 0.95)  # by the small model's own probability for its guess, in fifths


@dataclass(eq=False)
class _Shadow:
    """A request as the small model has it: the true tokens, and then its guesses."""

    generation: Generation
    sequence: Sequence = field(default_factory=lambda: Sequence(()))
    grades: list[int] = field(default_factory=list)  # of those guesses
    odds: Odds = field(default_factory=lambda: Odds(_PRIORS))
    draft: list[int] = field(default_factory=list)
    chance: float = 1.0  # that the whole draft is right

    def follow(self) -> None:
        """Scores the last guesses, and takes the true tokens in their place."""
        own, true = self.sequence.tokens, self.generation.sequence.tokens
        agreed = len(own) - len(self.grades)
        for grade, guess, token in zip(self.grades, own[agreed:], true[agreed:], strict=False):
            self.odds.record(grade, guess == token)
            if guess != token:
                break
            agreed += 1
        own[agreed:] = true[agreed:]
        self.sequence.computed = min(self.sequence.computed, agreed, len(own) - 1)
        self.grades, self.draft, self.chance = [], [], 1.0


class DraftModel:
    def __init__(self, runner: ModelRunner, blocks: int, max_context: int, vocab_size: int) -> None:
        self.runner = runner
        self._pool, self._max_context, self._vocab_size = BlockPool(blocks), max_context, vocab_size
        self._shadows: dict[Generation, _Shadow] = {}

    def draft(self, rooms: Mapping[Generation, int], costs: StepCosts) -> dict[Generation, list[int]]:
        shadows = [shadow for generation, room in rooms.items() if (shadow := self._prepare(generation, room))]
        guessing, budget = Step(), _CATCH_UP_TOKENS + len(shadows)
        for shadow in sorted(shadows, key=lambda each: each.sequence.pending):
            if count := min(shadow.sequence.pending, budget):
                guessing.chunks.append((shadow.sequence, count))
                budget -= count
        by_sequence = {shadow.sequence: shadow for shadow in shadows}
        while guessing.chunks:
            start = now()
            guessed = self._guess(guessing, by_sequence, costs.least_chance)
            hopeful = [each for each in guessed if len(each.draft) < rooms[each.generation]]
            gain_s = sum(each.chance * each.odds.chance(-2) - costs.least_chance for each in hopeful) * costs.token_s
            guessing = Step([(each.sequence, 1) for each in hopeful if gain_s > now() - start])
        return {shadow.generation: shadow.draft for shadow in shadows}

    def forget(self, generation: Generation) -> None:
        if shadow := self._shadows.pop(generation, None):
            self._pool.release(shadow.sequence.blocks)

    def _prepare(self, generation: Generation, room: int) -> _Shadow | None:
        """None if the small model cannot follow this request, or has no room for it."""
        shadow = self._shadows.get(generation) or self._shadows.setdefault(generation, _Shadow(generation))
        shadow.follow()
        sequence = shadow.sequence
        missing = blocks_for(len(sequence.tokens) + room) - len(sequence.blocks)
        if len(sequence.tokens) + room > self._max_context or missing > self._pool.num_available:
            return None
        if max(sequence.tokens[sequence.computed :]) >= self._vocab_size:
            return None
        sequence.blocks.extend(self._pool.allocate() for _ in range(missing))
        return shadow

    def _guess(self, step: Step, shadows: Mapping[Sequence, _Shadow], least_chance: float) -> list[_Shadow]:
        """One step of the small model. Gives those whose draft has grown."""
        drawing = [shadows[sequence] for sequence, count in step.chunks if count == sequence.pending]
        # With the random number that the large model will use, the two agree wherever their distributions are close.
        samples = run_step(
            self.runner, step, [each.generation.sampling_row_at(len(each.sequence.tokens)) for each in drawing]
        )
        for sequence, count in step.chunks:
            sequence.computed += count
        grown = []
        for shadow, token, logprob in zip(drawing, samples.tokens.tolist(), samples.logprobs.tolist(), strict=True):
            grade = 0 if math.isnan(logprob) else min(int(math.exp(logprob) * len(_PRIORS)), len(_PRIORS) - 1)
            shadow.sequence.tokens.append(token)
            shadow.grades.append(grade)
            shadow.chance *= shadow.odds.chance(grade)
            if shadow.chance >= least_chance:
                shadow.draft.append(token)
                grown.append(shadow)
        return grown
