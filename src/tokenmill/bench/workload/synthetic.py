"""Makes random prompts of an exact length, without having the server's tokenizer.

Decoding random ids gives text that encodes to another length. So a prompt is either the ids themselves, or common
words whose cost, like that of the chat template around them, is measured from the server's own `usage`.
"""

import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from tokenmill.bench.workload.lengths import Lengths
from tokenmill.bench.workload.prompt import Content, Prompt, TokenIds

# Nearly every vocabulary has one token for each. They have one length, so byte-level models price them alike too.
_WORD_LIST = (
    "time year work life part hand head side home room book word line city name team idea body back face door girl "
    "road mind love game food land fire king tree town song wind ship star wall ball rock blue good long high open "
    "free full real dark hard cold make take come look find give tell keep hold turn move play read"
)
WORDS = tuple(_WORD_LIST.split())
# A first word has no space before it and so costs differently. This one is fixed, so its cost is too.
LEAD = "Continue:"
# These ids lie past the control and byte tokens, and inside even a small vocabulary.
ORDINARY_IDS = range(1_000, 8_000)
MIN_FRESH_UNITS = 4  # With fewer random words, prompts would repeat.
MAX_PROBES = 40

CountTokens = Callable[[Content], Awaitable[int | None]]


@dataclass(frozen=True)
class Ruler:
    """Says that a prompt of n units, which are words or token ids, is `overhead + n * unit_tokens` tokens long."""

    units: Sequence[str] | range = WORDS
    overhead: int = 0
    unit_tokens: int = 1
    turn_overhead: int = 0  # Each later turn of a conversation adds this many tokens to its units and the last answer.

    @property
    def uses_ids(self) -> bool:
        return isinstance(self.units, range)

    def write(self, units: Sequence[Any], spare_tokens: int = 0) -> str | TokenIds:
        # Only a model that spells words out has spare tokens, and there a digit is one token.
        return TokenIds(list(units)) if self.uses_ids else _sentence(units) + "1" * spare_tokens


async def measure_ids(count: CountTokens) -> Ruler | None:
    """Returns a ruler for token ids, or None if the server refuses them or does not count them one for one."""
    short = await count(TokenIds([ORDINARY_IDS[0], ORDINARY_IDS[-1]]))
    # Nine ids must count as exactly seven tokens more than those two did.
    if short is None or await count(TokenIds(list(ORDINARY_IDS[:9]))) != short + 7:
        return None
    return Ruler(ORDINARY_IDS, short - 2)


async def measure_words(count: CountTokens) -> Ruler | None:
    """Returns a ruler for words, or None if the server gives no counts.

    Words that cost more or fewer tokens than most are left out, since they would make lengths inexact.
    """
    overhead = await count(LEAD)
    if overhead is None:
        return None
    probes = 0

    async def cost(words: Sequence[str]) -> int:
        nonlocal probes
        probes += 1
        return (await count(_sentence(words)) or 0) - overhead

    async def regular(words: Sequence[str], tokens: int) -> list[str]:
        """Returns the words that cost `unit_tokens` each, halving the list to find the others in few probes."""
        if tokens == unit_tokens * len(words):
            return list(words)
        if len(words) == 1 or probes >= MAX_PROBES:
            return []
        front, back = words[: len(words) // 2], words[len(words) // 2 :]
        front_tokens = await cost(front)
        return await regular(front, front_tokens) + await regular(back, tokens - front_tokens)

    all_tokens = await cost(WORDS)
    if all_tokens == len(WORDS):
        return Ruler(WORDS, overhead)
    unit_tokens = max(1, Counter([await cost([word]) for word in WORDS[:5]]).most_common(1)[0][0])
    # With many tokens to a word, a dear word and a cheap one can cancel out; the length warning then tells.
    words = await regular(WORDS, all_tokens)
    return Ruler(words if len(words) >= 8 else WORDS, overhead, unit_tokens)


async def measure_turn(count: CountTokens, ruler: Ruler) -> Ruler:
    """Adds to a ruler for words what the chat template spends on each further turn."""
    asked = {"role": "user", "content": LEAD}
    tokens = await count([asked, {"role": "assistant", "content": str(ruler.units[0])}, asked])
    return replace(ruler, turn_overhead=max(0, tokens - ruler.overhead - ruler.unit_tokens)) if tokens else ruler


class SyntheticPrompts:
    def __init__(self, ruler: Ruler, inputs: Lengths, outputs: Lengths, prefix_tokens: int, seed: int) -> None:
        self._ruler, self._inputs, self._outputs, self._prefix_tokens = ruler, inputs, outputs, prefix_tokens
        # Lengths have a generator of their own, so that one seed gives the same lengths on servers whose templates
        # differ.
        self._lengths, self._random = Random(f"{seed} lengths"), Random(f"{seed} words")
        self._prefix = self._draw(max(0, prefix_tokens - ruler.overhead) // ruler.unit_tokens)

    def next(self) -> Prompt:
        input_tokens, output_tokens = self._inputs.draw(self._lengths), self._outputs.draw(self._lengths)
        count, spare_tokens = divmod(input_tokens - self._ruler.overhead, self._ruler.unit_tokens)
        fresh = max(count - len(self._prefix), 1 if self._ruler.uses_ids else MIN_FRESH_UNITS)
        return Prompt(self._ruler.write(self._prefix + self._draw(fresh), spare_tokens), output_tokens, input_tokens)

    def next_script(self) -> Iterator[Prompt]:
        """Gives the messages of an endless conversation. Its lengths do not depend on when each is asked for."""
        return itertools.chain([self.next()], self._follow_ups(Random(self._lengths.random())))

    def _follow_ups(self, lengths: Random) -> Iterator[Prompt]:
        ruler = self._ruler
        while True:
            input_tokens = max(1, self._inputs.draw(lengths) - self._prefix_tokens)
            count, spare_tokens = divmod(input_tokens - ruler.turn_overhead, ruler.unit_tokens)
            yield Prompt(
                ruler.write(self._draw(max(1, count)), spare_tokens), self._outputs.draw(lengths), input_tokens
            )

    def _draw(self, count: int) -> list[str | int]:
        return self._random.choices(self._ruler.units, k=count)


def _sentence(words: Sequence[str]) -> str:
    return " ".join([LEAD, *words])
