"""What one sequence holds of the cache. Only the cache manager and its kinds change it."""

from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tokenmill.cache.keys import BlockKeys
from tokenmill.ops.cache import BLOCK_TOKENS
from tokenmill.types.request import PromptImage

# A resume point this close after another would save too little to be worth its memory.
_LEAST_GAP_TOKENS = 128


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks of one kind of cache."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    first: int = 0  # The entries before this one are NO_BLOCK, because a window has passed them.
    published: int = 0  # The prefix cache has been offered the entries before this one.
    swapped: dict[int, int] = field(default_factory=dict)  # While it is swapped out, this maps entries to swap blocks.
    # The rest is for a recurrent state, whose table has a single entry.
    settled: int = 0  # The state has taken in this many tokens for good.
    snapshots: dict[int, int] = field(default_factory=dict)  # These blocks will get the state as a token block ends.


class Allocation:
    __slots__ = (
        "disk_tokens",
        "is_resident",
        "is_shared",
        "keys",
        "prompt_tokens",
        "resume_points",
        "source_tokens",
        "swapped_tokens",
        "tables",
    )

    def __init__(
        self,
        tokens: "array[int]",
        *,
        source_tokens: int = 0,
        turn_ends: Iterable[int] = (),
        is_shared: bool = True,
        cache_salt: bytes = b"",
        images: Sequence[PromptImage] = (),
    ) -> None:
        """`tokens` is the sequence's own array, which grows. `turn_ends` are where its last messages end, in order.

        A sequence that is not shared neither reads the prefix cache nor adds to it. One that is shared does so only
        with those that have the same `cache_salt`.
        """
        self.keys = BlockKeys(tokens, cache_salt, images)
        self.prompt_tokens, self.source_tokens = len(tokens), source_tokens
        # Keys that depend on a source are of no use to another sequence that has the same tokens.
        self.is_shared = is_shared and not source_tokens
        self.is_resident = False  # It is resident from its admission until it is preempted or freed.
        self.swapped_tokens = 0  # The swap pools hold this many of its tokens.
        self.disk_tokens = range(0)  # The disk has brought back the blocks of these positions.
        self.tables: defaultdict[object, BlockTable] = defaultdict(BlockTable)  # Each kind of cache is a key.
        # These are lengths, in blocks, at which a later prompt is likely to part from this one. A window or a recurrent
        # state cannot resume just anywhere, so it keeps what it needs to resume there. Another question about
        # the same images parts where they end.
        ends = sorted((*turn_ends, *(image.stop for image in images[-1:]), len(tokens)))
        self.resume_points = _spaced_blocks(min(end, len(tokens) - 1) for end in ends)


def last_turn_ends(tokens: Sequence[int], end_ids: Container[int]) -> list[int]:
    """Gives where a chat's last message begins and ends. Templates close each message with one of the end tokens."""
    ends = (position + 1 for position in reversed(range(len(tokens))) if tokens[position] in end_ids)
    return sorted(islice(ends, 2))


def _spaced_blocks(positions: Iterable[int]) -> set[int]:
    kept: list[int] = []
    for position in positions:
        if position >= BLOCK_TOKENS and (not kept or position - kept[-1] >= _LEAST_GAP_TOKENS):
            kept.append(position)
    return {position // BLOCK_TOKENS for position in kept}
