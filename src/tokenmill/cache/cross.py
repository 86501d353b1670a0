"""The cache of cross-attention: the keys and values that a decoder reads of what its encoder has read."""

from tokenmill.cache.allocation import Allocation
from tokenmill.cache.kind import CacheKind
from tokenmill.ops.cache import BLOCK_TOKENS, blocks_for


class CrossCache(CacheKind):
    """A source's blocks are written once, at admission. They have the decoder's shape, so they come from its pool."""

    def entries_needed(self, allocation: Allocation, computed: int, end: int) -> range:
        return range(blocks_for(allocation.source_tokens))

    def keys_to_resume(self, num_blocks: int) -> range:
        return range(0)

    def blocks_read(self, allocation: Allocation, computed: int) -> float:
        return allocation.source_tokens / BLOCK_TOKENS

    def blocks_to_admit(self, allocation: Allocation, computed: int, known: int, running: int) -> int:
        return blocks_for(allocation.source_tokens)

    def reachable_end(self, allocation: Allocation, end: int, spare_blocks: int) -> int:
        return end

    def grow(self, allocation: Allocation, end: int) -> None:
        """A source never grows."""
