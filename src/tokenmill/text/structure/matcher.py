"""Holds generation to a grammar, through llguidance."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from tokenmill.errors import InvalidRequestError
from tokenmill.ops.batch import mask_words
from tokenmill.text.structure.alphabet import stand_ins
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.argument_grammar import arguments_rule
from tokenmill.text.structure.call_formats import CallFormat
from tokenmill.text.structure.grammar import write_grammar
from tokenmill.text.structure.lark import Lark
from tokenmill.text.structure.reasoning_budget import ReasoningBudget
from tokenmill.text.structure.schema_cases import UnenforceableError
from tokenmill.text.structure.token_index import TokenIndex, token_index
from tokenmill.text.structure.tools import Tool, Toolset
from tokenmill.text.structure.trial import LIMITS, MAX_COMPILE_SECONDS, byte_matcher, survives_compiling
from tokenmill.types.request import Constraint

_MAX_REASON_CHARS = 400
_POSITION = re.compile(r"^at \d+\(\d+\): ")
_MAX_CRASHED_TRIALS = 2  # Each costs seconds, so after these the remaining tools go untried.
_TOO_COMPLEX = (
    f"it is too complex: it chains too many references, or takes over {MAX_COMPILE_SECONDS} s to compile. Simplify it."
)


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
            raise _unenforceable(self._param, _reason(self._matcher))


def compile_grammar(answer_format: AnswerFormat, vocab_size: int) -> Callable[[], Constraint]:
    """Gives a function that makes a fresh constraint. This is too slow for the I/O loop or the engine's thread."""
    new_constraint = _compile_leniently(answer_format, vocab_size)
    if not answer_format.limits_reasoning:
        return new_constraint
    budget = ReasoningBudget(answer_format)
    return lambda: budget.around(new_constraint())


def _compile_leniently(answer_format: AnswerFormat, vocab_size: int) -> Callable[[], GrammarConstraint]:
    """A tool that is not strict never fails a request: if its schema cannot be enforced, it takes any arguments."""
    if not (tools := answer_format.tools):
        return _compile(answer_format, vocab_size)
    with suppress(InvalidRequestError):
        return _compile(answer_format, vocab_size)
    tools = _loosened(tools, _faulty_tools(tools, answer_format.call_format))
    with suppress(InvalidRequestError):
        return _compile(replace(answer_format, tools=tools), vocab_size)
    # Each can be enforced alone, but not all of them together.
    lenient = {name for name, tool in tools.callable.items() if not tool.is_strict}
    return _compile(replace(answer_format, tools=_loosened(tools, lenient)), vocab_size)


def _compile(answer_format: AnswerFormat, vocab_size: int) -> Callable[[], GrammarConstraint]:
    param = "tools" if answer_format.tools else "reasoning_budget_tokens"
    if answer_format.output_constraint:
        param = answer_format.output_constraint.param
    if not any(token < vocab_size for token in answer_format.tokenizer.end_ids):
        raise InvalidRequestError(f"The model has no end token, so it cannot follow {param}.", param=param)
    try:
        grammar = write_grammar(answer_format)
    except UnenforceableError as error:
        raise _unenforceable(param, str(error)) from None
    if not survives_compiling(grammar):
        raise _unenforceable(param, _TOO_COMPLEX)
    pattern = answer_format.sole_pattern
    index = token_index(answer_format.tokenizer, vocab_size, stand_ins(pattern) if pattern else None)
    matcher = LLMatcher(index.vocabulary, grammar, log_level=0, limits=LIMITS)
    # The first mask finds most faults while the request can still be refused.
    GrammarConstraint(matcher, index, param).fill_mask(np.empty(mask_words(vocab_size), np.uint32))
    return lambda: GrammarConstraint(matcher.deep_copy(), index, param)


def _faulty_tools(tools: Toolset, call_format: CallFormat) -> set[str]:
    """Tries each schema alone. If a strict one is at fault, the error names its tool."""
    faulty, crashes = set(), 0
    for name, tool in sorted(tools.callable.items(), key=lambda named: not named[1].is_strict):
        reason = _TOO_COMPLEX if crashes >= _MAX_CRASHED_TRIALS else _fault_of(tool, call_format)
        if reason and tool.is_strict:
            message = f"The tool {name} is strict, and its parameters cannot be enforced: {reason}"
            raise InvalidRequestError(message, param=tool.param)
        if reason:
            faulty.add(name)
            crashes += reason == _TOO_COMPLEX
    return faulty


def _fault_of(tool: Tool, call_format: CallFormat) -> str | None:
    lark = Lark({})
    try:
        grammar = lark.source(arguments_rule(lark, call_format.arguments, tool))
    except UnenforceableError as error:
        return str(error)
    if not survives_compiling(grammar):
        return _TOO_COMPLEX
    matcher = byte_matcher(grammar)
    matcher.compute_bitmask()
    return _reason(matcher) if matcher.is_error() else None


def _loosened(tools: Toolset, names: set[str]) -> Toolset:
    loosened = {name: replace(tools.callable[name], is_loosened=True) for name in names}
    return replace(tools, callable={**tools.callable, **loosened})


def _unenforceable(param: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} cannot be enforced: {reason}", param=param)


def _reason(matcher: LLMatcher) -> str:
    error = matcher.get_error()
    if "NoExtension" in error:
        return "no text that the model's vocabulary can spell satisfies it."
    if "items; max is" in error or "Too many items" in error:
        return "it leaves too many alternatives open at one place. Simplify it."
    # The other lines quote our grammar, which the user has never seen.
    first, *rest = _POSITION.sub("", error).split("\n")
    causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return " ".join([first[:_MAX_REASON_CHARS], *causes]).rstrip(".") + "."
