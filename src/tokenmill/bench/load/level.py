"""Applies one level of load: a number of users who each wait for their answer, or arrivals that wait for none."""

import asyncio
import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from time import perf_counter, process_time

from tokenmill.bench.load.server import Server
from tokenmill.bench.results import ClientLoad, Record
from tokenmill.bench.workload.plan import Traffic
from tokenmill.bench.workload.prompt import Prompt
from tokenmill.bench.workload.users import User
from tokenmill.stats import summarize

LAG_INTERVAL_S = 0.01
# Without a pause, a refused user would retry in a tight loop, and the refusals would become the load.
PAUSE_AFTER_FAILURE_S = 0.1


@dataclass(frozen=True, kw_only=True)
class LevelPlan:
    """Sets the load, as users, a rate or a trace's speed, and its length, as a number of requests or a duration."""

    users: int | None = None
    rate_per_s: float | None = None
    speed: float | None = None
    requests: int | None = None
    duration_s: float | None = None
    poisson: bool = True
    max_in_flight: int | None = None


class LevelRun:
    def __init__(self, plan: LevelPlan, server: Server, traffic: Traffic, random: Random) -> None:
        self.plan = plan
        self.records: list[Record] = []  # A request's record is added when it has finished.
        self.in_flight = 0
        self._server, self._traffic, self._random = server, traffic, random
        self._origin = server.now()
        self._slots = asyncio.Semaphore(plan.max_in_flight) if plan.max_in_flight else contextlib.nullcontext()

    @property
    def elapsed_s(self) -> float:
        return self._server.now() - self._origin

    async def run(self) -> ClientLoad:
        """Returns once every request is over: those in flight when the time is up are waited for, not cut."""
        if self._server.simulated:
            await self._apply()
            return ClientLoad()
        lags_s: list[float] = []
        with _short_collections():
            cpu_start = process_time()
            watcher = asyncio.create_task(self._watch_lag(lags_s))
            try:
                await self._apply()
            finally:
                watcher.cancel()
        cpu_s = process_time() - cpu_start
        return ClientLoad(lag_s=summarize(lags_s), cpu_s=cpu_s, cpu_share=cpu_s / self.elapsed_s)

    async def _apply(self) -> None:
        self._origin = self._server.now()
        async with asyncio.TaskGroup() as tasks:
            await (self._start_users(tasks) if self.plan.users else self._start_arrivals(tasks))
        self.records.sort(key=lambda record: record.due_s)

    async def _start_users(self, tasks: asyncio.TaskGroup) -> None:
        for number in range(self.plan.users or 0):
            tasks.create_task(self._be_user(number, self._traffic.new_user()))
            # Yielding lets this user's request go out, or its time would include the setting up of all the others.
            await asyncio.sleep(0)

    async def _be_user(self, number: int, user: User) -> None:
        plan = self.plan
        # Each user gets a fixed number of requests, so that one who is refused at once cannot use up the others'.
        requests = len(range(number, plan.requests, plan.users or 1)) if plan.requests else None
        pause_s = user.first_pause_s if number else 0.0
        for sent in itertools.count():
            is_late = plan.duration_s and self.elapsed_s + pause_s >= plan.duration_s
            if sent == requests or (is_late and (sent or pause_s)):
                return
            if pause_s:
                await asyncio.sleep(pause_s)
            record = await self._send(user.next, user=number)
            pause_s = max(user.hear(record), PAUSE_AFTER_FAILURE_S if record.error else 0.0)

    async def _start_arrivals(self, tasks: asyncio.TaskGroup) -> None:
        for due_s, make_prompt in self._arrivals():
            await asyncio.sleep(due_s - self.elapsed_s)
            tasks.create_task(self._send(make_prompt, due_s=due_s))

    def _arrivals(self) -> Iterator[tuple[float, Callable[[], Prompt]]]:
        plan, replay = self.plan, self._traffic.replay
        if not plan.speed or not replay:
            yield from ((due_s, self._traffic.prompts.next) for due_s in arrival_times(plan, self._random))
            return
        for time_s, planned in itertools.islice(replay.one_pass(), plan.requests):
            if plan.duration_s and time_s / plan.speed >= plan.duration_s:
                return
            yield time_s / plan.speed, planned.build

    async def _send(
        self, make_prompt: Callable[[], Prompt], user: int | None = None, due_s: float | None = None
    ) -> Record:
        async with self._slots:
            self.in_flight += 1
            prompt = make_prompt()
            record = await self._server.send(prompt, self._origin, user=user, due_s=due_s)
            self.in_flight -= 1
        record.turn, record.trace_line = prompt.turn, prompt.trace_line
        if self.plan.speed and self._traffic.replay:
            self._traffic.replay.hear(record)
        self.records.append(record)
        return record

    async def _watch_lag(self, lags_s: list[float]) -> None:
        """Measures how late timers fire while a request is open, because a chunk's time stamp is late by as much."""
        while True:
            due, finished = perf_counter() + LAG_INTERVAL_S, len(self.records)
            await asyncio.sleep(LAG_INTERVAL_S)
            if self.in_flight or len(self.records) > finished:
                lags_s.append(max(0.0, perf_counter() - due))


def arrival_times(plan: LevelPlan, random: Random) -> Iterator[float]:
    """Yields the times at which requests are due.

    They depend on nothing but the plan, so that a slow server or a slow client cannot thin them out.
    """
    assert plan.rate_per_s
    due_s = 0.0
    for count in itertools.count(1):
        yield due_s
        due_s = due_s + random.expovariate(plan.rate_per_s) if plan.poisson else count / plan.rate_per_s
        if count == plan.requests or (plan.duration_s and due_s >= plan.duration_s):
            return


@contextlib.contextmanager
def _short_collections() -> Iterator[None]:
    """Hides existing objects from the garbage collector, whose pass over them would stall every stream at once."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
