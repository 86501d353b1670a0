"""Overloads a server from several keys while it reloads, and checks that nothing is lost, wrong or leaked.

    python benchmarks/soak HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2 --seconds 1800

Prints two Markdown tables, and exits with 1 if a check fails. Further flags go to `tokenmill serve`.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from administration import CONCURRENT, Administrator, settings_text
from audit import Log, Metrics, checks
from traffic import ADMIN, MAX_CONTEXT, Traffic
from wire import PATIENCE_S

from tokenmill.config.machine import processor_name, usable_cores

OVERLOAD = 10
KV_CACHE_TOKENS = 768  # about half of what CONCURRENT requests want

_MEMORY_SAMPLES = 200
_SETTLE_S = 30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs=2, metavar="MODEL", help="the first needs a chat template")
    parser.add_argument("--seconds", type=float, default=1800)
    arguments, serve_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        log_path, settings_path = Path(folder, "log"), Path(folder, "tokenmill.toml")
        sources = [str(Path(model).resolve()) if Path(model).exists() else model for model in arguments.models]
        settings_path.write_text(settings_text(sources, edition=0))
        with serving(settings_path, log_path, serve_flags) as (process, port):
            traffic = Traffic(port)
            administrator = Administrator(traffic, settings_path, sources)
            started = time.monotonic()
            capacity, offered, resident_bytes = asyncio.run(soak(traffic, administrator, arguments.seconds, process))
            minutes = (time.monotonic() - started) / 60
            metrics = settled_metrics(port, traffic.recordable)
        log = Log(log_path)

    print(f"{processor_name()}, {usable_cores()} cores, {' and '.join(arguments.models)}, {arguments.seconds:g} s.")
    print(f"Capacity {capacity:.1f} requests/s, offered {offered:.1f} ({offered / capacity:.1f} times).")
    results = [*checks(traffic, metrics, log, resident_bytes, minutes)]
    results.append(("Exit status after SIGTERM", process.returncode, process.returncode == 0))
    report(traffic, metrics, results)
    for problem in [*traffic.faults.most_common(10), *log.errors[:3]]:
        print(problem, file=sys.stderr)
    sys.exit(0 if all(passed for *_, passed in results) else 1)


@contextmanager
def serving(settings_path, log_path, serve_flags):
    flags = {
        "--host": "127.0.0.1",
        "--port": 0,
        "--max-context": MAX_CONTEXT,
        "--max-concurrent": CONCURRENT,
        "--admin-key": ADMIN,
        "--kv-cache-tokens": KV_CACHE_TOKENS,
        "--swap-tokens": KV_CACHE_TOKENS // 4,
        "--data-dir": log_path.parent,
        "--log-file": log_path,
        "--log-format": "json",
        "--log-max-mib": 10**5,
    }
    command = [sys.executable, "-m", "tokenmill", "serve", settings_path]
    command += [f"{key}={value}" for key, value in flags.items()]
    with subprocess.Popen([*command, *serve_flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next((line for line in process.stdout if line.startswith("Ready at")), None)
            if not ready:
                sys.exit("The server did not start.")
            yield process, int(re.search(r":(\d+) ", ready)[1])
        finally:
            process.terminate()


async def soak(traffic, administrator, seconds, process):
    await traffic.learn_answers(24)
    capacity = await traffic.measure_capacity(min(seconds / 5, 30), clients=2 * CONCURRENT)
    running = asyncio.create_task(traffic.run(seconds, OVERLOAD * capacity))
    changing = asyncio.create_task(administrator.run(seconds))
    resident_bytes = []
    while not (running.done() and changing.done()):
        if administrator.is_resting:
            resident_bytes.append(psutil.Process(process.pid).memory_info().rss)
        await asyncio.sleep(seconds / _MEMORY_SAMPLES)
    changing.result()
    return capacity, running.result(), resident_bytes


def settled_metrics(port, requests):
    """Waits for the server to notice the last clients that left. If it never does, the checks say so."""
    deadline, url = time.monotonic() + _SETTLE_S, f"http://127.0.0.1:{port}/metrics"
    headers = {"Authorization": f"Bearer {ADMIN}"}
    while True:
        metrics = Metrics(httpx.get(url, headers=headers, timeout=PATIENCE_S, trust_env=False).text)
        if metrics.total("tokenmill_requests_total") >= requests or time.monotonic() > deadline:
            return metrics
        time.sleep(0.1)


def report(traffic, metrics, results):
    preempted, swapped = map(metrics.total, ("vllm:num_preemptions_total", "tokenmill_swap_outs_total"))
    print(f"{preempted:,.0f} preemptions, {swapped:,.0f} of them to the swap pool.")
    print("\n| Requests | Ended | Count |\n|---|---|---|")
    for (kind, end), number in sorted(traffic.ends.items()):
        print(f"| {kind} | {end} | {number:,} |")
    print("\n| Check | Found | Verdict |\n|---|---|---|")
    for name, found, passed in results:
        print(f"| {name} | {found} | {'pass' if passed else 'FAIL'} |")


if __name__ == "__main__":
    main()
