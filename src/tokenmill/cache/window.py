"""The cache of layers that attend only to a sliding window of the latest tokens."""

from tokenmill.cache.allocation import Allocation
from tokenmill.cache.kind import CacheKind, Demand
from tokenmill.ops.cache import BLOCK_TOKENS, NO_BLOCK, CacheGroup, blocks_for

# A window seldom starts on a block's border, which costs one more block, and admission asks for a spare one.
_SLACK_BLOCKS = 2


class WindowCache(CacheKind):
    """A sequence gives each block back once its window has passed it. The prefix cache keeps it while there is room."""

    @staticmethod
    def pool_blocks(group: CacheGroup, demand: Demand) -> int:
        """There is a window for each user, another for each conversation to resume from, and room for one step."""
        windows = demand.users + demand.conversations
        enough = windows * (blocks_for(group.window) + _SLACK_BLOCKS) + blocks_for(demand.step_tokens)
        return min(enough, blocks_for(demand.tokens))

    def entries_needed(self, allocation: Allocation, computed: int, end: int) -> range:
        return range(self.pools.group.first_block_seen(computed), blocks_for(end))

    def keys_to_resume(self, num_blocks: int) -> range:
        return range(self.pools.group.first_block_seen(num_blocks * BLOCK_TOKENS), num_blocks)

    def blocks_read(self, allocation: Allocation, computed: int) -> float:
        return min(computed, self.pools.group.window) / BLOCK_TOKENS

    def reserved_end(self, computed: int, known: int) -> int:
        """One window is enough to go on with. A long prompt borrows more for each of its steps."""
        return min(known, max(computed + 1, self.pools.group.window))

    def commit(self, allocation: Allocation, computed: int, final_blocks: int) -> None:
        self.publish(allocation, final_blocks)
        table = allocation.tables[self]
        for entry in range(table.first, self.pools.group.first_block_seen(computed)):
            # A long prompt passes through far more blocks than the pool has. If those were all kept alike, they would
            # push out the few that other conversations need to resume.
            is_wanted = any(entry in self.keys_to_resume(point) for point in allocation.resume_points)
            self._pool.release(table.blocks[entry], evict_first=not is_wanted)
            table.blocks[entry], table.first = NO_BLOCK, entry + 1
