"""How any request is handed to the engine, waited for and cancelled. There is no other way in."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from tokenmill.engine.base import Work
from tokenmill.errors import AbortedError, OverloadedError, RequestError
from tokenmill.llm.events import Event
from tokenmill.types.caller import ANYONE, Caller
from tokenmill.types.request import FinishReason, Output, Progress
from tokenmill.types.timeline import Timeline

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

Arrival = tuple[int, Output]  # It holds the number of a choice, and what the engine has just produced for it.

_CHECK_EVERY_S = 0.1


class BaseRequest(ABC):
    """A request has one or more choices, each of which is one piece of work for the engine.

    A thread that may block only loops over `events()`. An event loop does the same in its own way: it calls `submit`
    with its own inbox, and passes whatever arrives there through `accept` and `read` until `is_over`.

    The engine gets at most `max_in_engine` choices at a time, so that a long list neither fills the queue nor starves
    other requests. With `n` choices for each prompt, the others wait for the first token of the first, by when they
    find the prompt in the prefix cache.
    """

    def __init__(self, model: "ServedModel", num_prompts: int = 1, n: int = 1) -> None:
        self.model = model
        self.n = n
        self.num_choices = num_prompts * n
        self.max_in_engine = model.settings.max_concurrent
        self.caller: Caller = ANYONE  # A server sets it from the request's key.
        self.client: Hashable = None  # A server sets it, since all its clients without a named key are one caller.
        self.asks_for_batch = False  # A server sets it if the request itself asks for a lower priority.
        self.timeline = Timeline()
        self.timeline.received = self.timeline.started  # Only a request over HTTP takes time to arrive.
        self.choices: dict[int, Progress] = {}  # It holds the choices that the engine has accepted so far.
        self.is_cancelled = False
        self.is_over = False
        self.is_complete = False  # It is complete once every choice has come to its proper end.
        self.finish_reason: FinishReason = "abort"  # This stands if the request is given up before it is over.
        self._ready = deque(range(0, self.num_choices, n))
        self._without_token = set(self._ready)
        self._running: dict[int, Work] = {}
        self._last = 0
        self._error: RequestError | None = None
        self._arrivals: SimpleQueue[Arrival] = SimpleQueue()
        self._deliver: Callable[[Arrival], None] = self._arrivals.put

    @abstractmethod
    def prepare(self) -> None:
        """Does the slow part of submitting, so that an event loop can leave it to a thread. It is done only once."""

    @property
    @abstractmethod
    def num_prompt_tokens(self) -> int:
        """Counts each prompt once, however many choices it has. The request must have been prepared."""

    @abstractmethod
    def read(self, arrivals: Sequence[Arrival]) -> list[Event]:
        """Turns accepted arrivals into events. Any thread may call it, but in the order of arrival."""

    @abstractmethod
    def _new_choice(self, choice: int, on_output: Callable[[Output], None], timeline: Timeline) -> Work: ...

    def submit(self, deliver: Callable[[Arrival], None] | None = None) -> None:
        """Hands the request to the engine, unless that is done. Raises a RequestError if it is refused.

        `deliver` gets the arrivals in place of `events`. It runs on the engine thread, so it must not block.
        """
        if not self.choices:
            self.prepare()
            self._deliver = deliver or self._deliver
            self._submit_ready()

    def events(self, check_wanted: Callable[[], None] | None = None) -> Generator[Event, None, None]:
        """Submits the request unless that is done, and gives its events as they come. Raises if it fails.

        The request is cancelled if the caller stops reading, on Ctrl-C, or if `check_wanted` raises.
        """
        try:
            self.submit()
            while not self.is_over:
                yield from self.read(self.accept([self._next_arrival(check_wanted)]))
            self.raise_if_failed()
        finally:
            self.cancel()

    def accept(self, arrivals: list[Arrival]) -> list[Arrival]:
        """Notes which choices have ended, and submits the next. Gives back the arrivals that precede any failure."""
        for position, (choice, output) in enumerate(arrivals):
            if output.finish_reason in ("abort", "error"):
                del self._running[choice]
                self._end(choice, output)
                return arrivals[:position]
            if choice in self._without_token:
                self._without_token.remove(choice)
                self._ready.extendleft(reversed(range(choice + 1, choice + self.n)))
            if output.finish_reason:
                del self._running[choice]
        if self._ready and not self.is_cancelled:
            self._submit_ready()
        if not self._running:
            choice, output = arrivals[-1]
            self._end(choice, Output(finish_reason="abort") if self._ready else output)
        return arrivals

    def cancel(self) -> None:
        """Ends whatever still runs. It does no harm to a request that is over."""
        self.is_cancelled = True
        for work in self._running.values():
            self.model.cancel(work)
        if self.choices and not self.is_complete:
            self._follow_timeline_of(self.choices[0])

    def raise_if_cancelled(self) -> None:
        """Lets slow work on behalf of this request, in any thread, stop when nobody waits for it."""
        if self.is_cancelled:
            raise AbortedError

    def raise_if_failed(self) -> None:
        if self.is_over and not self.is_complete:
            raise self._error or AbortedError

    @property
    def scheduled_as(self) -> Caller:
        """Gives the caller with the priority that holds for this request, which may be lower than its key's."""
        return replace(self.caller, priority="batch") if self.asks_for_batch else self.caller

    @property
    def author(self) -> Hashable:
        """What one author has sent may be compared with its later prompts and drafted from, but nobody else's."""
        return self.caller, self.client

    @property
    def last_choice(self) -> Progress:
        """Gives the choice that ended last, whose timings stand for the whole request."""
        return self.choices[self._last]

    def _end(self, choice: int, output: Output) -> None:
        """Takes the end of the last choice, or the failure of any."""
        assert output.finish_reason
        self._last, self._error, self.finish_reason = choice, output.error, output.finish_reason
        self.is_over = True
        self.is_complete = output.finish_reason in ("stop", "length")
        self._follow_timeline_of(self.last_choice)

    def _submit_ready(self) -> None:
        while self._ready and len(self._running) < self.max_in_engine:
            choice = self._ready[0]
            work = self._new_choice(choice, partial(_hand_over, self._deliver, choice), self._new_timeline())
            try:
                self.model.submit(work)
            except OverloadedError:
                if self._running:
                    return  # One of our own choices will make room when it ends.
                raise
            self._running[choice] = work
            self.choices[choice] = work.progress
            self._ready.popleft()

    def _new_timeline(self) -> Timeline:
        """A sole choice stamps the request's own timeline. Several get a copy each."""
        return self.timeline if self.num_choices == 1 else replace(self.timeline, tokens=[])

    def _follow_timeline_of(self, choice: Progress) -> None:
        if choice.timeline is not self.timeline:
            self.timeline.queued = self.choices[0].timeline.queued
            self.timeline.scheduled, self.timeline.tokens = choice.timeline.scheduled, choice.timeline.tokens
            # Only the first choice waits for the images, which would otherwise look like time in the queue.
            if (first := self.choices[0].timeline).image_encoding_s:
                self.timeline.scheduled, self.timeline.image_encoding_s = first.scheduled, first.image_encoding_s

    def _next_arrival(self, check_wanted: Callable[[], None] | None) -> Arrival:
        while check_wanted:
            check_wanted()
            with suppress(Empty):
                return self._arrivals.get(timeout=_CHECK_EVERY_S)
        return self._arrivals.get()


def _hand_over(deliver: Callable[[Arrival], None], choice: int, output: Output) -> None:
    deliver((choice, output))
