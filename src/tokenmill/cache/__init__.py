"""The only owner of cache blocks. It knows which block holds what, but only a backend touches their bytes. Internal."""

from tokenmill.cache.allocation import Allocation
from tokenmill.cache.kind import Demand
from tokenmill.cache.manager import CacheManager, pool_blocks

__all__ = ["Allocation", "CacheManager", "Demand", "pool_blocks"]
