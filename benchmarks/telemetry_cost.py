"""What telemetry costs: throughput with everything on, against a server that has it cut out.

    python benchmarks/telemetry_cost.py

"On" keeps history on disk, logs JSON, and answers a dashboard's polling and a Prometheus scrape. Rounds alternate, and
the server that is not being measured is suspended. A shared machine is noisier than the effect, so the script also
reports the CPU time of the server's Python threads, the engine's left out. Its rise is what telemetry itself takes.
The browser's drawing is not counted: it belongs to the operator's machine.
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import httpx
from starlette.responses import JSONResponse

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.models import SMOL
from support.server import running_server

POLL_S = 5  # the dashboard's shortest interval
POLLED_ROUTES = ("/stats?window=300", "/stats/series?window=300", "/stats/requests?window=300&limit=25", "/metrics")
ENGINE_THREAD = "tokenmill-engine"

_prompt_numbers = count()


def serve(mode):
    """`tokenmill serve` with a route that tells its CPU time. No flag turns telemetry off, so "off" replaces it."""
    from tokenmill.cli import main
    from tokenmill.server import app, routes
    from tokenmill.server.operation import Operation

    seconds_by_thread = {}

    async def cpu_seconds(_):
        (engine,) = [thread for thread in threading.enumerate() if thread.name == ENGINE_THREAD]
        for thread in set(threading.enumerate()) - {engine}:
            seconds_by_thread[thread] = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        return JSONResponse(sum(seconds_by_thread.values()))

    routes.OPERATIONS["Benchmark"] = [Operation("GET", "/cpu-seconds", "Get the CPU time", cpu_seconds)]
    if mode == "off":
        app.Telemetry = lambda *_: SimpleNamespace(record=lambda _: None, close=lambda: None)
    main()


def watch(client, done):
    """Asks what an open dashboard asks, and scrapes as often, which is more than Prometheus usually does."""
    while True:
        for route in POLLED_ROUTES:
            client.get(route).raise_for_status()
        if done.wait(POLL_S):
            return


def stream_answer(client, arguments):
    prompt = [1000 + next(_prompt_numbers)] * arguments.prompt_tokens  # fresh, so that no round gains from the cache
    body = {"model": "m", "prompt": prompt, "max_tokens": arguments.output_tokens, "ignore_eos": True, "temperature": 0}
    reply = client.post("/v1/completions", json=body | {"stream": True, "stream_options": {"include_usage": True}})
    usage_event = reply.raise_for_status().text.strip().split("\n\n")[-2]
    return json.loads(usage_event.removeprefix("data: "))["usage"]["completion_tokens"]


def measure(server, mode, arguments):
    server.process.send_signal(signal.SIGCONT)
    done = threading.Event()
    with httpx.Client(base_url=server.url, timeout=None) as client, ThreadPoolExecutor(1) as watcher:
        cpu_before_s, start_s = client.get("/cpu-seconds").json(), time.perf_counter()
        watching = watcher.submit(watch, client, done) if mode == "on" else None
        try:
            with ThreadPoolExecutor(arguments.concurrency) as users:
                tokens = sum(users.map(lambda _: stream_answer(client, arguments), range(arguments.requests)))
            seconds = time.perf_counter() - start_s
        finally:
            done.set()
        if watching:
            watching.result()
        cpu_s = client.get("/cpu-seconds").json() - cpu_before_s
    server.process.send_signal(signal.SIGSTOP)
    return {"tokens_per_s": tokens / seconds, "python_core_share": cpu_s / seconds}


def run_rounds(arguments):
    with ExitStack() as stack:
        everything = ["--data-dir", stack.enter_context(tempfile.TemporaryDirectory()), "--log-format", "json"]
        if arguments.opensearch:
            everything += ["--opensearch", arguments.opensearch]
        servers = {}
        for mode, flags in (("off", []), ("on", everything)):
            command = (sys.executable, __file__, f"--as-server={mode}", "serve")
            servers[mode] = stack.enter_context(running_server(f"m={arguments.model}", *flags, command=command))
            stack.callback(servers[mode].process.send_signal, signal.SIGCONT)
            measure(servers[mode], mode, arguments)  # warm-up
        orders = [("on", "off") if number % 2 else ("off", "on") for number in range(arguments.rounds)]
        return [{mode: measure(servers[mode], mode, arguments) for mode in order} for order in orders]


def summarise(rounds):
    losses = [1 - pair["on"]["tokens_per_s"] / pair["off"]["tokens_per_s"] for pair in rounds]
    medians = {
        f"{figure}_{mode}": statistics.median(pair[mode][figure] for pair in rounds)
        for figure in ("tokens_per_s", "python_core_share")
        for mode in ("off", "on")
    }
    return medians | {
        "throughput_loss_median": statistics.median(losses),
        "throughput_loss_min": min(losses),
        "throughput_loss_max": max(losses),
        "telemetry_core_share": medians["python_core_share_on"] - medians["python_core_share_off"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=6, help="pairs of one run with telemetry and one without")
    parser.add_argument("--requests", type=int, default=24, help="in each run")
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--opensearch", metavar="URL", help="also ship to this cluster")
    parser.add_argument("--json", action="store_true", help="print every round too")
    arguments = parser.parse_args()
    rounds = run_rounds(arguments)
    summary = summarise(rounds)
    if arguments.json:
        print(json.dumps(summary | {"rounds": rounds}, indent=2))
    else:
        for name, value in summary.items():
            print(f"{name:26}{value:9.1f}" if name.startswith("tokens") else f"{name:26}{value:9.2%}")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("--as-server="):
        serve(sys.argv.pop(1).removeprefix("--as-server="))
    else:
        main()
