"""Who is next: which priority, and which caller within it."""

import math
from collections import Counter
from collections.abc import Collection

from tokenmill.types.caller import PRIORITIES, Caller, Priority

MIN_BATCH_SHARE = 0.1
# Batch work that has had its turn is this many tokens ahead of its share. So an interactive prompt nine times as long
# is computed without a break, and a batch request that has got a place does not lose it at once.
_BATCH_CREDIT_TOKENS = 128


class BatchShare:
    """Keeps batch work at its minimum share of something, such as tokens or seconds, if it could use that much."""

    def __init__(self, credit: float) -> None:
        self.is_due = False  # It is due from when it falls behind its share until it is ahead by `credit`.
        self._credit = credit
        self._debt = -credit

    @property
    def order(self) -> tuple[Priority, ...]:
        return PRIORITIES[::-1] if self.is_due else PRIORITIES

    def record(self, interactive: float, batch: float, *, is_held_back: bool) -> None:
        """Takes what each priority got of one step. `is_held_back` says that batch work could have used more."""
        earned = interactive * MIN_BATCH_SHARE / (1 - MIN_BATCH_SHARE) if is_held_back else 0
        # What it takes in its turn always counts, however long the step. What nobody else wanted is free.
        least = -math.inf if self.is_due else min(self._debt, -self._credit)
        self._debt = max(least, self._debt + earned - batch)
        self.is_due = self._debt > (-self._credit if self.is_due else 0)

    def forget(self) -> None:
        """No batch work is left, and that which comes later inherits nothing."""
        self.is_due, self._debt = False, -self._credit


class Shares:
    """Counts the tokens that one model has computed for each caller. The one that has had the fewest is next."""

    def __init__(self) -> None:
        self.batch = BatchShare(_BATCH_CREDIT_TOKENS)
        self._served = {priority: Counter[str]() for priority in PRIORITIES}
        self._in_step = Counter[Priority]()

    def served(self, caller: Caller) -> int:
        return self._served[caller.priority][caller.name]

    def start_waiting(self, caller: Caller, waiting: Collection[str]) -> None:
        """`waiting` names the callers of its priority that wait already.

        Only what was served while another waited counts. So nobody saves up by staying away, or pays later for having
        used an engine that nobody else wanted.
        """
        served = self._served[caller.priority]
        if waiting:
            served[caller.name] = max(served[caller.name], min(served[name] for name in waiting))
        else:
            served.clear()

    def charge(self, caller: Caller, tokens: int) -> None:
        self._served[caller.priority][caller.name] += tokens
        self._in_step[caller.priority] += tokens

    def end_step(self, *, has_batch_work: bool, is_batch_held_back: bool) -> None:
        if has_batch_work:
            self.batch.record(self._in_step["interactive"], self._in_step["batch"], is_held_back=is_batch_held_back)
        else:
            self.batch.forget()
        self._in_step.clear()
