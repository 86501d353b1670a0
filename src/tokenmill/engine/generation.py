"""One request's progress from token to token: what to draw, what text it makes, and when to stop."""

import math
import secrets

from tokenmill.engine.base import not_finite
from tokenmill.ops.batch import Samples
from tokenmill.runner.steps import GREEDY, Draw
from tokenmill.sampling.random import uniform
from tokenmill.sampling.strategies import StrategySampler
from tokenmill.scheduler import Sequence
from tokenmill.text import TextStream, Tokenizer
from tokenmill.types.request import FinishReason, Output, Request

_MAX_TEMPERATURE = 1e30  # a draw holds it in 32 bits


class Generation:
    def __init__(
        self, request: Request, sequence: Sequence, tokenizer: Tokenizer, vocab_size: int, max_length: int
    ) -> None:
        params, prompt_ids = request.params, sequence.tokens.tolist()
        self.request, self.sequence = request, sequence
        self._max_length = min(max_length, len(prompt_ids) + (params.max_tokens or max_length))
        self._end_ids = frozenset() if params.ignore_eos else tokenizer.end_ids
        self._text = TextStream(tokenizer, prompt_ids, params.stop)
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        top_k = max(0, min(params.top_k, vocab_size))
        self._filters = (min(params.temperature, _MAX_TEMPERATURE), params.top_p, top_k, -1)
        self._strategy = params.strategy and StrategySampler(
            params.strategy,
            temperature=params.temperature,
            seed=self._seed,
            prompt_ids=prompt_ids,
            banned_ids=_unspeakable_ids(tokenizer, vocab_size),
            end_ids=tokenizer.end_ids,
        )
        self.num_candidates = min(self._strategy.num_candidates, vocab_size) if self._strategy else 0

    def next_draw(self) -> Draw:
        """A strategy chooses among the candidates itself, and uses the best token only to find their probabilities."""
        return GREEDY if self._strategy else (uniform(self._seed, len(self.sequence.tokens)), *self._filters)

    def advance(self, samples: Samples, row: int) -> Output:
        token, logprob = samples.tokens.item(row), samples.logprobs.item(row)
        if math.isnan(logprob):
            raise not_finite("logits")
        if self._strategy:
            ids, logits = (
                each[row, : self.num_candidates] for each in (samples.candidate_ids, samples.candidate_logits)
            )
            chosen = self._strategy.choose(ids, logits)
            token, logprob = ids.item(chosen), logprob + logits.item(chosen) - logits.item(0)
        self.sequence.tokens.append(token)

        is_end = token in self._end_ids
        text = "" if is_end else self._text.push(token)
        reason: FinishReason | None = None
        if is_end or self._text.stopped or len(self.sequence.tokens) >= self._max_length:
            text += self._text.finish()
            reason = "stop" if is_end or self._text.stopped else "length"
        kept_logits = samples.logits[row : row + 1].copy() if self.request.params.return_logits else None
        return Output(text, (token,), (logprob,), kept_logits, reason)


def _unspeakable_ids(tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    """What strategies never choose: the unknown token, the replacement character, and the embedding's padding rows."""
    ids = {tokenizer.unk_id, tokenizer.token_id("\ufffd"), *range(tokenizer.vocab_size, vocab_size)}
    return frozenset(token for token in ids if token is not None) - tokenizer.end_ids
