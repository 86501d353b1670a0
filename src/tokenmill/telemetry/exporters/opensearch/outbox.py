"""Holds the documents on their way to OpenSearch. Each one ends up counted as indexed, rejected or dropped."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Fate = Literal["indexed", "rejected", "dropped"]

MAX_WAITING_BYTES = 16 * 2**20
MAX_BATCH_BYTES = 2**19


@dataclass(frozen=True, slots=True)
class Parcel:
    model_name: str
    entry: bytes


@dataclass(frozen=True)
class ShippingCounts:
    fates: Counter[tuple[str, Fate]]  # The key is a model's name and a fate.
    pending: Counter[str]  # This counts, by model name, the documents that wait or are being sent.


class Outbox:
    """Queues documents, up to a limit in bytes. Any thread may call it.

    When it is full the oldest documents are dropped, so that a cluster that comes back shows the present.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Parcel] = deque()
        self._waiting_bytes = 0
        self._counts = ShippingCounts(Counter(), Counter())

    def put(self, parcel: Parcel) -> None:
        with self._lock:
            self._counts.pending[parcel.model_name] += 1
            self._waiting.append(parcel)
            self._grow(len(parcel.entry))

    def take(self) -> list[Parcel]:
        """Removes and returns a batch of the oldest parcels. The caller must `settle` or `put_back` each of them."""
        batch: list[Parcel] = []
        with self._lock:
            leave_bytes = self._waiting_bytes - MAX_BATCH_BYTES
            while self._waiting and self._waiting_bytes > leave_bytes:
                batch.append(self._pop())
        return batch

    def put_back(self, parcels: Sequence[Parcel]) -> None:
        with self._lock:
            self._waiting.extendleft(reversed(parcels))
            self._grow(sum(len(parcel.entry) for parcel in parcels))

    def settle(self, parcel: Parcel, fate: Fate) -> None:
        with self._lock:
            self._count(parcel, fate)

    def counts(self) -> ShippingCounts:
        with self._lock:
            return ShippingCounts(self._counts.fates.copy(), self._counts.pending.copy())

    def _grow(self, num_bytes: int) -> None:
        self._waiting_bytes += num_bytes
        while self._waiting_bytes > MAX_WAITING_BYTES:
            self._count(self._pop(), "dropped")

    def _pop(self) -> Parcel:
        parcel = self._waiting.popleft()
        self._waiting_bytes -= len(parcel.entry)
        return parcel

    def _count(self, parcel: Parcel, fate: Fate) -> None:
        self._counts.pending[parcel.model_name] -= 1
        self._counts.fates[parcel.model_name, fate] += 1
