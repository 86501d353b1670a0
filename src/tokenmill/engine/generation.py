"""One choice's way from token to token: what to sample, what text it makes, and when to stop."""

import math
import secrets
from collections.abc import Callable, Hashable, Mapping
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from tokenmill.engine.base import Work, not_finite
from tokenmill.errors import InvalidRequestError
from tokenmill.model.vision import Pixels
from tokenmill.ops.batch import NO_TOKEN, Samples, mask_words
from tokenmill.runner.steps import GREEDY, SamplingMetadata, SamplingRow, scoring
from tokenmill.sampling.adjustments import Adjuster, has_penalties
from tokenmill.sampling.random import uniform
from tokenmill.sampling.strategies import StrategySampler
from tokenmill.scheduler import Sequence
from tokenmill.text import TextStream, Tokenizer
from tokenmill.types.request import Alternatives, Constraint, FinishReason, Output, PromptScores
from tokenmill.types.sampling import SamplingParams

_MAX_FORCED_SPELLINGS = 24  # A mask that allows more tokens than this is not searched for forced text.
_MAX_TEMPERATURE = 1e30  # A sampling row holds it in 32 bits.


class Generation(Work):
    def __init__(
        self,
        sequence: Sequence,
        params: SamplingParams,
        constraint: Constraint | None,
        on_output: Callable[[Output], None],
        tokenizer: Tokenizer,
        vocab_size: int,
        max_length: int,
    ) -> None:
        super().__init__(on_output, sequence.progress, sequence.caller, sequence.group)
        prompt_ids = sequence.tokens.tolist()
        self.sequence = sequence
        self.params = params
        self.author: Hashable = None  # Drafts may come from this author's earlier requests, unless it is None.
        self.examples: list[list[int]] = []  # They may also come from these texts, which the answer may resemble.
        self.pixels: Mapping[bytes, Pixels] = {}  # Each of the sequence's images has its key here.
        self._constraint = constraint
        self._pieces = tokenizer.pieces
        self._masks: dict[tuple[int, ...], NDArray[np.uint32]] = {}  # Each holds after these further tokens.
        self._vocab_size = vocab_size
        self._max_tokens = min(
            max_length - len(prompt_ids), max_length if params.max_tokens is None else params.max_tokens
        )
        own_end_ids = frozenset() if params.ignore_eos and not constraint else tokenizer.end_ids
        self._end_ids = frozenset(token for token in (*own_end_ids, *params.stop_token_ids) if token < vocab_size)
        self._text = TextStream(tokenizer, prompt_ids, params.stop)
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        top_k = max(0, min(params.top_k, vocab_size))
        self._filters = (min(params.temperature, _MAX_TEMPERATURE), params.top_p, top_k, params.min_p, -1)
        self._strategy = params.strategy and StrategySampler(
            params.strategy,
            temperature=params.temperature,
            seed=self._seed,
            prompt_ids=prompt_ids,
            banned_ids=_unspeakable_ids(tokenizer, vocab_size),
            end_ids=tokenizer.end_ids,
        )
        self._num_candidates = min(self._strategy.num_candidates, vocab_size) if self._strategy else 0
        is_adjusted = has_penalties(params) or params.logit_bias or params.min_tokens
        self._adjuster = Adjuster(params, prompt_ids, self._end_ids) if is_adjusted else None
        self._prompt_scores = PromptScores() if params.prompt_logprobs else None
        self._fault: Exception | None = None  # This keeps an error that was found while a step was being prepared.
        # If not, the next step's sampling can be prepared before this one's token is known.
        self.sampling_depends_on_tokens = bool(self._strategy or constraint or has_penalties(params))

    @property
    def tokens_left(self) -> int:
        """At most this many tokens may follow those that the sequence holds."""
        return self._max_tokens - (len(self.sequence.tokens) - self.sequence.prompt_length)

    def sampling_row_at(self, position: int) -> SamplingRow:
        """A strategy chooses among the candidates itself."""
        return GREEDY if self._strategy else (uniform(self._seed, position), *self._filters)

    def forced_tokens(self, room: int) -> list[int]:
        """Guesses up to `room` tokens of the text that the constraint leaves no choice about.

        They remain guesses, because the model may cut that text into other tokens.
        """
        forced: list[int] = []
        if constraint := self._constraint:
            try:
                while (
                    len(forced) < room and (token := self._sole_way(self._mask_after(constraint, forced))) is not None
                ):
                    constraint.advance(token)
                    forced.append(token)
                if forced:
                    constraint.rollback(len(forced))
            except Exception as error:
                self._fault = error
                return []
        return forced

    def add_scoring(self, sampling: SamplingMetadata, positions: range) -> None:
        """Adds outputs at these positions of the prompt, each to score the token after it."""
        sampling.rows += [scoring(self.sequence.tokens[position + 1]) for position in positions]
        sampling.num_top = max(sampling.num_top, self.params.top_logprobs)

    def add_sampling_rows(self, sampling: SamplingMetadata, guesses: list[int]) -> tuple[int, ...]:
        """Adds an output for the next token, and one after each guess that could be right. Gives those guesses."""
        params, sequence, first = self.params, self.sequence, len(sampling.rows)
        draft = [*takewhile(lambda token: token < self._vocab_size and token not in self._end_ids, guesses)]
        if constraint := self._constraint:
            try:
                draft = self._add_masks(constraint, sampling, draft)
            except Exception as error:
                self._fault = error
        if self._adjuster:
            answered = len(sequence.tokens) - sequence.prompt_length
            sampling.adjustments += self._adjuster.adjustments(first, answered, draft)
        sampling.rows += [self.sampling_row_at(len(sequence.tokens) + index) for index in range(len(draft) + 1)]
        sampling.num_candidates = max(sampling.num_candidates, self._num_candidates)
        sampling.num_top = max(sampling.num_top, params.top_logprobs)
        sampling.keep_logits |= params.return_logits
        return tuple(draft)

    def take_scores(self, samples: Samples, rows: range) -> None:
        assert self._prompt_scores is not None
        logprobs = samples.logprobs[rows.start : rows.stop]
        if np.isnan(logprobs).any():
            raise not_finite("logits")
        self._prompt_scores.logprobs.extend(logprobs.tolist())
        self._prompt_scores.top_logprobs.extend(self._alternatives(samples, row) for row in rows)

    def advance(self, samples: Samples, row: int) -> Output:
        """Takes the token of this output row. The caller appends it to the sequence."""
        params = self.params
        prompt_scores, self._prompt_scores = self._prompt_scores, None
        if not self._max_tokens:
            return Output(finish_reason="length", prompt_logprobs=prompt_scores)
        token, logprob = self._chosen(samples, row)
        answered = self.sequence.known - self.sequence.prompt_length + 1

        is_end = token in self._end_ids
        text = "" if is_end else self._text.push(token, may_stop=answered > params.min_tokens)
        reason: FinishReason | None = None
        if is_end or self._text.stopped or answered >= self._max_tokens:
            text += self._text.finish()
            reason = "stop" if is_end or self._text.stopped else "length"
            self.progress.stop_string = self._text.stop_string
        else:
            self._remember(token)
        kept_logits = samples.logits[row : row + 1].copy() if params.return_logits else None
        top = (self._alternatives(samples, row),) if params.top_logprobs else ()
        return Output(text, (token,), (logprob,), kept_logits, reason, None, top, prompt_scores)

    def _add_masks(self, constraint: Constraint, sampling: SamplingMetadata, draft: list[int]) -> list[int]:
        """Adds a mask for each output, and gives the part of the draft that the constraint allows."""
        taken = 0
        while True:
            sampling.masks[len(sampling.rows) + taken] = mask = self._mask_after(constraint, draft[:taken])
            if taken == len(draft) or not _allows(mask, draft[taken]):
                break
            constraint.advance(draft[taken])
            taken += 1
        if taken:
            constraint.rollback(taken)
        return draft[:taken]

    def _mask_after(self, constraint: Constraint, guesses: list[int]) -> NDArray[np.uint32]:
        """The constraint has taken these guesses already."""
        if (mask := self._masks.get(tuple(guesses))) is None:
            mask = np.empty(mask_words(self._vocab_size), np.uint32)
            constraint.fill_mask(mask)
            self._masks[tuple(guesses)] = mask
        return mask

    def _sole_way(self, mask: NDArray[np.uint32]) -> int | None:
        """Gives the longest allowed token, if every other one is a beginning of it."""
        words = np.flatnonzero(mask)
        if not 0 < len(words) <= _MAX_FORCED_SPELLINGS:
            return None
        allowed = [32 * word + bit for word in words.tolist() for bit in range(32) if mask.item(word) >> bit & 1]
        longest = max(allowed, key=lambda token: len(self._pieces[token]))
        # A special token has no text, and so would pass for the beginning of any other.
        is_sole = len(allowed) == 1 or all(
            self._pieces[token] and self._pieces[longest].startswith(self._pieces[token]) for token in allowed
        )
        return longest if is_sole and self._end_ids.isdisjoint(allowed) else None

    def _chosen(self, samples: Samples, row: int) -> tuple[int, float]:
        token, logprob = samples.tokens.item(row), samples.logprobs.item(row)
        if math.isnan(logprob):
            raise not_finite("logits")
        if self._fault:
            raise self._fault
        if token == NO_TOKEN:
            raise InvalidRequestError("No token can come next: the required format and min_tokens rule out every one.")
        if not self._strategy:
            return token, logprob
        logits = samples.candidate_logits[row, : self._num_candidates]
        if logits.item(-1) == -math.inf:
            logits = logits[logits > -math.inf]
        chosen = self._strategy.choose(samples.candidate_ids[row, : len(logits)], logits)
        return samples.candidate_ids.item(row, chosen), samples.candidate_logprobs.item(row, chosen)

    def _remember(self, token: int) -> None:
        if self._adjuster:
            self._adjuster.add(token)
        if self._constraint:
            self._constraint.advance(token)
            self._masks.clear()

    def _alternatives(self, samples: Samples, row: int) -> Alternatives:
        count = self.params.top_logprobs
        return tuple(
            zip(samples.top_ids[row, :count].tolist(), samples.top_logprobs[row, :count].tolist(), strict=True)
        )


def _allows(mask: NDArray[np.uint32], token: int) -> bool:
    word, bit = divmod(token, 32)
    return bool(mask.item(word) & (1 << bit))


def _unspeakable_ids(tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    """Strategies never choose the unknown token, the replacement character, or the embedding's padding rows."""
    ids = {tokenizer.unk_id, tokenizer.token_id("\ufffd"), *range(tokenizer.vocab_size, vocab_size)}
    return frozenset(token for token in ids if token is not None) - tokenizer.end_ids
