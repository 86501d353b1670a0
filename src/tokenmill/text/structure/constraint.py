"""Holds generation to a grammar, through llguidance."""

import re
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from tokenmill.errors import InvalidRequestError
from tokenmill.ops.batch import mask_words
from tokenmill.text.structure.alphabet import stand_ins
from tokenmill.text.structure.grammar import write_grammar
from tokenmill.text.structure.layout import Layout
from tokenmill.text.structure.token_index import TokenIndex, token_index
from tokenmill.text.structure.trial import MAX_COMPILE_SECONDS, survives_compiling

_MAX_REASON_CHARS = 400
_POSITION = re.compile(r"^at \d+\(\d+\): ")


class GrammarConstraint:
    def __init__(self, matcher: LLMatcher, index: TokenIndex, param: str) -> None:
        self._matcher, self._index, self._param = matcher, index, param

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        self._index.fill_mask(self._matcher, mask)
        self._check()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(self._index.id_of(token))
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
    if not any(token < vocab_size for token in layout.tokenizer.end_ids):
        raise InvalidRequestError(f"The model has no end token, so it cannot follow {param}.", param=param)
    grammar = write_grammar(layout)
    if not survives_compiling(grammar):
        raise InvalidRequestError(
            f"{param} is too complex: it chains too many references, or takes over {MAX_COMPILE_SECONDS} s to compile. "
            "Simplify it.",
            param=param,
        )
    pattern = layout.sole_pattern
    index = token_index(layout.tokenizer, vocab_size, stand_ins(pattern) if pattern else None)
    matcher = LLMatcher(index.vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    # The first mask finds most faults while the request can still be refused.
    GrammarConstraint(matcher, index, param).fill_mask(np.empty(mask_words(vocab_size), np.uint32))
    return lambda: GrammarConstraint(matcher.deep_copy(), index, param)
