"""The order in which waiting sequences get a place."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter

from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.shares import Shares
from tokenmill.types.caller import PRIORITIES, Priority


class WaitingQueue:
    """Serves one priority before the other, and within a priority the caller that has had the fewest tokens."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        # A caller has a queue as long as it has any sequence, running or not.
        self._queues: dict[Priority, dict[str, _CallerQueue]] = {priority: {} for priority in PRIORITIES}

    def __len__(self) -> int:
        return sum(map(self.count, PRIORITIES))

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(map(self.in_order, self._shares.batch.order))

    def count(self, priority: Priority) -> int:
        return sum(map(len, self._queues[priority].values()))

    def has_work(self, priority: Priority) -> bool:
        """Tells whether any sequence of this priority waits or runs."""
        return bool(self._queues[priority])

    def in_order(self, priority: Priority) -> Iterator[Sequence]:
        turns = heapq.merge(*map(self._turns, self._queues[priority].values()), key=itemgetter(0))
        return map(itemgetter(1), turns)

    def add(self, sequence: Sequence) -> None:
        self._queues[sequence.caller.priority].setdefault(sequence.caller.name, _CallerQueue())
        self._join(sequence).add(sequence)

    def take(self, sequence: Sequence) -> None:
        """It has got a place."""
        self._queue_of(sequence).take(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """It has lost its place, and is the first of its kind among its caller's to get the next."""
        self._join(sequence).put_back(sequence)

    def forget(self, sequence: Sequence) -> None:
        """It has ended, whether it was waiting or running."""
        queue = self._queue_of(sequence)
        queue.forget(sequence)
        if not queue.has_groups:
            del self._queues[sequence.caller.priority][sequence.caller.name]

    def _queue_of(self, sequence: Sequence) -> "_CallerQueue":
        return self._queues[sequence.caller.priority][sequence.caller.name]

    def _join(self, sequence: Sequence) -> "_CallerQueue":
        queue, caller = self._queue_of(sequence), sequence.caller
        if not len(queue):
            waiting = [name for name, other in self._queues[caller.priority].items() if len(other)]
            self._shares.start_waiting(caller, waiting)
        return queue

    def _turns(self, queue: "_CallerQueue") -> Iterator[tuple[int, Sequence]]:
        """Gives each sequence with the tokens that its caller will have had by then, so that none takes every place."""
        ahead = 0
        for sequence in queue:
            yield self._shares.served(sequence.caller) + ahead, sequence
            ahead += sequence.pending + len(sequence.source)


class _CallerQueue:
    """Serves in order of arrival, except that each group's lead goes before every group's further sequences.

    A group is the choices and prompts of one request. Its lead is its oldest sequence, running or not, so every request
    always has one, and cannot starve.
    """

    def __init__(self) -> None:
        self._groups: dict[object, OrderedDict[Sequence, None]] = {}
        self._leads: OrderedDict[Sequence, None] = OrderedDict()
        self._followers: OrderedDict[Sequence, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._leads) + len(self._followers)

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self._leads, self._followers)

    @property
    def has_groups(self) -> bool:
        return bool(self._groups)

    def add(self, sequence: Sequence) -> None:
        sequence.is_lead = sequence.group not in self._groups
        self._groups.setdefault(sequence.group, OrderedDict())[sequence] = None
        self._line_of(sequence)[sequence] = None

    def take(self, sequence: Sequence) -> None:
        del self._line_of(sequence)[sequence]

    def put_back(self, sequence: Sequence) -> None:
        line = self._line_of(sequence)
        line[sequence] = None
        line.move_to_end(sequence, last=False)

    def forget(self, sequence: Sequence) -> None:
        self._line_of(sequence).pop(sequence, None)
        group = self._groups[sequence.group]
        del group[sequence]
        if not group:
            del self._groups[sequence.group]
            return
        lead = next(iter(group))
        lead.is_lead = True
        if lead in self._followers:
            self._leads[lead] = self._followers.pop(lead)

    def _line_of(self, sequence: Sequence) -> OrderedDict[Sequence, None]:
        return self._leads if sequence.is_lead else self._followers
