"""The prefix cache's tier on disk.

The engine thread only copies blocks between the pools and the host's memory, between steps. Other threads do all that
touches a file. So no block is held for the disk's sake, and a slow disk slows down nobody but the request that waits
for its own prefix.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.cache.allocation import Allocation
from tokenmill.cache.block_files import BlockFiles
from tokenmill.cache.keys import salted_key
from tokenmill.cache.kind import CacheKind, Pools
from tokenmill.cache.prefixes import longest_prefix
from tokenmill.ops.backend import BlockStore
from tokenmill.ops.cache import BLOCK_TOKENS

_log = logging.getLogger("tokenmill.engine")

_WRITE_BUFFER_BYTES = 256 << 20  # This holds the blocks of a large step while the next is computed.
_READ_BUFFER_BYTES = 64 << 20  # It bounds how long one fetch keeps the engine from its next step.
_MAX_UNWRITTEN = 1 << 16  # A disk that is this many blocks behind will not catch up.
_READERS = 2
_PATIENCE_S = 5.0  # A request stops waiting for a disk that has given nothing for this long, and computes its prompt.
_FLUSH_S = 10.0


class _Block(NamedTuple):
    pools: Pools
    key: bytes
    rank_ns: int


@dataclass(eq=False)
class _Fetch:
    """The search for one sequence's prefix, and the blocks that it has read."""

    known: list[tuple[Pools, bytes]]  # The pools may hold these blocks of the prefix already.
    room: threading.Semaphore  # The reader takes it for each block, and the engine gives it back.
    arrivals: deque[tuple[_Block, NDArray[np.uint8]]] = field(default_factory=deque)
    found: Future[range] = field(default_factory=Future)  # This gives the positions that the disk has added.
    heard_s: float = field(default_factory=time.monotonic)
    is_over: bool = False


class DiskTier:
    def __init__(self, files: BlockFiles, store: BlockStore, salt: bytes) -> None:
        self._files, self._store, self._block_bytes, self._salt = files, store, store.block_bytes, salt
        self._readers = ThreadPoolExecutor(_READERS, "tokenmill-cache-read")
        self._writer = ThreadPoolExecutor(1, "tokenmill-cache-write")
        self._fetches: dict[Allocation, _Fetch] = {}
        self._began_ns: dict[Allocation, int] = {}
        self._unwritten: deque[_Block] = deque()
        self._writes: deque[Future[None]] = deque()
        self._max_writes = max(2, _WRITE_BUFFER_BYTES // max(store.block_bytes))
        self._writer.submit(files.scan)

    @property
    def has_work(self) -> bool:
        """Says whether blocks are waiting for `exchange`."""
        return bool(self._unwritten)

    @property
    def used_bytes(self) -> int:
        return self._files.used_bytes

    def fetch(self, allocation: Allocation, kinds: Sequence[CacheKind], limit: int) -> bool:
        """The first call starts to bring up to `limit` blocks into the prefix cache. Gives whether that is over."""
        if allocation not in self._fetches:
            room = threading.Semaphore(max(2, _READ_BUFFER_BYTES // max(self._block_bytes)))
            keys = [allocation.keys[entry] for entry in range(limit)]
            known = [(kind.pools, key) for kind in kinds for key in keys]
            fetch = self._fetches[allocation] = _Fetch(known, room, is_over=not limit)
            if limit:
                fetch.found = self._readers.submit(self._read_prefix, fetch, kinds, keys, self._rank_ns(allocation, 0))
        return self._fetches[allocation].is_over

    def has_fetch(self, allocation: Allocation) -> bool:
        return allocation in self._fetches

    def drop_fetch(self, allocation: Allocation) -> None:
        if fetch := self._fetches.pop(allocation, None):
            _end(fetch)

    def queue_write(self, pools: Pools, allocation: Allocation, entry: int) -> None:
        if len(self._unwritten) < _MAX_UNWRITTEN:
            self._unwritten.append(_Block(pools, allocation.keys[entry], self._rank_ns(allocation, entry)))

    def forget(self, allocation: Allocation, groups: Sequence[Pools], *, delete: bool) -> None:
        """The sequence has ended. With `delete`, the files of all its blocks go too."""
        self._began_ns.pop(allocation, None)
        self.drop_fetch(allocation)
        if delete:
            names = [salted_key(self._salt, pools.index, key) for key in allocation.keys.so_far() for pools in groups]
            self._writes.append(self._writer.submit(self._files.delete, *names))

    def exchange(self) -> None:
        """Runs on the engine thread, after a step has been given to the backend and before the next is scheduled."""
        self._start_writes()
        for allocation, fetch in list(self._fetches.items()):
            if not fetch.is_over:
                self._take_arrivals(allocation, fetch)

    def close(self, *, flush: bool) -> None:
        """With `flush` it writes what is left, unless the disk is too slow for that."""
        for fetch in self._fetches.values():
            _end(fetch)
        deadline = time.monotonic() + _FLUSH_S
        with suppress(TimeoutError):
            while flush and (self._unwritten or self._writes):
                self._start_writes()
                if self._writes:
                    self._writes[0].exception(deadline - time.monotonic())
        for threads in (self._readers, self._writer):
            threads.shutdown(wait=False, cancel_futures=True)

    def _start_writes(self) -> None:
        while self._writes and self._writes[0].done():
            _report_failure(self._writes.popleft())
        while self._unwritten and len(self._writes) < self._max_writes:
            each = self._unwritten.popleft()
            if (block := each.pools.main.find(each.key)) is not None:  # It may have been evicted meanwhile.
                wait_for_bytes = self._store.read_block(each.pools.index, block)
                self._writes.append(self._writer.submit(self._write, each, wait_for_bytes))

    def _write(self, block: _Block, wait_for_bytes: Callable[[], list[NDArray[np.uint8]]]) -> None:
        self._files.write(self._name(block), wait_for_bytes(), block.rank_ns)

    def _take_arrivals(self, allocation: Allocation, fetch: _Fetch) -> None:
        is_read = fetch.found.done()  # This is asked first, so that no block can arrive after the last are taken.
        for _ in range(len(fetch.arrivals)):
            while fetch.known:  # The arrivals must not evict the part of the prefix that they continue.
                pools, key = fetch.known.pop()
                pools.main.reorder(key, evict_first=False)
            each, content = fetch.arrivals.popleft()
            fetch.room.release()
            pool = each.pools.main
            if pool.find(each.key) is None and pool.num_available:
                self._store.write_block(each.pools.index, block := pool.allocate(), content)
                pool.publish(block, each.key)
                pool.release(block)
        if is_read and not _report_failure(fetch.found):
            allocation.disk_tokens = fetch.found.result()
        if is_read or time.monotonic() > fetch.heard_s + _PATIENCE_S:
            _end(fetch)

    def _read_prefix(self, fetch: _Fetch, kinds: Sequence[CacheKind], keys: list[bytes], began_ns: int) -> range:
        """Runs on a reader's thread. It may see the pools a moment late, which at worst costs a hit."""
        damaged: set[tuple[int, int]] = set()

        def block_at(pools: Pools, entry: int) -> _Block:
            return _Block(pools, keys[entry], began_ns - _rank_offset_ns(entry))

        def in_memory(pools: Pools, entry: int) -> bool:
            return pools.main.find(keys[entry]) is not None

        @cache
        def on_disk(pools: Pools, entry: int) -> bool:
            block = block_at(pools, entry)
            return self._files.touch(self._name(block), block.rank_ns)

        def is_anywhere(pools: Pools, entry: int) -> bool:
            # The disk is asked first, because a prefix that is always found in memory must stay fresh there too.
            return (on_disk(pools, entry) and (pools.index, entry) not in damaged) or in_memory(pools, entry)

        had, length = longest_prefix(kinds, len(keys), in_memory), len(keys)
        done: set[tuple[int, int]] = set()
        while not fetch.is_over:
            length = longest_prefix(kinds, length, is_anywhere)
            needed = [(kind.pools, entry) for kind in kinds for entry in kind.keys_to_resume(length) if length]
            for pools, entry in needed:
                if in_memory(pools, entry):
                    if not on_disk(pools, entry) and len(self._unwritten) < _MAX_UNWRITTEN:
                        self._unwritten.append(block_at(pools, entry))
                elif (pools.index, entry) not in done:
                    if not self._read(fetch, block_at(pools, entry)):
                        damaged.add((pools.index, entry))
                        break
                    done.add((pools.index, entry))
            else:
                break
        return range(had * BLOCK_TOKENS, length * BLOCK_TOKENS)

    def _read(self, fetch: _Fetch, block: _Block) -> bool:
        fetch.room.acquire()
        content = None if fetch.is_over else self._files.read(self._name(block), self._block_bytes[block.pools.index])
        fetch.heard_s = time.monotonic()
        if content is None:
            fetch.room.release()
            return False
        fetch.arrivals.append((block, content))
        return True

    def _name(self, block: _Block) -> bytes:
        return salted_key(self._salt, block.pools.index, block.key)

    def _rank_ns(self, allocation: Allocation, entry: int) -> int:
        return self._began_ns.setdefault(allocation, time.time_ns()) - _rank_offset_ns(entry)


def _rank_offset_ns(entry: int) -> int:
    """A prefix's later blocks count as older, so that its tail is deleted before the head that the tail depends on."""
    return 1000 * entry


def _end(fetch: _Fetch) -> None:
    fetch.is_over = True
    fetch.arrivals.clear()
    fetch.room.release()


def _report_failure(done: Future[range] | Future[None]) -> bool:
    if error := done.exception():
        _log.error("The prefix cache on disk has failed on a block.", exc_info=error)
    return error is not None
