"""Writes the tuner's choice for the operator: as a command, as a settings file, and with what it gains."""

import json
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenmill.config.settings import flag_name
from tokenmill.predict.tuning import HEADROOM, Trial, Tuner
from tokenmill.wording import counted, escaped

_OF_THE_SERVER = ("devices", "threads", "replicas", "routing")


def chosen_settings(tuner: Tuner, given: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the flags that the user set and those that the tuner chose, by the names of their fields."""
    start, best = tuner.baseline.deployment, tuner.best.deployment
    chosen = dict(given)
    for name in ("max_concurrent", "kv_cache_tokens", "swap_tokens"):
        if getattr(best.settings, name) != getattr(start.settings, name):
            chosen[name] = getattr(best.settings, name)
    if best.replicas > 1 or best.threads != start.threads:  # Left to itself, serve divides the cores among replicas.
        chosen["threads"] = best.threads
    chosen.pop("replicas", None)
    return chosen | ({"replicas": best.replicas} if best.replicas > 1 else {})


def as_command(model_argument: str, settings: Mapping[str, Any]) -> str:
    words = ["tokenmill", "serve", model_argument]
    for name, value in settings.items():
        words += [f"--{flag_name(name)}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def as_settings_file(name: str, source: str, settings: Mapping[str, Any]) -> str:
    def table(title: str, values: Mapping[str, Any]) -> str:
        lines = (f"{flag_name(key).replace('-', '_')} = {_toml(key, value)}\n" for key, value in values.items())
        return f"[{title}]\n{''.join(lines)}" if values else ""

    server = {key: value for key, value in settings.items() if key in _OF_THE_SERVER}
    model = {"source": source} | {key: value for key, value in settings.items() if key not in server}
    return "\n".join(filter(None, (table("server", server), table(f"models.{_toml('name', name)}", model))))


def summary(
    tuner: Tuner, command: str, settings_file: str, lossy: Iterable[tuple[str, str, Trial]], unsteadiness: float
) -> str:
    best, baseline, tried = tuner.best, tuner.baseline, sum(map(bool, tuner.trials.values()))
    if best is baseline:
        verdict = (
            f"None of the {counted(tried - 1, 'other setting')} is predicted to beat the defaults: {_served(best)}."
        )
    else:
        verdict = (
            f"The best of {counted(tried, 'setting')}, as predicted: {_served(best)}.\n"
            f"With the defaults: {_served(baseline)}.\nThe gain: {_gain(best, baseline)}."
        )
    narrower = [
        f"  --{flag_name(name)} {dtype}: {_served(trial)} ({_gain(trial, best)})" for name, dtype, trial in lossy
    ]
    heading = "Narrower data types change the answers, so none was chosen. `tokenmill perplexity` measures their cost."
    parts = [verdict, escaped(command), settings_file.rstrip(), "\n".join([heading, *narrower]) if narrower else ""]
    caution = (
        f"To leave room for error, these figures are for steps {HEADROOM - 1:.0%} slower than those of the report. "
        "Each type of weights and each number of threads is timed by itself, and the machine's speed varied by up to "
        f"{unsteadiness:.0%}. A smaller difference between them may be chance."
    )
    return "\n\n".join(filter(None, [*parts, caution]))


def _served(trial: Trial) -> str:
    machines = trial.deployment.machines
    where = f" on {machines} machines" if machines > 1 else ""
    return f"{trial.load_label} within the objective{where}, at a goodput of {trial.goodput:.3g} requests/s"


def _gain(trial: Trial, other: Trial) -> str:
    if (saved := other.deployment.machines - trial.deployment.machines) and trial.load == other.load:
        return f"the same load on {counted(saved, 'machine')} fewer"
    if (gain := trial.gain_over(other)) is None:
        return "the objective is met" if trial.load else "the objective is still missed"
    return f"{gain:+.0%} {'goodput' if trial.load == other.load else 'load'}"


def _toml(key: str, value: Any) -> str:
    """A relative path would count from the settings file's folder, so paths are made absolute."""
    if isinstance(value, Path) or (key in ("source", "draft") and Path(value).exists()):
        value = str(Path(value).absolute())
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
