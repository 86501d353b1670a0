"""When each thing happened to one request. Replies, logs, metrics and the dashboard are all views of this."""

import time
from dataclasses import dataclass, field
from itertools import pairwise

STAGES = (
    "receive", "load", "validation", "queue", "image_encoding", "prefill", "decode", "post_processing", "transmit",
)  # fmt: skip

now = time.perf_counter


@dataclass(slots=True)
class Timeline:
    """Stamps are readings of `now()`; None means that the request never got there."""

    started: float = field(default_factory=now)  # The request's head has arrived.
    started_unix: float = field(default_factory=time.time)
    received: float | None = None  # Its body is in memory.
    loaded: float | None = None  # Its wait for a model to load is over. Most requests have no such wait.
    queued: float | None = None  # It has been parsed, tokenised and validated, and the engine has accepted it.
    scheduled: float | None = None  # It has its first place in a step.
    # It waited this long for the vision tower before its first token. With several images that alternates with prefill,
    # so there is no stamp between the two.
    image_encoding_s: float = 0.0
    tokens: list[float] = field(default_factory=list)  # Each generated token gets a stamp.
    post_processed: float | None = None  # The last piece of the reply is built.
    sent: float | None = None  # The request is over, whether it succeeded or not.

    def stages(self) -> dict[str, float]:
        """Gives the seconds of each stage, which add up to `end_to_end_s`. A request cut short ends where it was."""
        first, last = (self.tokens[0], self.tokens[-1]) if self.tokens else (None, None)
        end = self._end()
        loaded = self.loaded or self.received
        encoded = None if self.scheduled is None else self.scheduled + self.image_encoding_s
        arrival = (self.started, self.received, loaded)
        stamps = [*arrival, self.queued, self.scheduled, encoded, first, last, self.post_processed]
        # Walk backwards, so that a stage with no closing stamp runs on to the next stamp that exists.
        bounds = [end]
        for stamp in reversed(stamps):
            bounds.append(bounds[-1] if stamp is None else min(stamp, bounds[-1]))
        return {name: stop - start for name, (start, stop) in zip(STAGES, pairwise(reversed(bounds)), strict=True)}

    @property
    def end_to_end_s(self) -> float:
        return self._end() - self.started

    @property
    def ttft_s(self) -> float | None:
        return self.tokens[0] - self.started if self.tokens else None

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.tokens)]

    def _end(self) -> float:
        """Gives the latest stamp so far, which lets a reply report its own timings before it is sent."""
        arrival = (self.started, self.received, self.loaded)
        stamps = (*arrival, self.queued, self.scheduled, *self.tokens[-1:], self.post_processed)
        return self.sent if self.sent is not None else max(stamp for stamp in stamps if stamp is not None)
