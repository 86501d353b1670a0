"""Predicts one load on any number of deployments, and times each shape of step only once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

from tokenmill.bench.load.level import LevelRun
from tokenmill.bench.load.run import LoadTest
from tokenmill.bench.results import Level, Results
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.plan import Inputs, read_inputs
from tokenmill.errors import SettingsError
from tokenmill.predict.assumptions import describe
from tokenmill.predict.calibration import Calibration, calibrate
from tokenmill.predict.clock import run_simulated
from tokenmill.predict.deployment import Deployment
from tokenmill.predict.prompts import PromptEncoder
from tokenmill.predict.server import Costs, SimulatedServer
from tokenmill.runner.blueprint import Blueprint, make_blueprint
from tokenmill.wording import counted


@dataclass
class Predictor:
    load: BenchSettings
    say: Callable[[str], None] = lambda _: None
    calibrations: dict[Hashable, Calibration] = field(default_factory=dict)  # Predictors of one model may share these.
    _encoder: PromptEncoder | None = None

    def server(self, deployment: Deployment) -> SimulatedServer:
        """Refuses a bad file, or a model that does not fit, before it times anything."""
        inputs, _ = self._inputs, deployment.pools
        self._encoder = self._encoder or PromptEncoder(
            deployment.blueprint.checkpoint, is_chat=inputs.protocol != "completions"
        )
        if self.load.prompts:
            self._encoder.require_tokenizer()
        calibration = self._calibration(deployment, deployment.blueprint)
        guesser = None
        if deployment.acceptance_rate is not None and deployment.draft:
            guesser = self._calibration(deployment, deployment.draft).cost
        elif deployment.settings.draft == "mtp":
            guesser = calibration.cost.with_layers_scaled(1 / deployment.blueprint.graph.num_layers)
        prediction = describe(deployment, calibration, self.load)
        return SimulatedServer(deployment, Costs(calibration.cost, guesser), inputs, self._encoder, prediction)

    def run(self, deployment: Deployment) -> Results:
        """Gives the results, and neither prints nor writes anything."""
        test = LoadTest(self.load, Unobserved(), lambda _: None, self.server(deployment))
        run_simulated(test.run())
        assert test.results is not None
        return test.results

    @cached_property
    def _inputs(self) -> Inputs:
        inputs = read_inputs(self.load)
        if inputs.protocol not in ("chat", "completions"):
            raise SettingsError(
                f"{self.load.prompts} is written for the {inputs.protocol} protocol, which cannot be predicted. "
                "Add --protocol chat to predict its messages alone."
            )
        return inputs

    def _calibration(self, deployment: Deployment, blueprint: Blueprint) -> Calibration:
        settings, sharing = blueprint.settings, (deployment.threads, deployment.replicas_per_machine)
        key = settings.source, settings.weights, settings.kv_cache, *sharing
        if key not in self.calibrations:
            threads, processes = sharing
            self.say(
                f"Timing a few layers of {blueprint.name}: {blueprint.precision.label} weights, {settings.kv_cache} KV "
                f"cache, {counted(threads, 'thread')}{f' in each of {processes} processes' * (processes > 1)}."
            )
            if blueprint.graph.mtp:
                blueprint = make_blueprint(blueprint.with_settings(draft="none").settings, weights=False)
            self.calibrations[key] = calibrate(blueprint, *sharing)
        return self.calibrations[key]


class Unobserved:
    def prepared(self, results: Results) -> None: ...

    def level_started(self, run: LevelRun) -> None: ...

    def level_ended(self, level: Level) -> None: ...
