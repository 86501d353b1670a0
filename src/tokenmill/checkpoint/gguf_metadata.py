"""The values in a GGUF header."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenmill.checkpoint.files import MAX_HEADER_BYTES, ReadableFile, damaged

_STRING, _ARRAY = 8, 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_NESTING = 8
_MAX_ITEMS = 1 << 22  # the largest vocabularies have about half a million merges
_WINDOW_BYTES = 1 << 16
_LEAST_READ_BYTES = 1 << 20
_SINGLE_STEPS = 128  # between two windows, so that a file of strings that are not short is not slow either
_length_at = struct.Struct("<Q").unpack_from


@dataclass(frozen=True)
class StringArray:
    """Strings as the file has them, decoded while iterating. As a list, a vocabulary would take ten times the room."""

    length: int
    data: bytes = field(repr=False)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[str]:
        data, end = self.data, 0
        for _ in range(self.length):
            start = end + 8
            end = start + _length_at(data, end)[0]
            yield data[start:end].decode("utf-8", "replace")


def _short_strings(window: bytes, most: int) -> tuple[int, int]:
    """The number and the bytes of the strings of 1 to 255 bytes with which `window` begins.

    Stepping through a vocabulary in Python would take most of the time to open a file. So every place that looks like
    such a length is found at once, and the places count for as long as each leads exactly to the next.
    """
    lengths = np.ndarray(max(len(window) - 7, 0), "<u8", window, strides=(1,))
    starts = np.flatnonzero(lengths - np.uint64(1) < 255)[:most]
    ends = np.concatenate([[0], starts + 8 + lengths[starts].astype(np.int64)])
    breaks = np.flatnonzero(starts != ends[:-1])
    count = int(breaks[0]) if len(breaks) else len(starts)
    return count, int(ends[count])


class HeaderReader:
    """Reads values one after the other, and trusts no count or length that it finds."""

    def __init__(self, file: ReadableFile, start: mmap.mmap | bytes) -> None:
        self._file = file
        self._data = start  # grows as needed, since nothing says how long a header is
        self.position = 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > len(self._data):
            self._read_to(self.position)
        return self._data[self.position - count : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str) -> int:
        count = self.integer(8)
        if count > min(_MAX_ITEMS, self._file.size):
            raise damaged(self._file.path, f"its header claims {count:,} {what}")
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode("utf-8", "replace")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == _STRING:
            return self.string()
        return self._array(depth=1) if kind == _ARRAY else self._numbers(kind, 1)[0]

    def _array(self, depth: int) -> Any:
        if depth > _MAX_NESTING:
            raise damaged(self._file.path, f"its header nests arrays more than {_MAX_NESTING} deep")
        kind, count = self.integer(4), self.count("items in an array")
        if kind == _STRING:
            return self._strings(count)
        return [self._array(depth + 1) for _ in range(count)] if kind == _ARRAY else self._numbers(kind, count)

    def _numbers(self, kind: int, count: int) -> Any:
        if kind not in _NUMBER_CODES:
            raise damaged(self._file.path, f"its header has a value of the unknown type {kind}")
        dtype = np.dtype("<" + _NUMBER_CODES[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def _strings(self, count: int) -> StringArray:
        end, left = self.position, count
        while left:
            steps = min(left, _SINGLE_STEPS)
            for _ in range(steps):
                if end + 8 > len(self._data):
                    self._read_to(end + 8)
                end += 8 + _length_at(self._data, end)[0]
            left -= steps
            if left:
                skipped, size = _short_strings(self._data[end : end + _WINDOW_BYTES], left)
                left, end = left - skipped, end + size
        return StringArray(count, self.take(end - self.position))

    def _read_to(self, stop: int) -> None:
        """Reads ahead by as much as it has, so that a long header takes few reads, or few requests to the hub."""
        self._file.require(stop, "its header")
        if stop > MAX_HEADER_BYTES:
            raise damaged(self._file.path, f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        have = len(self._data)
        stop = min(max(stop, 2 * have, _LEAST_READ_BYTES), self._file.size, MAX_HEADER_BYTES)
        self._data = self._data[:] + self._file.read(have, stop - have)
