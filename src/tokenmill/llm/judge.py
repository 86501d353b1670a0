"""Reranks with a decoder that is asked whether a document answers a query, in Qwen3-Reranker's own words."""

from collections.abc import Iterator, Sequence

from tokenmill.errors import ModelError
from tokenmill.llm.pooling import Floats
from tokenmill.spec.schema import Head
from tokenmill.text import Tokenizer
from tokenmill.text.unicode import require_unicode

# The prompt is cut where the tokenizer always begins a new token, so its parts get the ids that the whole would get.
_BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>:"
)
_BETWEEN = "<Document>:"
_AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class Judge:
    def __init__(self, tokenizer: Tokenizer, head: Head) -> None:
        self._tokenizer = tokenizer
        self._frame = [tokenizer.encode(text, add_special=False) for text in (_BEFORE, _BETWEEN, _AFTER)]
        yes, no = (tokenizer.token_id("yes"), tokenizer.token_id("no")) if head == "next_token" else (0, 1)
        if yes is None or no is None:
            raise ModelError("The reranker's vocabulary lacks 'yes' or 'no'. Use the publisher's own tokenizer.")
        self._yes, self._no = yes, no

    def encode(self, texts: Sequence[str], param: str) -> Iterator[list[int]]:
        """Encodes the query or the documents. They stay text, so that none can end the question and answer it."""
        for text in texts:
            require_unicode(text, param)
            spaced = f" {text}\n" if param == "query" else f" {text}"
            yield self._tokenizer.encode(spaced, add_special=False, parse_special=False)

    def join_pair(self, query: list[int], document: list[int]) -> tuple[list[int], list[int]]:
        """Gives token ids and token types, as `Tokenizer.join_pair` does."""
        before, between, after = self._frame
        ids = [*before, *query, *between, *document, *after]
        return ids, [0] * len(ids)

    def logit(self, rows: Floats) -> float:
        """Gives the log-odds of yes against no. A head with a single label has worked those out itself."""
        (row,) = rows
        return float(row[0] if len(row) == 1 else row[self._yes] - row[self._no])
