"""The pools of a model's cache on a GPU, and their swap pools. kernels/heads.py describes a layer's layout."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cuda.device import Device, Queue
from tokenmill.backends.cuda.kernels.common import ceil_div
from tokenmill.backends.cuda.kernels.heads import LayerCache
from tokenmill.backends.cuda.memory import KV_GROUP, block_bytes
from tokenmill.backends.cuda.weights.matrix import FLOAT_DTYPES
from tokenmill.ops.cache import BLOCK_TOKENS, BlockCopy, CacheGroup, PoolSizes


class KvCache:
    """A layer's blocks lie together, so that one attention kernel touches few pages. Nothing is cleared."""

    def __init__(self, groups: Sequence[CacheGroup], sizes: PoolSizes, device: Device, queue: Queue) -> None:
        self.blocks, self._queue = sizes.blocks, queue
        self.block_bytes = tuple(block_bytes(group, sizes.dtype) for group in groups)
        self.layers: dict[int, LayerCache] = {}
        self.device_bytes = self.host_bytes = self.swap_bytes = 0
        self._pools: list[list[Tensor]] = [[] for _ in groups]  # Each tensor is [layers, blocks, ...].
        self._swap_pools: list[list[Tensor]] = [[] for _ in groups]  # Each is [blocks, layers, ...].

        def on_device(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device.memory)

        for index, group in enumerate(groups):
            fields = _fields(group, sizes.dtype)
            for is_on_host in (False, True):
                layers = [layer for layer in group.layers if (layer in sizes.host_layers) == is_on_host]
                if not layers:
                    continue
                empty = device.pinned if is_on_host else on_device
                tensors = [empty((len(layers), sizes.blocks[index], *shape), dtype) for shape, dtype in fields]
                swapped = [device.pinned((sizes.swap_blocks[index], len(layers), *s), dtype) for s, dtype in fields]
                self.layers |= {layer: LayerCache(*own) for layer, *own in zip(layers, *tensors, strict=True)}
                self._pools[index] += tensors
                self._swap_pools[index] += swapped
                self.swap_bytes += sum(tensor.nbytes for tensor in swapped)
                self.host_bytes += sum(tensor.nbytes for tensor in tensors if is_on_host)
                self.device_bytes += sum(tensor.nbytes for tensor in tensors if not is_on_host)

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        self._wait_if_on_host()
        for copy in copies:
            for pool, swap_pool in zip(self._pools[copy.group], self._swap_pools[copy.group], strict=True):
                source = swap_pool[copy.source] if copy.route == "swap_in" else pool[:, copy.source]
                target = swap_pool[copy.target] if copy.route == "swap_out" else pool[:, copy.target]
                target.copy_(source, non_blocking=True)

    def read_block(self, group: int, block: int) -> Callable[[], list[NDArray[np.uint8]]]:
        self._wait_if_on_host()
        parts = [pool[:, block] for pool in self._pools[group]]
        staged = [self._queue.staging(part.shape, part.dtype).copy_(part, non_blocking=True) for part in parts]
        copied = self._queue.mark()

        def wait() -> list[NDArray[np.uint8]]:
            copied.synchronize()
            return [each.numpy().ravel().view(np.uint8) for each in staged]

        return wait

    def write_block(self, group: int, block: int, content: NDArray[np.uint8]) -> None:
        self._wait_if_on_host()
        for part in (pool[:, block] for pool in self._pools[group]):
            staged = self._queue.staging(part.shape, part.dtype)
            staged.numpy().ravel().view(np.uint8)[:] = content[: staged.nbytes]
            part.copy_(staged, non_blocking=True)
            content = content[staged.nbytes :]

    def _wait_if_on_host(self) -> None:
        """A copy within the host does not queue behind the steps in flight."""
        if self.host_bytes:
            self._queue.mark().synchronize()


def _fields(group: CacheGroup, dtype: str) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Gives the shape and type of each tensor of a LayerCache, for one block."""
    if group.kind == "recurrent":
        return [((group.state_floats,), torch.float32)]
    heads, scales = (2, group.kv_heads, BLOCK_TOKENS), ceil_div(group.head_dim, KV_GROUP)
    if dtype == "Q8":
        return [((*heads, scales * KV_GROUP), torch.uint8), ((*heads, scales), torch.float16)]
    return [((*heads, group.head_dim), FLOAT_DTYPES[dtype])]
