"""Holds each key to its requests and tokens per minute. Only the event loop may call this.

The minute is a sliding window, so a limit holds over any 60 seconds. A request's prompt counts when it is admitted, and
its answer while it is written. A running request is never cut short, so answers may overdraw the limit.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from tokenmill.server.keys import Key
from tokenmill.types.timeline import now
from tokenmill.wording import counted

WINDOW_S = 60.0


@dataclass(frozen=True)
class Admission:
    headers: Mapping[str, str]  # The reply carries these, whether the request may go on or not.
    refusal: str | None = None  # This says which limit is reached.


class Meter(Protocol):
    """Counts one request against its key's limits. A replica's meter asks the gateway's, which is why it may wait."""

    async def admit(self, tokens: int | None = None) -> Admission:
        """Counts the request, unless that is done, and `tokens` as all that it has needed so far, if they fit."""

    def settle(self, tokens: int) -> None:
        """Says how many tokens the request has really used so far, whether they fit or not."""


@dataclass(slots=True)
class _Charge:
    expires: float
    amount: int


class _Window:
    """Holds what one key has used of one thing in the last minute."""

    def __init__(self) -> None:
        self._charges: deque[_Charge] = deque()
        self._total = 0

    def used(self) -> int:
        time = now()
        while self._charges and self._charges[0].expires <= time:
            expired = self._charges.popleft()
            self._total -= expired.amount
            expired.amount = 0
        return self._total

    def add(self, amount: int) -> _Charge:
        self._charges.append(charge := _Charge(now() + WINDOW_S, amount))
        self._total += amount
        return charge

    def refund(self, charge: _Charge, amount: int) -> None:
        amount = min(amount, charge.amount)
        charge.amount -= amount
        self._total -= amount

    def wait_s(self, amount: int, limit: int | None) -> float:
        """Gives the time until `amount` more would fit, if nothing else were added."""
        if limit is None or (excess := self.used() + amount - limit) <= 0:
            return 0.0
        for charge in self._charges:
            excess -= charge.amount
            if excess <= 0:
                return max(charge.expires - now(), 0.001)
        return WINDOW_S

    def headers(self, unit: str, limit: int | None) -> dict[str, str]:
        """Gives OpenAI's headers. The reset is the time until the whole limit is free again."""
        if limit is None:
            return {}
        used = self.used()
        reset_s = max(0.0, self._charges[-1].expires - now()) if used else 0.0
        return {
            f"x-ratelimit-limit-{unit}": str(limit),
            f"x-ratelimit-remaining-{unit}": str(max(0, limit - used)),
            f"x-ratelimit-reset-{unit}": f"{round(reset_s, 3):g}s",
        }


class RateLimiter:
    """The windows go by a key's name, so they outlast a reload and a change of its secret."""

    def __init__(self) -> None:
        self._windows: defaultdict[str, tuple[_Window, _Window]] = defaultdict(lambda: (_Window(), _Window()))

    def meter(self, key: Key) -> Meter:
        return _LocalMeter(key, *self._windows[key.name])


class _LocalMeter:
    def __init__(self, key: Key, requests: _Window, tokens: _Window) -> None:
        self._key = key
        self._requests = requests
        self._tokens = tokens
        self._is_counted = False
        self._settled_tokens = 0
        self._last_charge: _Charge | None = None

    async def admit(self, tokens: int | None = None) -> Admission:
        key = self._key
        if not self._is_counted:
            if wait_s := self._requests.wait_s(1, key.requests_per_minute):
                return self._refuse(wait_s, f"may send {counted(key.requests_per_minute or 0, 'request')} a minute")
            self._is_counted = True
            if key.requests_per_minute:
                self._requests.add(1)
        if tokens is not None and (limit := key.tokens_per_minute):
            needed, rule = tokens - self._settled_tokens, f"may use {counted(limit, 'token')} a minute"
            if needed > limit:
                refusal = f"The key {key.name!r} {rule}, and this prompt alone has {needed:,}. Send a shorter one."
                # OpenAI's and Anthropic's clients read the last header, and then do not try again in vain.
                return Admission(self._headers(WINDOW_S) | {"x-should-retry": "false"}, refusal)
            if wait_s := self._tokens.wait_s(needed, limit):
                # This attempt has counted as a request, which the next may have to wait for too.
                wait_s = max(wait_s, self._requests.wait_s(1, key.requests_per_minute))
                return self._refuse(wait_s, f"{rule}, has used {self._tokens.used():,}, and needs {needed:,} more")
            self.settle(tokens)
        return Admission(self._headers())

    def settle(self, tokens: int) -> None:
        more, self._settled_tokens = tokens - self._settled_tokens, tokens
        if more > 0 and self._key.tokens_per_minute:
            self._last_charge = self._tokens.add(more)
        elif more < 0 and self._last_charge:  # The prompt was admitted, but the engine never read it.
            self._tokens.refund(self._last_charge, -more)

    def _refuse(self, wait_s: float, reason: str) -> Admission:
        message = f"The key {self._key.name!r} {reason}. Try again in {math.ceil(wait_s)} s."
        return Admission(self._headers(wait_s), message)

    def _headers(self, wait_s: float | None = None) -> dict[str, str]:
        headers = self._requests.headers("requests", self._key.requests_per_minute)
        headers |= self._tokens.headers("tokens", self._key.tokens_per_minute)
        return headers | ({"retry-after": str(math.ceil(wait_s))} if wait_s else {})
