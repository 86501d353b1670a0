"""Keeps what was made of the latest images."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")
Key = tuple[bytes, bytes]  # This is a caller's cache salt and an image's key, so no caller can time another's images.


class RecentImages(Generic[T]):
    """The least recently used goes first, once all take more than `max_bytes`. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Key, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()
        self.used_bytes = 0

    def get(self, key: Key) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Key, value: T, num_bytes: int) -> None:
        with self._lock:
            if key not in self._entries and num_bytes <= self._max_bytes:
                self._entries[key] = value, num_bytes
                self.used_bytes += num_bytes
            while self.used_bytes > self._max_bytes:
                self.used_bytes -= self._entries.popitem(last=False)[1][1]
