"""Compiles a grammar in a process that may die of it.

llguidance overflows its stack on a long chain of `$ref`s, which would take the server down, and spends minutes on some
schemas and patterns. This file is also that process's program, so it imports nothing of ours.
"""

import re
import resource
import subprocess
import sys
import threading
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# The parser holds four items for each property that may come next. This leaves room for MAX_OPTIONAL_PROPERTIES.
LIMITS = LLParserLimits(max_items_in_row=10_000, step_max_items=200_000, verbose_errors=False)
MAX_COMPILE_SECONDS = 3  # This is processor time, so that a busy machine refuses no more than an idle one.
# A short grammar is harmless, unless it has keywords or terminals whose patterns must be intersected with each other.
_HARMLESS_CHARS = 4096
_COSTLY_KEYWORD = re.compile(r'"(pattern|patternProperties|format|multipleOf)": |^PATTERN', re.MULTILINE)
_STACK_BYTES = 2**21  # This is a quarter of a thread's usual stack, which leaves the real compilation a margin.


def survives_compiling(grammar: str) -> bool:
    is_harmless = len(grammar) <= _HARMLESS_CHARS and not _COSTLY_KEYWORD.search(grammar)
    return is_harmless or _survives_trial(grammar)


@lru_cache(maxsize=128)  # An agent sends the same tools with every turn.
def _survives_trial(grammar: str) -> bool:
    trial = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True)
    if trial.returncode > 0:
        raise RuntimeError(f"A grammar's trial could not run: {trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0


def byte_matcher(grammar: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS)


def _compile_standard_input() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_COMPILE_SECONDS, MAX_COMPILE_SECONDS))
    # A vocabulary of bytes lacks the model's special tokens, and their ids would end the trial early.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", sys.stdin.buffer.read().decode())
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=lambda: byte_matcher(grammar).compute_bitmask())
    thread.start()
    thread.join()


if __name__ == "__main__":
    _compile_standard_input()
