"""Which requests a model's queue takes, and which it refuses as full."""

from collections import Counter
from collections.abc import Hashable

from tokenmill.types.caller import PRIORITIES, Caller


class Admission:
    """Each priority has `capacity` places of its own, running or waiting. A group is the choices of one request."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._choices = Counter[Hashable]()  # These are counted by group.
        self._requests = {priority: Counter[str]() for priority in PRIORITIES}  # These are counted by caller.
        self._totals = Counter[str]()  # These are the choices of each priority.

    def has_room(self, caller: Caller, group: Hashable) -> bool:
        """Neither the further choices of other requests nor another caller's flood keeps a new request out.

        A caller may always fill an equal part of the queue. So with n callers it holds at most 1 + 1/2 + ... + 1/n
        times its capacity.
        """
        if group in self._choices:
            return self._totals[caller.priority] < self._capacity
        requests = self._requests[caller.priority]
        equal_part = self._capacity // (len(requests) + (caller.name not in requests))
        return requests.total() < self._capacity or requests[caller.name] < equal_part

    def add(self, caller: Caller, group: Hashable) -> None:
        self._requests[caller.priority][caller.name] += group not in self._choices
        self._choices[group] += 1
        self._totals[caller.priority] += 1

    def remove(self, caller: Caller, group: Hashable) -> None:
        self._totals[caller.priority] -= 1
        self._choices[group] -= 1
        if not self._choices[group]:
            del self._choices[group]
            self._requests[caller.priority] -= Counter([caller.name])  # This drops a caller that has none left.

    @property
    def has_interactive(self) -> bool:
        return self._totals["interactive"] > 0
