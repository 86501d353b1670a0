"""What every kind of cache does alike. A kind says which blocks a sequence needs, and this class gets them for it."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.cache.allocation import Allocation
from tokenmill.cache.block_pool import BlockPool
from tokenmill.ops.cache import BLOCK_TOKENS, NO_BLOCK, BlockCopy, CacheGroup

# Pools keep the end of one conversation for about this many of their tokens.
_CONVERSATION_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a model's pools are sized for."""

    tokens: int  # This is the length of all sequences together.
    users: int  # This many sequences may run at once.
    max_context: int
    step_tokens: int  # A step computes at most this many prompt tokens.

    @property
    def conversations(self) -> int:
        """Gives how many conversations should be able to resume from the prefix cache."""
        if self.tokens > self.users * self.max_context:
            return self.tokens // self.max_context
        return min(self.users, -(-self.tokens // min(self.max_context, _CONVERSATION_TOKENS)))


@dataclass(frozen=True, eq=False)
class Pools:
    """One group's blocks."""

    index: int
    group: CacheGroup
    main: BlockPool
    swap: BlockPool
    # This is told of every block that enters the prefix cache: the group, the sequence, and the block's place in it.
    announce: Callable[[int, Allocation, int], None]


class CacheKind(ABC):
    """In every method, `computed` counts the tokens that the cache holds, and `end` those that it needs room for."""

    max_draft_tokens: int | None = None

    def __init__(self, pools: Pools) -> None:
        self.pools, self._pool = pools, pools.main

    @abstractmethod
    def entries_needed(self, allocation: Allocation, computed: int, end: int) -> range:
        """Gives the entries of the block table that a step from `computed` to `end` reads or writes."""

    @abstractmethod
    def keys_to_resume(self, num_blocks: int) -> range:
        """Gives the blocks whose keys the prefix cache must know, for a sequence to resume after so many blocks."""

    @abstractmethod
    def blocks_read(self, allocation: Allocation, computed: int) -> float:
        """Gives how much a decoding step reads."""

    def reserved_end(self, computed: int, known: int) -> int:
        """Admission makes room for this many tokens. Room for all keeps a half-computed prompt from starving."""
        return known

    def blocks_to_admit(self, allocation: Allocation, computed: int, known: int, running: int) -> int:
        """Counts a spare block for each running sequence too, so that the newcomer is not thrown out at once."""
        entries = self.entries_needed(allocation, computed, self.reserved_end(computed, known))
        shared = sum(map(self._pool.is_used, self._cached_blocks(allocation, computed).values()))
        return len(entries) - shared + running

    def admit(self, allocation: Allocation, computed: int, known: int, copies: list[BlockCopy]) -> None:
        """The first `computed` tokens come from the prefix cache where it has them, and else from the swap pool."""
        table, cached = allocation.tables[self], self._cached_blocks(allocation, computed)
        for block in cached.values():  # These are held first, so that the new blocks cannot evict them.
            self._pool.share(block)
        entries = self.entries_needed(allocation, computed, self.reserved_end(computed, known))
        table.first = table.published = entries.start
        table.blocks = array("i", [NO_BLOCK]) * entries.start
        for entry in entries:
            table.blocks.append(cached[entry] if entry in cached else self._pool.allocate())
            if entry in table.swapped and entry not in cached:
                copies.append(BlockCopy("swap_in", self.pools.index, table.swapped[entry], table.blocks[entry]))
        self.release_swapped(allocation)

    def reachable_end(self, allocation: Allocation, end: int, spare_blocks: int) -> int:
        """Gives how near to `end` the sequence can grow, if it leaves so many blocks to others."""
        room = len(allocation.tables[self].blocks) + max(0, self._pool.num_available - spare_blocks)
        return min(end, room * BLOCK_TOKENS)

    def grow(self, allocation: Allocation, end: int) -> None:
        blocks = allocation.tables[self].blocks
        while len(blocks) * BLOCK_TOKENS < end:
            blocks.append(self._pool.allocate())

    def commit(self, allocation: Allocation, computed: int, final_blocks: int) -> None:
        """A step has been launched. The first `final_blocks` are full, and their tokens are known."""
        self.publish(allocation, final_blocks)

    def publish(self, allocation: Allocation, final_blocks: int) -> None:
        table = allocation.tables[self]
        for entry in range(max(table.first, table.published), final_blocks):
            self._offer(allocation, entry, table.blocks[entry])
        table.published = max(table.published, final_blocks)

    def swap_out(self, allocation: Allocation, computed: int, copies: list[BlockCopy]) -> None:
        table = allocation.tables[self]
        for entry in self.entries_needed(allocation, computed, computed):
            table.swapped[entry] = self.pools.swap.allocate()
            copies.append(BlockCopy("swap_out", self.pools.index, table.blocks[entry], table.swapped[entry]))

    def release(self, allocation: Allocation) -> None:
        table = allocation.tables[self]
        # The tail goes first, so that it is evicted before the head, without which it is useless.
        for block in reversed(table.blocks[table.first :]):
            self._pool.release(block)
        table.blocks, table.first = array("i"), 0

    def release_swapped(self, allocation: Allocation) -> None:
        swapped = allocation.tables[self].swapped
        while swapped:
            self.pools.swap.release(swapped.popitem()[1])

    def batch_row(self, allocation: Allocation, length: int) -> "array[int]":
        """Gives the sequence's part of this group's row of a batch's block table."""
        return allocation.tables[self].blocks[:length]

    def _cached_blocks(self, allocation: Allocation, computed: int) -> dict[int, int]:
        """Maps entries to the blocks of the prefix cache that can stand there."""
        if not allocation.is_shared:
            return {}
        entries = range(self.pools.group.first_block_seen(computed), computed // BLOCK_TOKENS)
        found = ((entry, self._pool.find(allocation.keys[entry])) for entry in entries)
        return {entry: block for entry, block in found if block is not None}

    def _offer(self, allocation: Allocation, entry: int, block: int) -> None:
        if self._pool.publish(block, allocation.keys[entry]):
            self.pools.announce(self.pools.index, allocation, entry)
