"""Drafts with a small model that shares the large one's tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenmill.cache import CacheManager
from tokenmill.engine.generation import Generation
from tokenmill.engine.speculation.costs import StepCosts
from tokenmill.engine.speculation.odds import CONFIDENCE_PRIORS, Odds, grade_of
from tokenmill.ops.backend import ModelRunner
from tokenmill.runner.steps import run_step
from tokenmill.scheduler import Chunk, Sequence, Step
from tokenmill.types.timeline import now

# The small model reads this much of a prompt in each step of the large one, so that no stream is held up.
_CATCH_UP_TOKENS = 64


@dataclass(eq=False)
class _Shadow:
    """A request as the small model has it: the true tokens, and then its guesses."""

    generation: Generation
    sequence: Sequence = field(default_factory=lambda: Sequence((), is_shared=False))
    grades: list[int] = field(default_factory=list)  # Each of those guesses has a grade.
    odds: Odds = field(default_factory=lambda: Odds(CONFIDENCE_PRIORS))
    draft: list[int] = field(default_factory=list)
    chance: float = 1.0  # This is the chance that the whole draft is right.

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
    def __init__(self, runner: ModelRunner, cache: CacheManager, max_context: int, vocab_size: int) -> None:
        self.runner = runner
        self._cache, self._max_context, self._vocab_size = cache, max_context, vocab_size
        self._shadows: dict[Generation, _Shadow] = {}

    def draft(self, rooms: Mapping[Generation, int], costs: StepCosts) -> dict[Generation, list[int]]:
        """`rooms` gives the most tokens that each request's draft may have."""
        rooms = {generation: min(room, self._cache.max_draft_tokens or room) for generation, room in rooms.items()}
        shadows = [shadow for generation, room in rooms.items() if (shadow := self._prepare(generation, room))]
        guessing, budget = Step(), _CATCH_UP_TOKENS + len(shadows)
        for shadow in sorted(shadows, key=lambda each: each.sequence.pending):
            count = min(shadow.sequence.pending, budget)
            end = shadow.sequence.computed + count + rooms[shadow.generation]
            if count and self._cache.allocate(shadow.sequence.allocation, end) == end:
                guessing.chunks.append(Chunk(shadow.sequence, count))
                budget -= count
        by_sequence = {shadow.sequence: shadow for shadow in shadows}
        while guessing.chunks:
            start = now()
            guessed = self._guess(guessing, by_sequence, costs.least_chance)
            hopeful = [each for each in guessed if len(each.draft) < rooms[each.generation]]
            gain_s = sum(each.chance * each.odds.chance(-2) - costs.least_chance for each in hopeful) * costs.token_s
            guessing = Step([Chunk(each.sequence, 1, is_sure=False) for each in hopeful if gain_s > now() - start])
        return {shadow.generation: shadow.draft for shadow in shadows}

    def forget(self, generation: Generation) -> None:
        if shadow := self._shadows.pop(generation, None):
            self._cache.release(shadow.sequence.allocation)

    def _prepare(self, generation: Generation, room: int) -> _Shadow | None:
        """Gives None if the small model cannot follow this request, or has no room for it."""
        shadow = self._shadows.get(generation) or self._shadows.setdefault(generation, _Shadow(generation))
        shadow.follow()
        sequence, end = shadow.sequence, len(shadow.sequence.tokens) + room
        if end > self._max_context or max(sequence.tokens[sequence.computed :]) >= self._vocab_size:
            return None
        if not sequence.allocation.is_resident and self._cache.can_admit(sequence.allocation, 0, end, running=0):
            self._cache.admit(sequence.allocation, 0, end, [])
        return shadow if sequence.allocation.is_resident else None

    def _guess(self, step: Step, shadows: Mapping[Sequence, _Shadow], least_chance: float) -> list[_Shadow]:
        """Runs one step of the small model, and gives the shadows whose draft has grown."""
        sampling = [shadows[chunk.sequence] for chunk in step.chunks if chunk.num_tokens == chunk.sequence.pending]
        # With the random number that the large model will use, the two agree wherever their distributions are close.
        rows = [each.generation.sampling_row_at(len(each.sequence.tokens)) for each in sampling]
        samples = run_step(self.runner, self._cache, step, rows)
        for chunk in step.chunks:
            chunk.sequence.computed += chunk.num_tokens
            if chunk.is_sure:
                self._cache.commit(chunk.sequence.allocation, chunk.sequence.computed, chunk.sequence.computed)
        grown = []
        for shadow, token, logprob in zip(sampling, samples.tokens.tolist(), samples.logprobs.tolist(), strict=True):
            grade = grade_of(logprob)
            shadow.sequence.tokens.append(token)
            shadow.grades.append(grade)
            shadow.chance *= shadow.odds.chance(grade)
            if shadow.chance >= least_chance:
                shadow.draft.append(token)
                grown.append(shadow)
        return grown
