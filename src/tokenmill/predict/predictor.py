"""Predicts one load on any number of deployments, and times each shape of step only once."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from tokenmill.bench.load.level import LevelRun
from tokenmill.bench.load.run import LoadTest
from tokenmill.bench.results import Level, Notice, Results
from tokenmill.bench.settings import BenchSettings
from tokenmill.predict.assumptions import describe, warnings_of
from tokenmill.predict.calibration import Calibration, calibrate
from tokenmill.predict.clock import run_simulated
from tokenmill.predict.deployment import Deployment
from tokenmill.predict.prompts import Prompts
from tokenmill.predict.server import Costs, SimulatedServer
from tokenmill.runner.blueprint import Blueprint, make_blueprint
from tokenmill.wording import counted


class Predictor:
    """Its deployments are of one model, and all get the traffic that suits the first.

    `say` gets a line whenever something is about to be timed.
    """

    def __init__(self, load: BenchSettings, say: Callable[[str], None] = lambda _: None) -> None:
        self.load, self._say = load, say
        self._calibrations: dict[Hashable, dict[str, Calibration]] = {}
        self._prompts: Prompts | None = None

    @property
    def unsteadiness(self) -> float:
        """Gives the most that the machine's speed has varied within one timing."""
        return max(each.unsteadiness for timings in self._calibrations.values() for each in timings.values())

    def server(self, deployment: Deployment, slowdown: float = 1.0) -> SimulatedServer:
        """Its steps take `slowdown` times as long as they were timed to.

        A bad file, or a model that does not fit, is refused before anything is timed.
        """
        max_length = deployment.max_length
        self._prompts = self._prompts or Prompts(self.load, deployment.blueprint.checkpoint, max_length)
        calibration = self._calibration(deployment, deployment.blueprint)
        guesser = None
        if deployment.acceptance_rate is not None and deployment.draft:
            guesser = self._calibration(deployment, deployment.draft).cost
        elif deployment.settings.draft == "mtp":
            guesser = calibration.cost.with_layers_scaled(1 / deployment.blueprint.graph.num_layers)
        prediction = describe(deployment, calibration, self.load)
        costs = Costs(calibration.cost.scaled(slowdown), guesser and guesser.scaled(slowdown), self._doubts())
        return SimulatedServer(deployment, costs, self._prompts, prediction)

    def run(self, deployment: Deployment, slowdown: float = 1.0) -> Results:
        """Gives the results, and neither prints nor writes anything."""
        test = LoadTest(self.load, Unobserved(), lambda _: None, self.server(deployment, slowdown))
        run_simulated(test.run())
        assert test.results is not None
        return test.results

    def _doubts(self) -> tuple[Notice, ...]:
        """Covers every timing so far, since a disturbed one makes its settings lose to the others unfairly."""
        timings = (each for timings in self._calibrations.values() for each in timings.values())
        return next(filter(None, map(warnings_of, timings)), ())

    def _calibration(self, deployment: Deployment, blueprint: Blueprint) -> Calibration:
        settings, sharing = blueprint.settings, (deployment.threads, deployment.replicas_per_machine)
        by_cache_type = self._calibrations.setdefault((settings.source, settings.weights, *sharing), {})
        if settings.kv_cache not in by_cache_type:
            threads, processes = sharing
            self._say(
                f"Timing a few layers of {blueprint.name}: {blueprint.precision.label} weights, {settings.kv_cache} KV "
                f"cache, {counted(threads, 'thread')}{f' in each of {processes} processes' * (processes > 1)}."
            )
            if blueprint.graph.mtp:
                blueprint = make_blueprint(blueprint.with_settings(draft="none").settings, weights=False)
            timed = calibrate(blueprint, *sharing)
            if first := next(iter(by_cache_type.values()), None):
                timed = replace(timed, cost=first.cost.with_mixers_of(timed.cost))
            by_cache_type[settings.kv_cache] = timed
        return by_cache_type[settings.kv_cache]


class Unobserved:
    def prepared(self, results: Results) -> None: ...

    def level_started(self, run: LevelRun) -> None: ...

    def level_ended(self, level: Level) -> None: ...
