"""Loads and unloads a model again and again in a real server, and reports its resident memory and the waits.

    python benchmarks/model_turnover.py HuggingFaceTB/SmolLM2-135M-Instruct

Each run has a fresh server, and prints one line of JSON as soon as it has ended.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from typing import IO

import httpx
import psutil


def line_with(log: IO[str], words: str) -> str:
    for line in log:
        if words in line:
            return line
    raise SystemExit(f"The server ended before it wrote {words!r}.")


def run(model: str, rounds: int) -> dict[str, object]:
    options = ["--port", "0", "--load", "on_demand", "--idle-unload", "0.1"]
    command = [sys.executable, "-m", "tokenmill", "serve", f"model={model}", *options]
    loaded, unloaded, waits = [], [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        assert server.stdout
        try:
            url, process = line_with(server.stdout, "Ready at").split()[2], psutil.Process(server.pid)
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                for _ in range(rounds):
                    started = time.perf_counter()
                    client.post("/v1/completions", json={"prompt": "Once upon", "max_tokens": 1}).raise_for_status()
                    waits.append(time.perf_counter() - started)
                    loaded.append(process.memory_info().rss / 2**20)
                    line_with(server.stdout, "Unloaded model")
                    unloaded.append(process.memory_info().rss / 2**20)
        finally:
            server.terminate()
    sizes = {"loaded_mib": loaded, "unloaded_mib": unloaded}
    return {
        "model": model,
        "rounds": rounds,
        **{name: {"first": each[0], "last": each[-1], "most": max(each)} for name, each in sizes.items()},
        "median_first_token_s": statistics.median(waits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    for _ in range(arguments.runs):
        print(json.dumps(run(arguments.model, arguments.rounds)), flush=True)


if __name__ == "__main__":
    main()
