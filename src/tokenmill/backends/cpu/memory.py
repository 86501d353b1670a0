"""Makes the large allocations, and works out their sizes."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tokenmill import _native
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.weights import Weight

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
# One head's keys lie a block apart. If that were a multiple of a large power of two, they would all compete for the
# same few cache sets.
_BLOCK_SKEW = 17 * _CACHE_LINE


def reserve(num_bytes: int) -> NDArray[np.uint8]:
    """Reserves zeroed memory, in huge pages where the system has them. It costs nothing until it is touched."""
    pages = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    prefer_huge_pages(pages)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + num_bytes]


def prefer_huge_pages(pages: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)


def is_resident(mapped: NDArray[np.uint8]) -> bool:
    """Tells whether all of a mapped file is in memory. The array must begin on a page."""
    pages = np.empty(-(-mapped.nbytes // mmap.PAGESIZE), np.uint8)
    failed = ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(mapped.nbytes), pages.ctypes)
    return not failed and bool((pages & 1).all())


def matrix_bytes(matrix: Weight, dtype: str) -> int:
    return -(-_native.packed_bytes(dtype, *matrix.shape) // _CACHE_LINE) * _CACHE_LINE


def block_bytes(group: CacheGroup, dtype: str) -> int:
    head_bytes = _native.kv_head_bytes(_native.KvType[dtype], group.head_dim) if group.kv_heads else 0
    return len(group.layers) * (group.kv_heads * head_bytes + 4 * group.state_floats)


def reserve_blocks(group: CacheGroup, dtype: str, blocks: int) -> NDArray[np.uint8]:
    stride = -(-block_bytes(group, dtype) // _CACHE_LINE) * _CACHE_LINE + _BLOCK_SKEW
    return reserve(blocks * stride).reshape(blocks, stride)
