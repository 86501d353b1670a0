"""The KV pool and the swap pool. kernels/heads.py describes a layer's layout."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device, Queue
from tokenmill.backends.cuda.kernels.common import ceil_div
from tokenmill.backends.cuda.kernels.heads import LayerCache
from tokenmill.backends.cuda.memory import KV_GROUP
from tokenmill.backends.cuda.weights.matrix import FLOAT_DTYPES
from tokenmill.ops.backend import BLOCK_TOKENS, KvPool
from tokenmill.ops.graph import KvShape


class KvCache:
    """A layer's blocks lie together, so that one attention kernel touches few pages. Nothing is cleared."""

    def __init__(self, shape: KvShape, pool: KvPool, device: Device, queue: Queue) -> None:
        self.blocks, self._queue = pool.blocks, queue
        groups = ceil_div(shape.head_dim, KV_GROUP)
        quantised = [(groups * KV_GROUP, torch.uint8), (groups, torch.float16)]
        fields = quantised if pool.dtype == "Q8" else [(shape.head_dim, FLOAT_DTYPES[pool.dtype])]

        def allocate(empty: Callable[[Sequence[int], torch.dtype], Tensor], *counts: int) -> list[Tensor]:
            return [empty((*counts, 2, shape.kv_heads, BLOCK_TOKENS, width), dtype) for width, dtype in fields]

        def on_device(size: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.empty(size, dtype=dtype, device=device.memory)

        device_layers = shape.layers - pool.host_layers
        self._on_device = allocate(on_device, device_layers, pool.blocks)
        self._on_host = allocate(device.pinned, pool.host_layers, pool.blocks)
        self._swapped = [
            tensor
            for layers in (device_layers, pool.host_layers)
            for tensor in allocate(device.pinned, pool.swap_blocks, layers)
        ]
        self.layers = [
            LayerCache(*layer) for tensors in (self._on_device, self._on_host) for layer in zip(*tensors, strict=True)
        ]
        self.device_bytes, self.host_bytes, self.swap_bytes = (
            sum(tensor.nbytes for tensor in tensors) for tensors in (self._on_device, self._on_host, self._swapped)
        )

    def swap_out(self, block: int, swap_block: int) -> None:
        for held, swapped in self._places(block, swap_block):
            swapped.copy_(held, non_blocking=True)

    def swap_in(self, swap_block: int, block: int) -> None:
        for held, swapped in self._places(block, swap_block):
            held.copy_(swapped, non_blocking=True)

    def _places(self, block: int, swap_block: int) -> list[tuple[Tensor, Tensor]]:
        if self.host_bytes:  # a copy within the host does not queue behind the steps in flight
            self._queue.mark().synchronize()
        pairs = zip(self._on_device + self._on_host, self._swapped, strict=True)
        return [(held[:, block], swapped[swap_block]) for held, swapped in pairs if len(held)]
