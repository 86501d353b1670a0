"""Runs `predict`, from its settings to the report's files and the printed advice."""

import secrets
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.bench.analysis.objective import Objective
from tokenmill.bench.commands import run_load_test
from tokenmill.bench.report.folder import Folder
from tokenmill.bench.results import Results
from tokenmill.bench.settings import BenchSettings
from tokenmill.config.settings import parse_replicas
from tokenmill.predict import advice
from tokenmill.predict.clock import SimulatedLoop
from tokenmill.predict.deployment import Deployment
from tokenmill.predict.predictor import Predictor
from tokenmill.predict.tuning import Tuner
from tokenmill.wording import escaped

TUNED_FILE = "tuned.toml"


def run_prediction(
    deployment: Deployment, load: BenchSettings, out: Path | None, *, overwrite: bool, as_json: bool
) -> Results:
    folder = _check(load, out, overwrite)
    return _report(Predictor(load, _say), deployment, folder, as_json)


def run_tuning(
    deployment: Deployment,
    load: BenchSettings,
    model_argument: str,
    given: Mapping[str, Any],
    out: Path | None,
    *,
    overwrite: bool,
    as_json: bool,
) -> Results:
    """`given` holds the user's flags, by the names of their fields. The report is that of the best settings."""
    folder = _check(load, out, overwrite)
    # Every setting meets the same traffic.
    predictor = Predictor(replace(load, seed=secrets.randbelow(2**31) if load.seed is None else load.seed), _say)
    tuner = Tuner(predictor, deployment, given.keys(), parse_replicas(given.get("replicas", "1"))[0])
    _say(f"With the defaults, {tuner.baseline.load_label} within the objective. Trying other settings.")
    best = tuner.search()
    lossy = list(tuner.lossy_trials())

    chosen = advice.chosen_settings(tuner, given)
    settings_file = advice.as_settings_file(deployment.blueprint.name, deployment.settings.source, chosen)
    folder.write(
        {TUNED_FILE: f"# These settings are predicted to be the best, and were not measured.\n{settings_file}"}
    )
    results = _report(predictor, best.deployment, folder, as_json)
    text = advice.summary(
        tuner, advice.as_command(model_argument, chosen), settings_file, lossy, predictor.unsteadiness
    )
    print(f"\n{text}", file=sys.stderr if as_json else sys.stdout)
    return results


def _check(load: BenchSettings, out: Path | None, overwrite: bool) -> Folder:
    """Finds the faults that would otherwise show only after the timing."""
    if load.slo is not None:
        Objective.parse(load.slo)
    return Folder(out, "predict", overwrite=overwrite)


def _report(predictor: Predictor, deployment: Deployment, folder: Folder, as_json: bool) -> Results:
    server = predictor.server(deployment)
    return run_load_test(
        predictor.load, folder.path, overwrite=True, as_json=as_json, server=server, loop_factory=SimulatedLoop
    )


def _say(message: str) -> None:
    print(escaped(message), file=sys.stderr, flush=True)
