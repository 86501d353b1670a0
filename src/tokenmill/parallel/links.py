"""How rows travel between the shards of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.graph import Rows


class Link(ABC):
    """One rank's end. Between two ranks, rows arrive in the order in which they were sent."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    @abstractmethod
    def send(self, rows: Rows, peer: int) -> None:
        """Takes a copy, and does not wait for the peer."""

    @abstractmethod
    def receive(self, like: Rows, peer: int) -> Rows:
        """New rows, of the shape of `like` and in the same kind of memory."""

    def add_up(self, rows: Rows, total: Rows, ranks: Sequence[int]) -> None:
        """Every rank adds in the same order, whatever the batch, so all get the same bits. `total` may be `rows`."""
        for peer in ranks:
            if peer != self.rank:
                self.send(rows, peer)
        first, *others = (rows if peer == self.rank else self.receive(rows, peer) for peer in ranks)
        total[...] = sum(others, first)


class Mailboxes:
    """What the threads of one process share."""

    def __init__(self, ranks: int) -> None:
        self.queues: dict[tuple[int, int], SimpleQueue[NDArray[np.float32] | Exception]] = {
            (sender, receiver): SimpleQueue() for sender in range(ranks) for receiver in range(ranks)
        }
        self.fault: Exception | None = None

    def abandon(self, fault: Exception) -> None:
        """Whoever waits for rows, now or later, gets this error."""
        self.fault = self.fault or fault
        for queue in self.queues.values():
            queue.put(self.fault)


class ThreadLink(Link):
    def __init__(self, rank: int, mailboxes: Mailboxes) -> None:
        super().__init__(rank)
        self._mailboxes = mailboxes

    def send(self, rows: Rows, peer: int) -> None:
        on_host = rows if isinstance(rows, np.ndarray) else rows.cpu().numpy()
        self._mailboxes.queues[self.rank, peer].put(on_host.copy())

    def receive(self, like: Rows, peer: int) -> Rows:
        rows = self._mailboxes.fault or self._mailboxes.queues[peer, self.rank].get()
        if isinstance(rows, Exception):
            raise rows
        return rows if isinstance(like, np.ndarray) else like.new_tensor(rows)
