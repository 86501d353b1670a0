"""The order in which waiting sequences get a place."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

from tokenmill.scheduler.sequence import Sequence


class WaitingQueue:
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
    def num_groups(self) -> int:
        return len(self._groups)

    def has_group(self, group: object) -> bool:
        return group in self._groups

    def is_lead(self, sequence: Sequence) -> bool:
        return next(iter(self._groups[sequence.group])) is sequence

    def add(self, sequence: Sequence) -> None:
        self._groups.setdefault(sequence.group, OrderedDict())[sequence] = None
        self._line_of(sequence)[sequence] = None

    def take(self, sequence: Sequence) -> None:
        """It has got a place."""
        del self._line_of(sequence)[sequence]

    def put_back(self, sequence: Sequence) -> None:
        """It has lost its place, and is the first of its kind to get the next."""
        line = self._line_of(sequence)
        line[sequence] = None
        line.move_to_end(sequence, last=False)

    def forget(self, sequence: Sequence) -> None:
        """It has ended, whether it was waiting or running."""
        self._line_of(sequence).pop(sequence, None)
        group = self._groups[sequence.group]
        del group[sequence]
        if not group:
            del self._groups[sequence.group]
        elif (lead := next(iter(group))) in self._followers:
            self._leads[lead] = self._followers.pop(lead)

    def _line_of(self, sequence: Sequence) -> OrderedDict[Sequence, None]:
        return self._leads if self.is_lead(sequence) else self._followers
