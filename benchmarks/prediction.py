"""How far is `tokenmill predict` from a real load test, and is the tuner's choice as good as a real sweep's?

    python benchmarks/prediction.py errors DENSE.gguf MOE.gguf --out errors.jsonl
    python benchmarks/prediction.py tuner MODEL.gguf --out tuner.jsonl
    python benchmarks/prediction.py hour MODEL.gguf --out hour.jsonl
    python benchmarks/prediction.py costs MODEL.gguf... --out tests/predict/measured_costs.jsonl

Each round times the model afresh, and then predicts each seeded load and sends it to a real server. Timing runs single
steps on random weights, and the simulator's constants for Python and HTTP come from other loads, so neither has seen
these. Each finished pair is added to --out, with the share of the machine that other programs took. The exit status is
non-zero if a median misses its goal. `shapes.py` writes models of real shapes.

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
from random import Random
from statistics import median
from unittest.mock import patch

import psutil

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
# The first and the last are traces. `prefixes` is the number of system prompts that their requests choose from.
WORKLOADS = {
    "a queue": {"requests": 32, "rate": 40, "fresh_tokens": (20, 140), "answer_tokens": (6, 40), "prefixes": 0},
    "a full cache": {
        "users": (8,),
        "think_time_s": 0.1,
        "requests": 24,
        "input_tokens": "uniform:170:290",
        "output_tokens": "uniform:12:36",
    },
    "a shared prefix": {
        "requests": 24,
        "rate": 1.8,
        "fresh_tokens": (30, 110),
        "answer_tokens": (6, 20),
        "prefixes": 2,
    },
}
PREFIX_TOKENS = 256
# Each figure has a way to read it from a level, and the error that it should stay within.
FIGURES = {
    "throughput": (lambda level: level.output_tokens_per_s, 0.1),
    "mean TTFT": (lambda level: level.ttft_s.mean, 0.1),
    "p95 TTFT": (lambda level: level.ttft_s.p95, 0.2),
    "p95 gap": (lambda level: level.itl_s.p95, 0.2),
    "p95 total": (lambda level: level.total_s.p95, 0.2),
}
TUNED_LOAD = {"users": (32,), "requests": 64, "input_tokens": "uniform:16:32", "output_tokens": "uniform:24:40"}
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
    if "prefixes" in fields:
        trace = arguments.scratch / f"{seed}.jsonl"
        trace.write_text("".join(json.dumps(line) + "\n" for line in trace_lines(Random(seed), **fields)))
        fields = {"trace": trace, "speeds": (1,)}
    return BenchSettings(url="", protocol="completions", seed=seed, **fields)


def trace_lines(random, requests, rate, fresh_tokens, answer_tokens, prefixes):
    """The times are those of Poisson arrivals, given that so many fall into the span."""
    for time_s in sorted(random.uniform(0, requests / rate) for _ in range(requests)):
        hash_ids = [random.randrange(prefixes)] if prefixes else []
        yield {
            "timestamp": round(time_s * 1000),
            "input_length": PREFIX_TOKENS * len(hash_ids) + random.randint(*fresh_tokens),
            "output_length": random.randint(*answer_tokens),
            "hash_ids": hash_ids,
            "block_size": PREFIX_TOKENS,
        }


def disturbance():
    """Gives a function that tells what share of the machine has gone to other programs and guests since this call."""

    def seconds():
        machine, me = psutil.cpu_times(), psutil.Process()
        ours = sum(sum(each.cpu_times()[:4]) for each in (me, *me.children(recursive=True)))
        return machine.user + machine.nice + machine.system + getattr(machine, "steal", 0) - ours

    before, start = seconds(), time.perf_counter()
    return lambda: max(0, round((seconds() - before) / (time.perf_counter() - start) / psutil.cpu_count(), 3))


def keep(path, row):
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")
    return row


def measure_errors(arguments):
    print(
        f"| Model | Load | Round | {' | '.join(FIGURES)} | Real: cache, waiting, prefix hits | Others: timing, load |"
    )
    print("|---" * (len(FIGURES) + 5) + "|")
    rows = []
    for model in arguments.models:
        deployment = deployment_of(model, SERVING)
        with serving(model, SERVING) as url:
            for number in range(1, arguments.rounds + 1):
                rows += measure_round(Path(model).stem, deployment, url, number, arguments)
    return summarize_errors(rows)


def measure_round(model, deployment, url, number, arguments):
    others = disturbance()
    timing = calibrate(deployment.blueprint, deployment.threads)
    others_in_timing, names = others(), [*WORKLOADS]
    # The machine's speed drifts, so the loads take turns to come first after the timing.
    for index in ((number + each) % len(names) for each in range(len(names))):
        load = load_of(WORKLOADS[names[index]], arguments.seed + 10 * number + index, arguments)
        with patch("tokenmill.predict.predictor.calibrate", return_value=timing):
            predicted = Predictor(load).run(deployment).levels[0]
        others = disturbance()
        real = measure(url, load).levels[0]
        assert not real.failures, real.errors
        pairs = {figure: (read(predicted), read(real)) for figure, (read, _) in FIGURES.items()}
        shares = others_in_timing, others()
        errors = " | ".join(f"{ours / theirs - 1:+.1%}" for ours, theirs in pairs.values())
        view = real.server_view
        seen = f"{view.kv_usage_peak or 0:.0%}, {view.waiting_peak or 0:g}, {real.cache_hit_rate:.0%}"
        print(f"| {model} | {names[index]} | {number} | {errors} | {seen} | {shares[0]:.0%}, {shares[1]:.0%} |")
        row = {"model": model, "load": names[index], "round": number, "predicted, real": pairs, "others": shares}
        yield keep(arguments.out, row)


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
        others = disturbance()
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
        row = {"round": number, "choice": choice, "predicted": tuner.best.goodput, "real": goodputs, "others": others()}
        keep(arguments.out, row)
        print(
            f"Round {number}: the tuner chose {choice}, and predicted {tuner.best.goodput:.2f} good requests a second"
        )
        print(
            *(f"  {settings}: {goodput:.2f}, {outcome}" for settings, (goodput, outcome) in goodputs.items()), sep="\n"
        )
        print(f"  Its choice is {losses[-1]:.1%} below the best. Other programs took {row['others']:.0%}")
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
    parser.add_argument("--sweep", type=int, nargs="+", default=(8, 12, 16, 24, 32), help="values of --max-concurrent")
    arguments = parser.parse_args()
    print(f"{processor_name()}, {usable_cores()} threads\n")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        arguments.scratch = Path(scratch)
        sys.exit(0 if commands[arguments.what](arguments) else 1)


if __name__ == "__main__":
    main()
