"""Runs a whole load test: it prepares, warms up, and then applies one level after another."""

import math
import secrets
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from random import Random
from typing import Protocol

from tokenmill.bench.analysis.answer import answer
from tokenmill.bench.analysis.checks import level_warnings
from tokenmill.bench.analysis.figures import measure_level
from tokenmill.bench.analysis.objective import Objective
from tokenmill.bench.load.http_server import HttpServer
from tokenmill.bench.load.level import LevelPlan, LevelRun
from tokenmill.bench.load.search import next_in_search, next_in_sweep, next_speed
from tokenmill.bench.load.server import Server
from tokenmill.bench.results import Level, Notice, Results
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.plan import Traffic

MIN_REQUESTS = 8
MIN_WAVES = 2
ARRIVALS_S = 20  # By default a rate is applied for this long, which is enough for a backlog to show.


class Observer(Protocol):
    def prepared(self, results: Results) -> None: ...

    def level_started(self, run: LevelRun) -> None: ...

    def level_ended(self, level: Level) -> None: ...


class LoadTest:
    """`results` holds the finished levels at every moment, so an interruption loses only the one under way."""

    def __init__(
        self, settings: BenchSettings, observer: Observer, save: Callable[[Results], None], server: Server | None = None
    ) -> None:
        """Without a `server`, it tests the one at the settings' URL."""
        self.results: Results | None = None
        self._settings, self._observer, self._save = settings, observer, save
        self._objective = Objective.parse(settings.slo) if settings.slo is not None else None
        self._server = server or HttpServer(settings)
        # Each run gets a new seed, so that a second run does not find its prompts in the server's cache.
        self._seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        self._arrivals = Random(f"{self._seed} arrivals")

    async def run(self) -> None:
        settings = self._settings
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        with closing(self._server) as server:
            prepared = await server.prepare(settings, self._seed)
            traffic = prepared.traffic
            results = self.results = Results(
                prediction=prepared.prediction,
                tokenmill_version=settings.tokenmill_version,
                started=started,
                seed=self._seed,
                server=prepared.server,
                workload=traffic.workload,
                warnings=[*prepared.warnings, *traffic.warnings],
            )
            self._observer.prepared(results)
            for _ in range(settings.warm_up):
                await server.send(traffic.prompts.next())
            ran: list[Level] = []
            while isinstance(step := self._next_step(ran, traffic), LevelPlan):
                ran.append(await self._run_level(step, traffic, results))
                results.levels = sorted(ran, key=lambda level: level.load)
                results.answer = answer(self._objective, results) if self._objective else None
                self._save(results)
                self._observer.level_ended(ran[-1])
        results.ended_because = step
        results.status = "complete" if any(level.failures < level.requests for level in ran) else "failed"

    def _next_step(self, ran: list[Level], traffic: Traffic) -> LevelPlan | str:
        """Returns the plan for the next level, or the reason why the run ends here."""
        load = self._next_load(ran)
        if isinstance(load, str):
            return load
        if self._settings.replays and traffic.replay:
            requests, settings = traffic.replay.level_requests, self._settings
            return LevelPlan(
                speed=load, requests=requests, duration_s=settings.duration_s, max_in_flight=settings.max_in_flight
            )
        return self._plan(load)

    def _next_load(self, ran: list[Level]) -> float | str:
        settings, objective = self._settings, self._objective
        listed = settings.users or settings.rates or settings.speeds
        if settings.replays and not listed:
            if objective:
                return next_speed(ran, objective)
            listed = (1.0,)
        if listed:
            return listed[len(ran)] if len(ran) < len(listed) else "every level that was asked for ran"
        return (
            next_in_search(ran, objective, settings.max_users) if objective else next_in_sweep(ran, settings.max_users)
        )

    def _plan(self, load: float) -> LevelPlan:
        settings = self._settings
        needed = self._objective.requests_needed if self._objective else 1
        fewest = max(MIN_REQUESTS, needed)
        if settings.rates:
            users, requests = None, settings.requests or max(fewest, math.ceil(load * ARRIVALS_S))
        elif settings.turns:  # Each user holds whole conversations, so that no turn has fewer samples than another.
            users, wave = int(load), int(load) * settings.turns
            requests = max(users, settings.requests or wave * math.ceil(needed / wave))
        else:
            users = int(load)
            requests = max(users, settings.requests or users * max(MIN_WAVES, math.ceil(fewest / users)))
        return LevelPlan(
            users=users,
            rate_per_s=load if settings.rates else None,
            requests=None if settings.duration_s else requests,
            duration_s=settings.duration_s,
            poisson=settings.arrivals == "poisson",
            max_in_flight=settings.max_in_flight,
        )

    async def _run_level(self, plan: LevelPlan, traffic: Traffic, results: Results) -> Level:
        mark = await self._server.mark()
        run = LevelRun(plan, self._server, traffic, self._arrivals)
        self._observer.level_started(run)
        client = await run.run()
        view = None if mark is None else await self._server.view_since(mark)
        level = measure_level(
            run.records,
            users=plan.users,
            rate_per_s=plan.rate_per_s,
            speed=plan.speed,
            think_time_s=self._settings.think_time_s,
            ended_by="duration" if plan.duration_s else "requests",
            client=client,
        )
        level.server_view = view
        level.warnings = level_warnings(level, results.workload)
        if self._settings.requests and level.requests > self._settings.requests:
            message = f"--requests {self._settings.requests} is fewer than the users, so each user sent one request."
            level.warnings.append(Notice(code="requests_raised", message=message))
        level.slo = self._objective.judge(level) if self._objective else None
        return level
