"""Guesses which replica holds a request's prefix in its cache, and weighs that against a longer queue.

The gateway has no tokenizer, so it compares the text of requests. A wrong guess costs time, never correctness.
"""

import random
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from pydantic_core import from_json

from tokenmill.server.wire.agents import without_billing_line

BLOCK_CHARS = 64  # This is about the text of one block of the KV cache.
MAX_BODY_BYTES = 64 * 2**10  # Only this much of a body is read, since its start tells conversations apart well enough.
REMEMBERED_BLOCKS = 2**14  # The balancer remembers this many blocks for each replica.
BLOCKS_PER_REQUEST = 8  # A prefix this long is worth sharing the replica with one more request.
MAX_EXTRA_REQUESTS = 4  # No prefix is worth sharing it with more than this many.

# The protocols keep their prompts in these fields, listed in the order in which chat templates put them.
_PROMPT_FIELDS = (
    "system", "system_prompt", "instructions", "tools", "messages", "messageHistory", "input", "input_extra",
    "input_prefix", "prompt", "text",
)  # fmt: skip
_Replica = TypeVar("_Replica", bound=Hashable)


def prefix_hashes(body: bytes, cache_salt: bytes = b"") -> list[int]:
    """Returns a hash for each whole block of the prompt, which also covers all blocks before it.

    The body may be cut short, since the gateway reads only its start. Callers with different salts share no cached
    prefix, so they share no hash either, and one's prompts never steer another's.
    """
    try:
        document = from_json(body[:MAX_BODY_BYTES], allow_partial="trailing-strings")
    except ValueError:
        return []
    if not isinstance(document, dict):
        return []
    text = "".join(piece for name in _PROMPT_FIELDS for piece in _pieces(document.get(name)))
    hashes, chained = [], hash(cache_salt)
    for end in range(BLOCK_CHARS, len(text) + 1, BLOCK_CHARS):
        chained = hash((chained, text[end - BLOCK_CHARS : end]))
        hashes.append(chained)
    return hashes


def _pieces(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield without_billing_line(value)
    elif isinstance(value, int):
        yield f"{value:4}"  # A token id is padded to about the width of a token's text.
    elif isinstance(value, list):
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, dict):
        for name in sorted(value):
            yield from _pieces(value[name])


class Balancer(Generic[_Replica]):
    def __init__(self) -> None:
        # Each replica's blocks are ordered with the least recently used first.
        self._held: dict[_Replica, OrderedDict[int, None]] = {}
        self._placed: dict[str, _Replica] = {}
        self._load: Counter[_Replica] = Counter()

    def choose(self, replicas: Sequence[_Replica], hashes: Sequence[int]) -> _Replica:
        """Returns the least busy replica. One that lacks part of a prefix that another holds counts as busier."""
        matched = {replica: self._matched(replica, hashes) for replica in replicas}
        best = max(matched.values())

        def cost(replica: _Replica) -> tuple[float, int, float]:
            handicap = min((best - matched[replica]) / BLOCKS_PER_REQUEST, MAX_EXTRA_REQUESTS)
            return self._load[replica] + handicap, -matched[replica], random.random()

        self._held = {replica: held for replica, held in self._held.items() if replica in matched}
        return min(replicas, key=cost)

    def place(self, request_id: str, replica: _Replica) -> None:
        """Counts the request against the replica, and no longer against any other."""
        self.release(request_id)
        self._placed[request_id] = replica
        self._load[replica] += 1

    def move(self, request_id: str, replica: _Replica) -> None:
        """Does what `place` does, unless the request is over. A short one may end before Ray says where it went."""
        if request_id in self._placed:
            self.place(request_id, replica)

    def release(self, request_id: str) -> None:
        if (replica := self._placed.pop(request_id, None)) is not None:
            self._load[replica] -= 1
            if not self._load[replica]:
                del self._load[replica]

    def remember(self, replica: _Replica, hashes: Sequence[int]) -> None:
        held = self._held.setdefault(replica, OrderedDict())
        # Going backwards makes a prefix be forgotten from its end, so whoever holds a block holds all before it.
        for block in reversed(hashes):
            held[block] = None
            held.move_to_end(block)
        while len(held) > REMEMBERED_BLOCKS:
            held.popitem(last=False)

    def _matched(self, replica: _Replica, hashes: Sequence[int]) -> int:
        """Counts the leading blocks that a replica holds. Bisection works because it holds none after a missing one."""
        held = self._held.get(replica, ())
        return bisect_left(hashes, True, key=lambda block: block not in held)
