"""Cache pools that lie in NumPy arrays, as those of the CPU and the reference backends do."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.cache import BlockCopy

Pool = NDArray[np.uint8]  # [blocks, bytes]


class HostBlocks:
    """Implements the BlockStore protocol for a runner whose steps are over when they return."""

    def __init__(self, pools: Sequence[Pool], swap_pools: Sequence[Pool]) -> None:
        self.block_bytes = tuple(pool.shape[1] for pool in pools)
        self._pools = pools
        self._routes = {"swap_out": (pools, swap_pools), "swap_in": (swap_pools, pools), "clone": (pools, pools)}

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for copy in copies:
            sources, targets = self._routes[copy.route]
            targets[copy.group][copy.target] = sources[copy.group][copy.source]

    def read_block(self, group: int, block: int) -> Callable[[], list[NDArray[np.uint8]]]:
        content = self._pools[group][block].copy()
        return lambda: [content]

    def write_block(self, group: int, block: int, content: NDArray[np.uint8]) -> None:
        self._pools[group][block] = content
