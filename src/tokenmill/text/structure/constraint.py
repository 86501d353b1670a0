"""Holds generation to a grammar, through llguidance."""

import re
import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenmill.errors import InvalidRequestError
from tokenmill.ops.batch import mask_words
from tokenmill.text.structure.grammar import write_grammar
from tokenmill.text.structure.layout import Layout
from tokenmill.text.structure.trial import MAX_COMPILE_SECONDS, survives_compiling
from tokenmill.text.tokenizer import Tokenizer

_MAX_REASON_CHARS = 400
_POSITION = re.compile(r"^at \d+\(\d+\): ")

_vocabularies: WeakKeyDictionary[Tokenizer, LLTokenizer] = WeakKeyDictionary()
_vocabularies_lock = threading.Lock()


class GrammarConstraint:
    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher, self._param = matcher, param

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self._check()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def _check(self) -> None:
        """A matcher that has given up allows an end token, which would pass half an answer off as a whole one."""
        if self._matcher.is_error():
            raise InvalidRequestError(f"{self._param} cannot be enforced: {self._reason()}", param=self._param)

    def _reason(self) -> str:
        error = self._matcher.get_error()
        if "NoExtension" in error:
            return "no text that the model's vocabulary can spell satisfies it."
        # The other lines quote our grammar, which the user has never seen.
        first, *rest = _POSITION.sub("", error).split("\n")
        causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
        return " ".join([first[:_MAX_REASON_CHARS], *causes]).rstrip(".") + "."


def compile_layout(layout: Layout, vocab_size: int) -> Callable[[], GrammarConstraint]:
    """Gives what makes a fresh constraint. Slow, so not for the I/O loop or the engine's thread."""
    param = layout.form.param if layout.form else "tools"
    if layout.form and layout.tools:
        param += " or tools"
    if not layout.tokenizer.end_ids:
        raise InvalidRequestError(f"The model has no end token, so it cannot follow {param}.", param=param)
    grammar = write_grammar(layout)
    if not survives_compiling(grammar):
        raise InvalidRequestError(
            f"{param} is too complex: it chains too many references, or takes over {MAX_COMPILE_SECONDS} s to compile. "
            "Simplify it.",
            param=param,
        )
    vocabulary, limits = _vocabulary(layout.tokenizer, vocab_size), LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    # The first mask finds most faults while the request can still be refused.
    GrammarConstraint(matcher, param).fill_mask(np.empty(mask_words(vocab_size), np.uint32))
    return lambda: GrammarConstraint(matcher.deep_copy(), param)


def _vocabulary(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    with _vocabularies_lock:
        if tokenizer not in _vocabularies:
            pieces = TokenizerWrapper(_Pieces(tokenizer, vocab_size))
            end_ids = sorted(token for token in tokenizer.end_ids if token < vocab_size)
            _vocabularies[tokenizer] = LLTokenizer(pieces, eos_token=end_ids)
        return _vocabularies[tokenizer]


class _Pieces:
    """A vocabulary as llguidance reads it. These are the bytes that the text is made of, whatever the file's format."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokens = [tokenizer.spelling(token) for token in range(vocab_size)]
        self.special_token_ids = [*tokenizer.special_tokens.values(), *tokenizer.end_ids]
        self.eos_token_id = min(tokenizer.end_ids)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes only text that it forces, and our grammars turn that off."""
        return []
