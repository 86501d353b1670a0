"""How far is `tokenmill predict` from a real load test, and is the tuner's choice as good as a real sweep's?

    python benchmarks/prediction.py errors DENSE.gguf MOE.gguf --out errors.jsonl
    python benchmarks/prediction.py tuner MODEL.gguf --out tuner.jsonl
    python benchmarks/prediction.py hour MODEL.gguf --out hour.jsonl
    python benchmarks/prediction.py costs MODEL.gguf... --out tests/predict/measured_costs.jsonl

For each pair the model is timed afresh, and then the same seeded load is predicted and sent to a real server. Timing
runs single steps on random weights, so it has seen none of these loads. Each finished pair is added to --out, and the
exit status is non-zero if a median misses its goal. `shapes.py` writes models of real shapes.

`hour` times the prediction of an hour of traffic with its report, after calibration. `costs` records the fitted cost
of a step, on which the tests check that drafts never lose 2%.
"""

import argparse
import asyncio
import contextlib
import io
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

from tokenmill.bench.commands import run_load_test
from tokenmill.bench.load.run import LoadTest
from tokenmill.bench.settings import BenchSettings
from tokenmill.config.machine import processor_name, usable_cores
from tokenmill.config.settings import ModelSettings, Settings, flag_name
from tokenmill.engine.speculation import ExpertLoad
from tokenmill.predict.calibration import calibrate
from tokenmill.predict.clock import SimulatedLoop
from tokenmill.predict.deployment import make_deployment
from tokenmill.predict.predictor import Predictor, Unobserved
from tokenmill.predict.tuning import Tuner, judge

SERVING = {"draft": "none", "max_concurrent": 8, "kv_cache_tokens": 1024}
WORKLOADS = {
    "a queue": {"users": (14,), "requests": 28, "input_tokens": "uniform:30:90", "output_tokens": "uniform:10:30"},
    "a full cache": {
        "users": (7,),
        "requests": 21,
        "input_tokens": "uniform:150:230",
        "output_tokens": "uniform:20:44",
    },
    "a shared prefix": {
        "rates": (1.3,),
        "requests": 20,
        "input_tokens": "uniform:440:520",
        "prefix_tokens": 400,
        "output_tokens": "uniform:8:24",
    },
}
# Each figure has a way to read it from a level, and the error that it should stay within.
FIGURES = {
    "throughput": (lambda level: level.output_tokens_per_s, 0.1),
    "mean TTFT": (lambda level: level.ttft_s.mean, 0.1),
    "p95 TTFT": (lambda level: level.ttft_s.p95, 0.2),
    "p95 gap": (lambda level: level.itl_s.p95, 0.2),
    "p95 total": (lambda level: level.total_s.p95, 0.2),
}
TUNED_LOAD = {"users": (32,), "requests": 32, "input_tokens": "uniform:16:32", "output_tokens": "uniform:24:40"}
TUNER_GOAL = 0.1
HOUR = {"rates": (1,), "requests": 3600, "input_tokens": "uniform:100:400", "output_tokens": "uniform:64:192"}
HOUR_GOAL_S = 60


@contextlib.contextmanager
def serving(model, settings):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tokenmill", "serve", model, "--devices", "cpu", "--port", str(port)]
    command += [word for name, value in settings.items() for word in (f"--{flag_name(name)}", str(value))]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.1)
            else:
                sys.exit(f"This server exited with status {process.returncode}: {' '.join(command)}")
            yield url
        finally:
            process.terminate()


def measure(url, load):
    test = LoadTest(replace(load, url=url), Unobserved(), lambda _: None)
    asyncio.run(test.run())
    return test.results


def deployment_of(model, settings):
    return make_deployment(Settings(models=(ModelSettings(source=model, **settings),), devices="cpu"), None, None)


def load_of(fields, seed, arguments):
    fields = fields | {"requests": arguments.requests or fields["requests"]}
    return BenchSettings(url="", protocol="completions", seed=seed, **fields)


def keep(path, row):
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")
    return row


def measure_errors(arguments):
    print(f"| Model | Load | Round | {' | '.join(FIGURES)} | Real: cache, waiting, prefix hits |")
    print("|---" * (len(FIGURES) + 4) + "|")
    rows = []
    for model in arguments.models:
        deployment = deployment_of(model, SERVING)
        with serving(model, SERVING) as url:
            for number in range(1, arguments.rounds + 1):
                for index, (name, fields) in enumerate(WORKLOADS.items()):
                    load = load_of(fields, arguments.seed + 10 * number + index, arguments)
                    predicted = Predictor(load).run(deployment).levels[0]
                    real = measure(url, load).levels[0]
                    assert not real.failures, real.errors
                    pairs = {figure: (read(predicted), read(real)) for figure, (read, _) in FIGURES.items()}
                    row = {"model": Path(model).stem, "load": name, "round": number, "predicted, real": pairs}
                    rows.append(keep(arguments.out, row))
                    errors = " | ".join(f"{ours / theirs - 1:+.1%}" for ours, theirs in pairs.values())
                    view = real.server_view
                    seen = f"{view.kv_usage_peak or 0:.0%}, {view.waiting_peak or 0:g}, {real.cache_hit_rate:.0%}"
                    print(f"| {row['model']} | {name} | {number} | {errors} | {seen} |", flush=True)
    return summarize_errors(rows)


def summarize_errors(rows):
    print("\n| Figure | Goal | Median error | Worst median of a model and load | Worst pair | Within the goal |")
    print("|---" * 6 + "|")
    is_met = True
    for figure, (_, goal) in FIGURES.items():
        by_case = {}
        for row in rows:
            predicted, real = row["predicted, real"][figure]
            by_case.setdefault((row["model"], row["load"]), []).append(predicted / real - 1)
        errors = [error for each in by_case.values() for error in each]
        worst_case = max(map(median, by_case.values()), key=abs)
        sizes = f"{median(map(abs, errors)):.1%} | {worst_case:+.1%} | {max(errors, key=abs):+.1%}"
        print(f"| {figure} | {goal:.0%} | {sizes} | {sum(abs(each) <= goal for each in errors)} of {len(errors)} |")
        is_met &= abs(worst_case) <= goal
    return is_met


def check_tuner(arguments):
    """The sweep runs every setting for real, the tuner's choice among them, and ranks them as the tuner does.

    A setting that misses the objective counts for nothing, unless all of them do.
    """
    (model,) = arguments.models
    fixed, losses = {"draft": "none", "max_context": 256}, []
    deployment = deployment_of(model, fixed)
    for number in range(1, arguments.rounds + 1):
        load = replace(load_of(TUNED_LOAD, arguments.seed + number, arguments), slo=arguments.slo)
        # Replicas would need Ray, whose own processes leave a small machine nothing to measure.
        tuner = Tuner(Predictor(load), deployment, {*fixed, "threads", "replicas"}, 1)
        best = tuner.search().deployment.settings
        names = ("max_concurrent", "kv_cache_tokens", "swap_tokens")
        choice = {name: value for name in names if (value := getattr(best, name))}
        sweep = [{"max_concurrent": each} for each in arguments.sweep]
        sweep += [] if choice in sweep else [choice]
        trials = {}
        for settings in sweep if number % 2 else reversed(sweep):
            with serving(model, fixed | settings) as url:
                trials[json.dumps(settings)] = judge(deployment, measure(url, load))
        goodputs = {name: (trial.goodput, "met" if trial.load else "missed") for name, trial in trials.items()}
        is_possible = any(trial.load for trial in trials.values())
        scores = {name: trial.goodput if trial.load or not is_possible else 0 for name, trial in trials.items()}
        chosen, highest = scores[json.dumps(choice)], max(scores.values())
        losses.append(1 - chosen / highest if highest else 1.0)
        keep(arguments.out, {"round": number, "choice": choice, "predicted": tuner.best.goodput, "real": goodputs})
        print(
            f"Round {number}: the tuner chose {choice}, and predicted {tuner.best.goodput:.2f} good requests a second"
        )
        print(
            *(f"  {settings}: {goodput:.2f}, {outcome}" for settings, (goodput, outcome) in goodputs.items()), sep="\n"
        )
        print(f"  Its choice is {losses[-1]:.1%} below the best", flush=True)
    print(f"\nBelow the best by {median(losses):.1%} in the median, and by {max(losses):.1%} at worst")
    return median(losses) <= TUNER_GOAL


def time_an_hour(arguments):
    (model,) = arguments.models
    deployment, predictor, times_s = deployment_of(model, {}), Predictor(load_of(HOUR, arguments.seed, arguments)), []
    for number in range(1, arguments.rounds + 1):
        server, start = predictor.server(deployment), time.perf_counter()
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            options = {"overwrite": True, "as_json": False, "server": server, "loop_factory": SimulatedLoop}
            (level,) = run_load_test(predictor.load, Path(out), **options).levels
        times_s.append(time.perf_counter() - start)
        row = {"round": number, "simulated_s": level.duration_s, "failures": level.failures, "took_s": times_s[-1]}
        print(keep(arguments.out, row), flush=True)
        assert not level.failures, "the machine is too slow for this load, and refused requests are quick to simulate"
    return median(times_s) <= HOUR_GOAL_S


def record_costs(arguments):
    for model in arguments.models:
        deployment = deployment_of(model, {})
        cost, experts = (
            calibrate(deployment.blueprint, deployment.threads).cost,
            ExpertLoad.of(deployment.blueprint.graph),
        )
        machine = f"{processor_name()}, {deployment.threads} threads"
        row = {"model": Path(model).stem, "machine": machine, "cost": asdict(cost), "experts": asdict(experts)}
        keep(arguments.out, json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.4g}")))
    return True


def main():
    commands = {"errors": measure_errors, "tuner": check_tuner, "hour": time_an_hour, "costs": record_costs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=commands)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--requests", type=int, help="in place of each load's own number, for a rehearsal")
    parser.add_argument("--slo", default="latency.p95<1.8s", help="the tuner's objective; default: %(default)s")
    parser.add_argument(
        "--sweep", type=int, nargs="+", default=(4, 8, 12, 16, 24, 32), help="values of --max-concurrent"
    )
    arguments = parser.parse_args()
    print(f"{processor_name()}, {usable_cores()} threads\n")
    sys.exit(0 if commands[arguments.what](arguments) else 1)


if __name__ == "__main__":
    main()
