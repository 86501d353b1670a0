"""What an encoder-only model can be asked: each task checks and tokenises its input, and reads the output rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral

import numpy as np

from tokenmill.checkpoint.sentence_transformers import Pipeline
from tokenmill.errors import InvalidRequestError
from tokenmill.llm.checks import check_prompt_chars, check_token_ids, max_prompt_chars
from tokenmill.llm.judge import Judge
from tokenmill.llm.pooling import Floats, pool
from tokenmill.text import Tokenizer
from tokenmill.types.observation import ModelInfo
from tokenmill.types.predictions import MaskCandidate, RankedDocument
from tokenmill.types.request import EncoderInput, EncoderTask

DEFAULT_CANDIDATES = 8  # Inferflow gives as many.
MAX_CANDIDATES = 256
MAX_MASKS = 64  # Each needs a row of logits.

_Encode = Callable[[Sequence[str], str], Iterator[list[int]]]


@dataclass(frozen=True)
class EncoderTasks:
    """Makes the tasks of one model. With `truncate_to`, an input is cut to that many tokens, or to the context."""

    info: ModelInfo
    tokenizer: Tokenizer
    pipeline: Pipeline
    width: int
    has_token_types: bool
    judge: Judge | None = None  # A reranker that was made from a decoder has one.

    @property
    def dimensions(self) -> int:
        dense = self.pipeline.dense
        return len(dense[-1].matrix) if dense else self.width * len(self.pipeline.pooling)

    def prompt_named(self, name: str | None) -> str:
        """Gives one of the model's prompts, or its default one for None."""
        prompts = self.pipeline.prompts
        if name is None:
            return self.pipeline.prompt
        if not isinstance(name, str) or name not in prompts:
            message = f"The model has no prompt named {name!r:.80}. Choose one of: {', '.join(prompts)}."
            raise InvalidRequestError(message, param="prompt_name")
        if prompts[name] and not self.pipeline.pools_prompt:
            message = "The model pools without its prompt (include_prompt), which is not supported. Name no prompt."
            raise InvalidRequestError(message, param="prompt_name")
        return prompts[name]

    def embedding(
        self,
        inputs: Sequence[str | Sequence[int]],
        truncate_to: int | None = None,
        dimensions: int | None = None,
        prompt: str | None = None,
    ) -> EncoderTask[Floats]:
        """Token ids are taken as they are, without a prompt or the tokens that the model expects around a text."""
        if dimensions is not None and not (isinstance(dimensions, Integral) and 1 <= dimensions <= self.dimensions):
            message = f"dimensions must lie between 1 and {self.dimensions}, not {dimensions!r}."
            raise InvalidRequestError(message, param="dimensions")
        prompt = self.pipeline.prompt if prompt is None else prompt
        texts = [(prompt + each).strip() for each in inputs if isinstance(each, str)]
        texts = [text.lower() for text in texts] if self.pipeline.lowercase else texts
        encoded = self._encode(texts, truncate_to, "input")
        before, after = self.tokenizer.frame
        room = self._room(truncate_to, len(before) + len(after))
        prepared = []
        for index, each in enumerate(inputs):
            if isinstance(each, str):
                ids = [*before, *next(encoded)[:room], *after]
            else:
                ids = list(each[: self._room(truncate_to, 0)])
            self._check(ids, f"input[{index}]", "input")
            prepared.append(EncoderInput(ids, range(len(ids))))
        return EncoderTask(prepared, partial(pool, self.pipeline, dimensions))

    def ranking(
        self, query: str, documents: Sequence[str], truncate_to: int | None = None, document_tokens: int | None = None
    ) -> EncoderTask[float]:
        """Gives each document's logit, for `rank`. With `document_tokens`, only that many of each are read."""
        judge, texts = self.judge, [text.strip() for text in documents]
        join_pair = judge.join_pair if judge else self.tokenizer.join_pair
        (query_ids,) = self._encode([query.strip()], truncate_to, "query", judge.encode if judge else None)
        room = self._room(truncate_to, len(join_pair([], [])[0]))
        encoded = self._encode(texts, truncate_to or document_tokens, "documents", judge.encode if judge else None)
        prepared = []
        for index, document in enumerate(encoded):
            ids, types = join_pair(*_shorten_pair(query_ids, document[:document_tokens], room))
            self._check(ids, f"The query with documents[{index}]", "documents")
            prepared.append(EncoderInput(ids, (len(ids) - 1 if judge else 0,), types if self.has_token_types else None))
        return EncoderTask(prepared, judge.logit if judge else lambda rows: rows.item())

    def mask_filling(
        self, text: str | list[int], top_k: int = DEFAULT_CANDIDATES
    ) -> EncoderTask[list[list[MaskCandidate]]]:
        """Gives the likeliest tokens for each mask."""
        if not (isinstance(top_k, Integral) and 1 <= top_k <= MAX_CANDIDATES):
            raise InvalidRequestError(f"top_k must lie between 1 and {MAX_CANDIDATES}, not {top_k!r}.", param="top_k")
        before, after = self.tokenizer.frame
        ids = [*before, *next(self._encode([text], None, "input")), *after] if isinstance(text, str) else text
        self._check(ids, "The text", "input", remedy="Shorten it.")
        mask = self.tokenizer.mask_token
        mask_id = self.tokenizer.special_tokens[mask] if mask else None
        masks = [position for position, token in enumerate(ids) if token == mask_id]
        if not 1 <= len(masks) <= MAX_MASKS:
            message = f"The text has {len(masks)} masks. Write {mask or 'one'} for each of 1 to {MAX_MASKS} tokens."
            raise InvalidRequestError(message, param="input")
        return EncoderTask([EncoderInput(ids, masks)], lambda rows: [self._candidates(row, top_k) for row in rows])

    def _candidates(self, logits: Floats, top_k: int) -> list[MaskCandidate]:
        weights = np.exp(logits - logits.max())
        total, count = weights.sum(dtype=np.float64), min(top_k, len(logits))
        best = sorted(np.argpartition(logits, -count)[-count:].tolist(), key=lambda token: (-logits[token], token))
        return [
            MaskCandidate(
                text=self.tokenizer.decode([token]).strip(), token_id=token, probability=float(weights[token] / total)
            )
            for token in best
        ]

    def _encode(
        self, texts: list[str], truncate_to: int | None, param: str, encode: _Encode | None = None
    ) -> Iterator[list[int]]:
        if truncate_to is None:
            check_prompt_chars(self.info, max(map(len, texts), default=0), param)
        encode = encode or self.tokenizer.encode_unframed
        return encode([text[: max_prompt_chars(self.info)] for text in texts], param)

    def _room(self, truncate_to: int | None, framing_tokens: int) -> int | None:
        return None if truncate_to is None else max(0, min(truncate_to, self.info.max_context) - framing_tokens)

    def _check(self, ids: list[int], what: str, param: str, remedy: str = "Shorten it, or set truncate.") -> None:
        if not ids:
            raise InvalidRequestError(f"{what} is empty; it needs at least one token.", param=param)
        if len(ids) > self.info.max_context:
            message = f"{what} has {len(ids)} tokens, but the model reads at most {self.info.max_context}. {remedy}"
            raise InvalidRequestError(message, param=param, code="context_length_exceeded")
        check_token_ids(self.info, ids, param)


def rank(logits: Sequence[float]) -> list[RankedDocument]:
    """Orders documents by their logits, the best first. Equals keep their order."""
    scores = np.exp(-np.logaddexp(0, -np.array(logits))).tolist()  # This logistic function cannot overflow.
    order = sorted(range(len(logits)), key=lambda index: -logits[index])
    return [RankedDocument(index=index, score=scores[index], logit=logits[index]) for index in order]


def _shorten_pair(first: list[int], second: list[int], room: int | None) -> tuple[list[int], list[int]]:
    """Cuts two texts to `room` tokens in all. The longer gives way first, as in transformers."""
    if room is None:
        return first, second
    kept_of_shorter = min(len(first), len(second), room // 2)
    kept_of_first = kept_of_shorter if len(first) <= len(second) else room - kept_of_shorter
    return first[:kept_of_first], second[: room - kept_of_first]
