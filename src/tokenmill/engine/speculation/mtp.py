"""Drafts with the layer for multi-token prediction that some checkpoints carry after their own.

That layer joins a token to the model's hidden state at the position before, and predicts the token after it. Its keys
and values lie in the sequence's own blocks, so they are cached, swapped and freed with the rest.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenmill.cache import CacheManager
from tokenmill.engine.generation import Generation
from tokenmill.engine.speculation.costs import StepCosts
from tokenmill.engine.speculation.odds import CONFIDENCE_PRIORS, Odds, grade_of
from tokenmill.ops.backend import MtpRunner
from tokenmill.ops.batch import SAMPLING_ROW, Batch
from tokenmill.scheduler import Sequence

_MAX_GUESSES = 4  # The layer was trained for one, and its later guesses rest on its own states.


@dataclass(eq=False)
class _Follower:
    """Holds what the layer needs to go on with one request."""

    generation: Generation
    start: int = 0  # The model's latest hidden states begin at this position.
    states: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, 0), np.float32))
    odds: Odds = field(default_factory=lambda: Odds(CONFIDENCE_PRIORS))
    guessed_at: int = 0  # The first of the guesses is for this position.
    guesses: list[tuple[int, int]] = field(default_factory=list)  # Each is a token and its grade.
    chance: float = 1.0  # This is the chance that all of them are right.

    def state_before(self, position: int, width: int) -> NDArray[np.float32]:
        """Zeros stand in at the start and after a cached prefix, which only makes the next guesses a little worse."""
        index = position - 1 - self.start
        return self.states[index] if 0 <= index < len(self.states) else np.zeros(width, np.float32)

    def score_guesses(self) -> None:
        tokens = self.generation.sequence.tokens
        for (guess, grade), token in zip(self.guesses, tokens[self.guessed_at :], strict=False):
            self.odds.record(grade, guess == token)
            if guess != token:
                break
        self.guessed_at, self.guesses, self.chance = len(tokens), [], 1.0


class MtpDrafter:
    def __init__(self, runner: MtpRunner, cache: CacheManager, room_for: Callable[[Sequence, int], int]) -> None:
        """`room_for` finds blocks for up to so many guesses after a sequence's tokens, and gives how many fit."""
        self._runner, self._cache, self._room_for = runner, cache, room_for
        self._followers: dict[Generation, _Follower] = {}

    def follow(self, owners: list[tuple[Generation, int]], batch: Batch) -> None:
        """Fills in the layer's keys and values for a step that the model has just run.

        `owners` gives each chunk's request, and how many of the chunk's tokens were a draft.
        """
        states = self._runner.hidden_states
        earlier, end = np.roll(states, 1, axis=0), 0
        for (generation, drafted), (first, count, _) in zip(owners, batch.chunks.tolist(), strict=True):
            follower = self._followers.get(generation) or self._followers.setdefault(generation, _Follower(generation))
            earlier[end] = follower.state_before(first, states.shape[1])
            end += count
            follower.start, follower.states = first + count - drafted - 1, states[end - drafted - 1 : end].copy()
        no_outputs = np.empty(0, np.int32), np.empty(0, SAMPLING_ROW)
        self._runner.run_mtp(Batch(batch.token_ids, batch.chunks, batch.block_table, *no_outputs), earlier)

    def draft(self, rooms: Mapping[Generation, int], costs: StepCosts) -> dict[Generation, list[int]]:
        """`rooms` gives the most tokens that each request's draft may have."""
        followers = [self._followers[each] for each in rooms if each in self._followers]
        limits = {
            each: self._room_for(each.generation.sequence, min(rooms[each.generation], _MAX_GUESSES))
            for each in followers
        }
        for follower in followers:
            follower.score_guesses()
        drafts: dict[Generation, list[int]] = {}
        states = {
            each: each.state_before(each.guessed_at - 1, each.states.shape[1]) for each in followers if limits[each] > 0
        }
        while states:
            samples = self._runner.run_mtp(self._next_batch(list(states)), np.stack([*states.values()]))
            results = zip(
                states, samples.tokens.tolist(), samples.logprobs.tolist(), self._runner.hidden_states, strict=True
            )
            states = {}
            for follower, token, logprob, state in results:
                follower.guesses.append((token, grade_of(logprob)))
                follower.chance *= follower.odds.chance(grade_of(logprob))
                if follower.chance >= costs.least_chance and not math.isnan(logprob):
                    drafts.setdefault(follower.generation, []).append(token)
                    is_hopeful = follower.chance * follower.odds.chance(-2) >= costs.least_chance
                    if is_hopeful and len(follower.guesses) < limits[follower]:
                        states[follower] = state
        return drafts

    def forget(self, generation: Generation) -> None:
        self._followers.pop(generation, None)

    def _next_batch(self, followers: list[_Follower]) -> Batch:
        """Each request brings its latest token or guess, and samples with the random number that the model will use."""
        token_ids, chunks, rows, tables, table_start = [], [], [], [], 0
        for follower in followers:
            sequence, end = follower.generation.sequence, follower.guessed_at + len(follower.guesses)
            token_ids.append(follower.guesses[-1][0] if follower.guesses else sequence.tokens[-1])
            chunks.append((end - 1, 1, table_start))
            rows.append(follower.generation.sampling_row_at(end))
            tables.append(np.array(self._cache.table_rows(sequence.allocation, end), np.int32))
            table_start += tables[-1].shape[1]
        return Batch(
            np.array(token_ids, np.int32),
            np.array(chunks, np.int32),
            np.concatenate(tables, axis=1),
            np.arange(len(followers), dtype=np.int32),
            np.array(rows, SAMPLING_ROW),
        )
