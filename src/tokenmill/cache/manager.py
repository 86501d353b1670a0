"""The one place that the scheduler asks for memory. It keeps all kinds of cache in step for each sequence."""

from array import array
from collections import Counter
from collections.abc import Sequence

from tokenmill.cache.allocation import Allocation
from tokenmill.cache.block_pool import BlockPool
from tokenmill.cache.cross import CrossCache
from tokenmill.cache.disk import DiskTier
from tokenmill.cache.full import FullCache
from tokenmill.cache.kind import CacheKind, Demand, Pools
from tokenmill.cache.prefixes import longest_prefix
from tokenmill.cache.recurrent import RecurrentCache
from tokenmill.cache.window import WindowCache
from tokenmill.ops.cache import BLOCK_TOKENS, BlockCopy, CacheGroup, GroupKind, PoolSizes, blocks_for

_KINDS: dict[GroupKind, type[FullCache | WindowCache | RecurrentCache]] = {
    "full": FullCache,
    "window": WindowCache,
    "recurrent": RecurrentCache,
}


def pool_blocks(groups: Sequence[CacheGroup], demand: Demand) -> tuple[int, ...]:
    """Gives how many blocks each group's pool needs."""
    return tuple(_KINDS[group.kind].pool_blocks(group, demand) if demand.tokens else 0 for group in groups)


class CacheManager:
    """Methods that move blocks add to a list of copies, which the backend must make in order before the next step.

    `computed` counts the tokens of a sequence that the cache holds, and `known` all that the sequence has.
    """

    def __init__(
        self, groups: Sequence[CacheGroup], sizes: PoolSizes, *, has_encoder: bool = False, disk: DiskTier | None = None
    ) -> None:
        self.pools = [
            Pools(index, group, BlockPool(sizes.blocks[index]), BlockPool(sizes.swap_blocks[index]), self._announce)
            for index, group in enumerate(groups)
        ]
        self._group_kinds: list[CacheKind] = [_KINDS[pools.group.kind](pools) for pools in self.pools]
        self._cross = CrossCache(self.pools[0]) if has_encoder else None
        self._recurrent = next((kind for kind in self._group_kinds if isinstance(kind, RecurrentCache)), None)
        self._kinds = [*self._group_kinds, *filter(None, [self._cross])]
        self._disk = disk
        self.max_draft_tokens = min(filter(None, (kind.max_draft_tokens for kind in self._kinds)), default=None)
        self.num_swapped = 0

    def prefetch(self, allocation: Allocation, limit: int, known: int, running: int) -> bool:
        """Has the disk bring back what it holds of the first `limit` tokens. Gives False while that is going on."""
        if not (self._disk and allocation.is_shared) or allocation.swapped_tokens:
            return True
        has_begun = self._disk.has_fetch(allocation)
        if not (has_begun or self.can_admit(allocation, self.match_prefix(allocation, limit), known, running)):
            return True  # Its blocks would have nowhere to go yet.
        return self._disk.fetch(allocation, self._group_kinds, limit // BLOCK_TOKENS)

    def match_prefix(self, allocation: Allocation, limit: int) -> int:
        """Gives how many tokens need no computing: those that are swapped out, or up to `limit` cached ones."""
        return max(allocation.swapped_tokens, self._cached_blocks(allocation, self._group_kinds, limit) * BLOCK_TOKENS)

    def can_admit(self, allocation: Allocation, computed: int, known: int, running: int) -> bool:
        wanted = Counter[BlockPool]()
        for kind in self._kinds:
            wanted[kind.pools.main] += kind.blocks_to_admit(allocation, computed, known, running)
        return all(count <= pool.num_available for pool, count in wanted.items())

    def admit(self, allocation: Allocation, computed: int, known: int, copies: list[BlockCopy]) -> None:
        """`computed` is what `match_prefix` has just given."""
        # Where this prompt leaves a known one, as after a system prompt, the next is likely to leave it too.
        full_kinds = [kind for kind in self._group_kinds if isinstance(kind, FullCache)]
        if 0 < len(full_kinds) < len(self._group_kinds):
            allocation.resume_points.add(self._cached_blocks(allocation, full_kinds, known - 1))
        allocation.resume_points.add(computed // BLOCK_TOKENS)
        for kind in self._kinds:
            kind.admit(allocation, computed, known, copies)
        self.num_swapped -= bool(allocation.swapped_tokens)
        allocation.is_resident, allocation.swapped_tokens = True, 0
        if self._disk:
            self._disk.drop_fetch(allocation)

    def allocate(self, allocation: Allocation, end: int, spare_blocks: int = 0) -> int:
        """Makes room for the tokens before `end`, or for as many as fit beside the spare blocks. Gives the new end."""
        for kind in self._kinds:
            end = kind.reachable_end(allocation, end, spare_blocks)
        for kind in self._kinds:
            kind.grow(allocation, end)
        return end

    def commit(self, allocation: Allocation, computed: int, known: int) -> None:
        """A step has been launched that brings the sequence to `computed`, and it will never go back before that.

        A draft lies past that point. If it is rejected, the next step just overwrites it.
        """
        final_blocks = _final_blocks(allocation, computed, known)
        for kind in self._kinds:
            kind.commit(allocation, computed, final_blocks)

    def preempt(self, allocation: Allocation, computed: int, copies: list[BlockCopy]) -> bool:
        """Gives the sequence's blocks back. Gives True if the swap pools had room for their contents."""
        wanted = Counter[BlockPool]()
        for kind in self._kinds:
            wanted[kind.pools.swap] += len(kind.entries_needed(allocation, computed, computed))
        if computed and all(count <= pool.num_available for pool, count in wanted.items()):
            for kind in self._kinds:
                kind.swap_out(allocation, computed, copies)
            allocation.swapped_tokens = computed
            self.num_swapped += 1
        self.release(allocation)
        return bool(allocation.swapped_tokens)

    def release(self, allocation: Allocation) -> None:
        """Gives the sequence's blocks back. The prefix cache keeps the full ones while there is room."""
        for kind in self._kinds:
            kind.release(allocation)
        allocation.is_resident = False

    def free(self, allocation: Allocation, computed: int, known: int, *, poisoned: bool = False) -> None:
        """The sequence has ended. If it is poisoned, its values may not be finite, so nobody may reuse them."""
        if poisoned:
            for key in allocation.keys.so_far():
                for pools in self.pools:
                    pools.main.withdraw(key)
        elif allocation.is_resident:
            for kind in self._kinds:
                kind.publish(allocation, _final_blocks(allocation, computed, known))
        if self._disk:
            self._disk.forget(allocation, self.pools, delete=poisoned)
        self.release(allocation)
        for kind in self._kinds:
            kind.release_swapped(allocation)
        self.num_swapped -= bool(allocation.swapped_tokens)
        allocation.swapped_tokens = 0

    def table_rows(self, allocation: Allocation, end: int) -> list["array[int]"]:
        """Gives each group's blocks for a step that computes up to `end`. All rows have the same length."""
        length = blocks_for(end)
        return [kind.batch_row(allocation, length) for kind in self._group_kinds]

    def source_blocks(self, allocation: Allocation) -> "array[int]":
        """They lie in the first group's pool."""
        return allocation.tables[self._cross].blocks

    def recurrent_state(self, allocation: Allocation) -> tuple[int, int] | None:
        """Gives the block of the sequence's state and the tokens that it has settled, if the model has a state."""
        if self._recurrent is None:
            return None
        table = allocation.tables[self._recurrent]
        return table.blocks[0], table.settled

    def bytes_read(self, allocation: Allocation, computed: int, block_bytes: Sequence[int]) -> int:
        """Gives how much of the cache a decoding step reads for this sequence."""
        return round(sum(k.blocks_read(allocation, computed) * block_bytes[k.pools.index] for k in self._kinds))

    def _cached_blocks(self, allocation: Allocation, kinds: Sequence[CacheKind], limit: int) -> int:
        if not allocation.is_shared:
            return 0
        keys = allocation.keys
        return longest_prefix(kinds, limit // BLOCK_TOKENS, lambda pools, at: pools.main.find(keys[at]) is not None)

    def _announce(self, group: int, allocation: Allocation, entry: int) -> None:
        if self._disk:
            self._disk.queue_write(self.pools[group], allocation, entry)


def _final_blocks(allocation: Allocation, computed: int, known: int) -> int:
    return min(computed, known) // BLOCK_TOKENS if allocation.is_shared else 0
