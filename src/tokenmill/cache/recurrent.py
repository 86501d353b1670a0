"""The cache of layers that fold all earlier tokens into a state of one size, such as a delta net or a convolution."""

from array import array

from tokenmill.cache.allocation import Allocation
from tokenmill.cache.kind import CacheKind, Demand
from tokenmill.ops.cache import BLOCK_TOKENS, JOURNAL_TOKENS, NO_BLOCK, BlockCopy, CacheGroup, blocks_for

# A conversation's snapshots are before its last message, at the end of its prompt and near the end of its answer.
_SNAPSHOTS_PER_CONVERSATION = 3
_LEAST_TOKENS_PER_STATE = 64  # A pool for very few tokens is meant for few users.
_ANSWER_SNAPSHOT_BLOCKS = 8  # Nobody knows where an answer will end, so its snapshot is renewed this often.


class RecurrentCache(CacheKind):
    """A sequence holds one block, which every step overwrites. It can resume only where a snapshot was taken.

    A snapshot is as large as a state, so they are few. A step writes one as it passes the chosen token, and it then
    lies in the prefix cache under the key of the token block that ends there.
    """

    max_draft_tokens = JOURNAL_TOKENS

    @staticmethod
    def pool_blocks(group: CacheGroup, demand: Demand) -> int:
        states = min(demand.users, -(-demand.tokens // _LEAST_TOKENS_PER_STATE))
        return states + _SNAPSHOTS_PER_CONVERSATION * demand.conversations

    def entries_needed(self, allocation: Allocation, computed: int, end: int) -> range:
        return range(1)

    def keys_to_resume(self, num_blocks: int) -> range:
        return range(num_blocks - 1, num_blocks)

    def blocks_read(self, allocation: Allocation, computed: int) -> float:
        return 1

    def blocks_to_admit(self, allocation: Allocation, computed: int, known: int, running: int) -> int:
        return 1

    def admit(self, allocation: Allocation, computed: int, known: int, copies: list[BlockCopy]) -> None:
        """A state at position 0 needs no clearing, because the ops take it for zeros."""
        table, pool = allocation.tables[self], self._pool
        is_swapped = 0 < computed == allocation.swapped_tokens
        snapshot = None
        if computed and not is_swapped:
            snapshot = pool.find(key := allocation.keys[computed // BLOCK_TOKENS - 1])
            pool.reorder(key, evict_first=False)  # If it is evicted even so, it becomes the new state itself.
        table.blocks = array("i", [state := pool.allocate()])
        if is_swapped:
            copies.append(BlockCopy("swap_in", self.pools.index, table.swapped[0], state))
        else:
            table.settled = computed
        if snapshot is not None and snapshot != state:
            copies.append(BlockCopy("clone", self.pools.index, snapshot, state))
        self.release_swapped(allocation)

    def reachable_end(self, allocation: Allocation, end: int, spare_blocks: int) -> int:
        return end

    def grow(self, allocation: Allocation, end: int) -> None:
        """Sets blocks aside for the snapshots that are due before `end`, as far as the pool has any to spare."""
        table = allocation.tables[self]
        for entry in range(table.settled // BLOCK_TOKENS, end // BLOCK_TOKENS if allocation.is_shared else 0):
            is_due = entry + 1 in allocation.resume_points or _is_answer_snapshot(allocation, entry)
            if is_due and entry not in table.snapshots and self._pool.num_available:
                self._give_up_earlier_snapshot(allocation, entry)
                table.snapshots[entry] = self._pool.allocate()

    def commit(self, allocation: Allocation, computed: int, final_blocks: int) -> None:
        allocation.tables[self].settled = computed
        self.publish(allocation, final_blocks)

    def publish(self, allocation: Allocation, final_blocks: int) -> None:
        table = allocation.tables[self]
        for entry in [each for each in table.snapshots if each < min(final_blocks, table.settled // BLOCK_TOKENS)]:
            block = table.snapshots.pop(entry)
            self._offer(allocation, entry, block)
            self._pool.release(block)

    def release(self, allocation: Allocation) -> None:
        super().release(allocation)
        snapshots = allocation.tables[self].snapshots
        while snapshots:
            self._pool.release(snapshots.popitem()[1])

    def batch_row(self, allocation: Allocation, length: int) -> "array[int]":
        """The row names the snapshots to write. The state itself goes into the batch's `states`."""
        row = array("i", [NO_BLOCK]) * length
        for entry, block in allocation.tables[self].snapshots.items():
            if entry < length:
                row[entry] = block
        return row

    def _give_up_earlier_snapshot(self, allocation: Allocation, entry: int) -> None:
        """An answer's new snapshot should displace its last one, and not those of the prompt."""
        earlier = entry - _ANSWER_SNAPSHOT_BLOCKS
        if _is_answer_snapshot(allocation, earlier) and earlier + 1 not in allocation.resume_points:
            self._pool.reorder(allocation.keys[earlier], evict_first=True)


def _is_answer_snapshot(allocation: Allocation, entry: int) -> bool:
    answered_blocks = entry + 1 - blocks_for(allocation.prompt_tokens)
    return answered_blocks > 0 and answered_blocks % _ANSWER_SNAPSHOT_BLOCKS == 0
