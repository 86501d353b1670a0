"""Wraps the embedder and the reranker for search."""

import shlex
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenmill.llm.served import ServedModel
from tokenmill.rag.chunking import Span, chunk, split
from tokenmill.rag.store.errors import WrongEmbedderError
from tokenmill.rag.store.records import CheckWanted, EmbedderMark, Prompts, always_wanted
from tokenmill.rag.store.tables import Store
from tokenmill.types.caller import ANYONE, Caller

CHUNK_TOKENS = 256  # This includes the tokens that the embedder puts around a text.

_EMBEDDED_QUERY_CHARS = 2048
_PROBE = "Seven ferries cross the grey harbour before noon, and the timetable is printed on the back of each ticket."
# None of these questions bears on any of these texts.
_UNRELATED = (
    ("Who composed the opera?", "The valve must be replaced after two years, or sooner if the seal has cracked."),
    ("How long do tortoises live?", "Invoices are payable within thirty days, and late payments bear interest."),
    ("When did the empire fall?", "Knead the dough until it is smooth, and leave it to rise in a warm place."),
    ("What causes an eclipse?", "The visiting team scored twice in the second half, and won the cup."),
)
_SAME_MODEL = 0.95  # Two probes with this cosine are from one model. It leaves room for another data type or processor.


class Embedder:
    def __init__(self, model: ServedModel, stored: EmbedderMark | None = None) -> None:
        """A store that has documents keeps the prompts of its `stored` mark. Any other takes the model's own."""
        self._model = model
        self._tasks = model.encoder("embed")
        pipeline = self._tasks.pipeline
        self._prompts = default = Prompts(pipeline.prompt, pipeline.prompt)
        if stored:
            self._prompts = stored.prompts or default
        elif pipeline.pools_prompt:
            self._prompts = Prompts(pipeline.prompts["query"], pipeline.prompts["document"])
        framing = sum(map(len, model.tokenizer.frame)) + self.count_tokens([self._prompts.document])[0]
        self._chunk_tokens = CHUNK_TOKENS - framing
        self._window_tokens = model.info.max_context - framing
        recorded = stored.prompts if stored else None if self._prompts == default else self._prompts
        self.mark = EmbedderMark(model.settings.source, self.embed([_PROBE])[0], recorded)

    def require_match(self, stored: EmbedderMark | None, store: Store) -> None:
        if stored is None:
            return
        if stored.prompts != self.mark.prompts:
            raise WrongEmbedderError(
                f"The documents in {store.location} have been embedded with other prompts since the store was opened. "
                f"Restart with --embedder {shlex.quote(stored.name)}."
            )
        if len(stored.probe) == len(self.mark.probe) and cosines([stored.probe], self.mark.probe)[0] >= _SAME_MODEL:
            return
        ours, theirs = shlex.quote(self.mark.name), shlex.quote(stored.name)
        raise WrongEmbedderError(
            f"The documents in {store.location} were embedded by {stored.name}, whose vectors differ from those that "
            f"{self.mark.name} makes. Serve with --embedder {theirs}, or embed them again: "
            f"tokenmill store reembed {store.flag} --embedder {ours}"
        )

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(ids) for ids in self._model.tokenizer.encode_unframed(texts, "text")]

    def chunk(self, text: str, check_wanted: CheckWanted = always_wanted, borders: Sequence[int] = ()) -> list[Span]:
        def count_while_wanted(texts: Sequence[str]) -> list[int]:
            check_wanted()
            return self.count_tokens(texts)

        return chunk(text, count_while_wanted, self._chunk_tokens, borders)

    def embed(
        self, texts: Sequence[str], check_wanted: CheckWanted = always_wanted, caller: Caller = ANYONE
    ) -> list[bytes]:
        """Returns a vector of int8 for each text of a document."""
        return self._embed(texts, self._prompts.document, check_wanted, caller)

    def embed_query(self, query: str, caller: Caller = ANYONE) -> bytes:
        return self._embed([query.strip()[:_EMBEDDED_QUERY_CHARS]], self._prompts.query, always_wanted, caller)[0]

    @cached_property
    def unrelated_cosine(self) -> float:
        """Gives the cosine of a question and an unrelated text. It is 0 for some models, and 0.7 for others."""
        questions, texts = zip(*_UNRELATED, strict=True)
        asked, told = self._embed(questions, self._prompts.query, always_wanted, ANYONE), self.embed(texts)
        return float(np.mean([cosines(told, question) for question in asked]))

    def _embed(self, texts: Sequence[str], prompt: str, check_wanted: CheckWanted, caller: Caller) -> list[bytes]:
        """A model whose context is shorter than a chunk reads the chunk in windows, whose vectors are averaged."""
        windows = [self._windows(text) for text in texts]
        inputs = [each for group in windows for each in group]
        task = self._tasks.embedding(inputs, self._model.info.max_context, prompt=prompt)
        vectors = iter(self._model.run(task, check_wanted, caller))
        return [_quantize(np.sum([next(vectors) * len(each) for each in group], axis=0)) for group in windows]

    def _windows(self, text: str) -> list[str]:
        if self._chunk_tokens <= self._window_tokens or self.count_tokens([text])[0] <= self._window_tokens:
            return [text]
        return [text[start:end] for start, end in split(text, self.count_tokens, self._window_tokens)] or [text]


class Reranker:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._tasks = model.encoder("rerank")

    def logits(self, query: str, texts: Sequence[str], check_wanted: CheckWanted, caller: Caller) -> list[float]:
        return self._model.run(self._tasks.ranking(query, texts, self._model.info.max_context), check_wanted, caller)


def cosines(vectors: Sequence[bytes], other: bytes) -> NDArray[np.float64]:
    rows = np.frombuffer(b"".join([other, *vectors]), np.int8).reshape(-1, len(other)).astype(np.float64)
    lengths = np.maximum(np.linalg.norm(rows, axis=1), 1)
    products: NDArray[np.float64] = np.einsum("ij,j->i", rows[1:], rows[0]) / (lengths[1:] * lengths[0])
    return products.clip(-1, 1)


def _quantize(vector: NDArray[np.float32]) -> bytes:
    """Rounds a vector to int8 and drops the scale, since a cosine does not need it."""
    return bytes(np.rint(vector * (127 / (np.abs(vector).max() or 1))).astype(np.int8))
