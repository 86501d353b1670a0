"""Remembers how each caller's latest requests ended, because an agent or a batch job says the same things again."""

from collections import OrderedDict
from collections.abc import Hashable

from tokenmill.engine.generation import Generation
from tokenmill.engine.speculation.lookup import BREAK, as_text

MAX_CALLERS = 64
_KEPT_TOKENS = 8192  # A search reads all of them, so more would slow down every step that misses.
_PROMPT_TOKENS = 128  # This much of a prompt is kept before its answer.


class EarlierRequests:
    """No caller gets guesses from another's text, since the speed of its answers would give that text away."""

    def __init__(self) -> None:
        self._texts: OrderedDict[Hashable, str] = OrderedDict()  # The stalest comes first.

    def of(self, caller: Hashable) -> str:
        return self._texts.get(caller, "")

    def add(self, generation: Generation) -> None:
        caller, sequence = generation.author, generation.sequence
        if caller is None or sequence.known <= sequence.prompt_length:
            return
        ending = as_text(sequence.tokens[max(0, sequence.prompt_length - _PROMPT_TOKENS) : sequence.known])
        self._texts[caller] = (self._texts.pop(caller, "") + ending + BREAK)[-_KEPT_TOKENS:]
        if len(self._texts) > MAX_CALLERS:
            self._texts.popitem(last=False)
