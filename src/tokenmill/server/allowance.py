"""Counts what one HTTP request uses, and keeps its key's meter informed."""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from starlette.requests import Request as RawRequest

from tokenmill.llm.base_request import BaseRequest
from tokenmill.server.access import require_key
from tokenmill.server.failures import rate_limited
from tokenmill.server.rate_limits import Meter
from tokenmill.types.usage import Usage

SETTLE_EVERY_S = 0.5


def usage_of(requests: Iterable[BaseRequest]) -> Usage:
    """Adds up the requests that serve one HTTP request. A choice that never left the queue has used nothing."""
    total = Usage(requests=1)
    for request in requests:
        for number, choice in list(request.choices.items()):
            if choice.timeline.scheduled is not None:
                total = total.plus(Usage(output_tokens=len(choice.timeline.tokens), engine_s=choice.engine_s))
                if number % request.n == 0:
                    total = total.plus(Usage(prompt_tokens=choice.prompt_tokens, cached_tokens=choice.cached_tokens))
    return total


def meter_of(raw: RawRequest) -> Meter | None:
    """Gives None if the request's key has no limits. A replica's tunnel supplies a meter that asks the gateway."""
    key = require_key(raw)
    if not key.has_limits:
        return None
    meter: Meter = getattr(raw.state, "meter", None) or raw.app.state.traffic.rate_limiter.meter(key)
    return meter


class Allowance:
    """Without a meter, as for a key that has no limits, it admits everything and costs nothing."""

    def __init__(self, meter: Meter | None = None, requests: Callable[[], Iterable[BaseRequest]] = list) -> None:
        self.headers: Mapping[str, str] = {}  # The reply carries these.
        self._meter = meter
        self._requests = requests
        self._admitted_tokens = 0
        self._timer: asyncio.TimerHandle | None = None

    async def admit(self, more_tokens: int | None = None) -> None:
        """Raises a 429 unless the request, and this many tokens beyond what it has used, fit the key's limits."""
        if not self._meter:
            return
        tokens = None if more_tokens is None else self._used_tokens() + more_tokens
        admission = await self._meter.admit(tokens)
        self.headers = admission.headers
        if admission.refusal:
            raise rate_limited(admission.refusal, admission.headers)
        if tokens is not None:
            self._admitted_tokens = tokens
            self._timer = self._timer or self._settle_soon()

    def close(self) -> None:
        """Call it before the reply's end is sent, so that the client's next request already meets the new count."""
        if self._meter and self._timer:
            self._timer.cancel()
            self._meter.settle(self._used_tokens())
        self._meter, self._timer, self._requests = None, None, list

    def _settle_soon(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(SETTLE_EVERY_S, self._settle_so_far)

    def _settle_so_far(self) -> None:
        """Without this, a key could start any number of long answers before the first of them counted."""
        assert self._meter
        self._meter.settle(max(self._admitted_tokens, self._used_tokens()))
        self._timer = self._settle_soon()

    def _used_tokens(self) -> int:
        usage = usage_of(self._requests())
        return usage.prompt_tokens + usage.output_tokens
