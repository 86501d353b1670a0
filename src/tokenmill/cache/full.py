"""The cache of layers that attend to every earlier token."""

from tokenmill.cache.allocation import Allocation
from tokenmill.cache.kind import CacheKind, Demand
from tokenmill.ops.cache import BLOCK_TOKENS, CacheGroup, blocks_for


class FullCache(CacheKind):
    """A sequence holds a block for every 16 of its tokens until it ends, and can resume after any of them."""

    @staticmethod
    def pool_blocks(group: CacheGroup, demand: Demand) -> int:
        return blocks_for(demand.tokens)

    def entries_needed(self, allocation: Allocation, computed: int, end: int) -> range:
        return range(blocks_for(end))

    def keys_to_resume(self, num_blocks: int) -> range:
        return range(num_blocks)

    def blocks_read(self, allocation: Allocation, computed: int) -> float:
        return computed / BLOCK_TOKENS
