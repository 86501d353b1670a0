"""Holds an SQLite store's vectors in memory and scans them whole.

The search is therefore exact, and each chunk takes the memory of its int8 vector and 12 more bytes.
"""

import sqlite3
import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill import _native
from tokenmill.rag.store.records import ChunkIds

_BATCH_ROWS = 1024
_MOST_REMOVED_SHARE = 0.25


@dataclass(frozen=True)
class Matrix:
    """Holds a snapshot of the vectors. A later change to the store never shows in it."""

    ids: ChunkIds  # The ids ascend.
    codes: NDArray[np.int8]  # Its shape is [rows, dimensions].
    scales: NDArray[np.float32]  # Each is 1 / the row's length, or NaN where its chunk was removed.

    def nearest(self, vector: bytes, scope: ChunkIds | None, count: int) -> list[int]:
        query = np.frombuffer(vector, np.int8).astype(np.int16)
        if scope is None:
            ids, scores = self.ids, _products(self.codes, query) * self.scales
        else:
            rows = np.searchsorted(self.ids, scope)
            # Each batch is copied, and is small enough to stay in the processor's cache.
            batches = np.split(rows, range(_BATCH_ROWS, len(rows), _BATCH_ROWS))
            products = np.concatenate([_products(self.codes.take(batch, axis=0), query) for batch in batches])
            ids, scores = scope, products * self.scales[rows]
        # NaN sorts last, so removed chunks are picked only if nothing else is left.
        best = np.argpartition(-scores, count)[:count] if count < len(ids) else np.arange(len(ids))
        nearest: list[int] = ids[best[~np.isnan(scores[best])]].tolist()
        return nearest


class Mirror:
    """Follows one collection's vectors, whichever process writes them.

    Only the holder of `lock` may use it, and never with an older snapshot than the one before.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._forget(last_removal=0)

    def catch_up(self, connection: sqlite3.Connection, chunk_range: tuple[int, int], num_chunks: int) -> Matrix:
        self._apply_removals(connection)
        last = int(self._ids[self._rows - 1]) if self._rows else chunk_range[0]
        sql = "SELECT chunk, codes FROM vectors WHERE chunk > ? AND chunk <= ? ORDER BY chunk"
        cursor = connection.execute(sql, (last, chunk_range[1]))
        while rows := cursor.fetchmany(_BATCH_ROWS):
            ids, vectors = zip(*rows, strict=True)
            codes = np.frombuffer(b"".join(vectors), np.int8).reshape(len(ids), -1)
            self._reserve(num_chunks + self._removed, codes.shape[1])
            self._append(ids, codes)
        return Matrix(self._ids[: self._rows], self._codes[: self._rows], self._scales[: self._rows])

    def _forget(self, last_removal: int) -> None:
        self._rows, self._removed, self._last_removal = 0, 0, last_removal
        self._ids: ChunkIds = np.empty(0, np.int64)
        self._codes: NDArray[np.int8] = np.empty((0, 0), np.int8)
        self._scales: NDArray[np.float32] = np.empty(0, np.float32)

    def _apply_removals(self, connection: sqlite3.Connection) -> None:
        sql = "SELECT id, first_chunk, last_chunk + 1 FROM removals WHERE id > ? ORDER BY id"
        removals = connection.execute(sql, (self._last_removal,)).fetchall()
        if not removals:
            return
        ranges = np.searchsorted(self._ids[: self._rows], np.array(removals)[:, 1:])
        self._removed += int(np.diff(ranges).sum())
        has_missed_some = removals[0][0] > self._last_removal + 1
        self._last_removal = removals[-1][0]
        if has_missed_some or self._removed > _MOST_REMOVED_SHARE * self._rows:
            self._forget(self._last_removal)
            return
        self._scales = self._scales.copy()  # Searches in progress still read the old array.
        for start, stop in ranges:
            self._scales[start:stop] = np.nan

    def _reserve(self, rows: int, dimensions: int) -> None:
        """Grows the arrays with room to spare, which is free because untouched pages take no memory."""
        if rows <= len(self._ids):
            return
        capacity, kept = rows + rows // 2, slice(self._rows)
        ids, scales = np.empty(capacity, np.int64), np.empty(capacity, np.float32)
        codes = np.empty((capacity, dimensions), np.int8)
        if self._rows:
            ids[kept], codes[kept], scales[kept] = self._ids[kept], self._codes[kept], self._scales[kept]
        self._ids, self._codes, self._scales = ids, codes, scales

    def _append(self, ids: tuple[int, ...], codes: NDArray[np.int8]) -> None:
        added = slice(self._rows, self._rows + len(ids))
        self._ids[added], self._codes[added] = ids, codes
        self._scales[added] = 1 / np.maximum(np.linalg.norm(codes.astype(np.float32), axis=1), 1)
        self._rows += len(ids)


def _products(codes: NDArray[np.int8], query: NDArray[np.int16]) -> NDArray[np.float32]:
    products = np.empty(len(codes), np.float32)
    _native.dot_rows(codes, query, products)
    return products
