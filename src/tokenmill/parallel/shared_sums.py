"""Sums among CPU workers, through memory that they share.

A partition by tensor sums twice in every layer. Over gloo each sum costs about a millisecond of system calls, and
several when its network thread interrupts a send on the same core and then spins on that send's lock.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from tokenmill import _native

_MEMORY_FOLDER = "/dev/shm"  # elsewhere, the pages would be written to a disk
_COUNTER_BYTES = 128  # in cache lines of its own
_SLOT_FLOATS = 1 << 17  # larger sums go in pieces
_SLOTS = 2  # for each rank: one may be written while a slower rank still reads the other


@contextmanager
def meeting_place(group_size: int) -> Iterator[str]:
    """The path that every rank must open before this ends. From then on it has no name, so nothing stays behind."""
    folder = _MEMORY_FOLDER if os.access(_MEMORY_FOLDER, os.W_OK) else None
    with tempfile.NamedTemporaryFile(prefix="tokenmill-sums-", dir=folder) as file:
        file.write(
            bytes(_COUNTER_BYTES + 4 * _SLOTS * group_size * _SLOT_FLOATS)
        )  # now, or a full disk would be a crash
        file.flush()
        yield file.name


class SharedSums:
    """One rank's end."""

    def __init__(self, path: str, rank: int, group_size: int) -> None:
        memory = np.asarray(np.memmap(path, mode="r+"))
        self._arrivals = memory[:8].view(np.uint64)
        self._slots = memory[_COUNTER_BYTES:].view(np.float32).reshape(_SLOTS, group_size, _SLOT_FLOATS)
        self._rank, self._group_size, self._turn = rank, group_size, 0

    def add_up(self, rows: NDArray[np.float32], total: NDArray[np.float32]) -> None:
        """In the order of the ranks, so all get the same bits. `total` may be `rows`."""
        step = _SLOT_FLOATS // rows.shape[1]
        for start in range(0, len(rows), step):
            own, out = rows[start : start + step], total[start : start + step]
            self._turn = (self._turn + 1) % _SLOTS
            terms = self._slots[self._turn, :, : own.size].reshape(self._group_size, *own.shape)
            terms[self._rank] = own
            _native.meet(self._arrivals, self._group_size)
            np.add(terms[0], terms[1], out=out)
            for term in terms[2:]:
                out += term
