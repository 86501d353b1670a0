"""What a second one-core replica adds, and what Ray and the gateway cost in CPU time.

    python benchmarks/replica_scaling.py

It runs a plain one-thread server, one replica and two replicas, one after the other, each replica with the same number
of users. The load tester runs on the same machine. The CPU times include the idle moments while it starts and reports.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress

import psutil
from replica_servers import MODEL, TOKENMILL, serving

from tokenmill.config.machine import processor_name, usable_cores

PARTS = ("Engines", "Gateway", "Ray")
IDLE_S = 3


def cpu_seconds(pid, has_gateway):
    """By part. An engine is a whole process with a model in it, its HTTP handling and its share of Ray included."""
    server, seconds = psutil.Process(pid), Counter()
    seconds["Gateway" if has_gateway else "Engines"] = sum(server.cpu_times()[:2])
    for child in server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds["Engines" if "ServeReplica" in " ".join(child.cmdline()) else "Ray"] += sum(child.cpu_times()[:2])
    return seconds


def load(url, users, arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [*TOKENMILL, "bench", url, "--protocol", "completions", "--users", users, "--warm-up", 0, "--json"]
        command += ["--requests", users, "--input-tokens", 32, "--output-tokens", arguments.output_tokens]
        done = subprocess.run([*map(str, command), "--out", f"{folder}/report"], capture_output=True, check=True)
    (level,) = json.loads(done.stdout)["levels"]
    assert all(not count for count in level["errors"].values()), level["errors"]
    return level


def measure(replicas, arguments):
    """Tokens per second in each round, CPU seconds per token by part, and the cores in use when idle."""
    users = arguments.users * (replicas or 1)
    with serving(arguments.model, *(("--replicas", replicas) if replicas else ())) as (url, pid):
        rates, spent = [], Counter()
        for _ in range(arguments.rounds):
            before = cpu_seconds(pid, replicas)
            rates.append(load(url, users, arguments)["output_tokens_per_s"])
            spent += cpu_seconds(pid, replicas) - before
        before = cpu_seconds(pid, replicas)
        time.sleep(IDLE_S)
        idle = (cpu_seconds(pid, replicas) - before).total() / IDLE_S
    tokens = arguments.rounds * users * arguments.output_tokens
    return rates, {part: spent[part] / tokens for part in PARTS}, idle


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--users", type=int, default=16, help="per replica")
    parser.add_argument("--output-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    print(f"{processor_name()}, {usable_cores()} cores, {arguments.model}, medians of {arguments.rounds} rounds\n")
    costs = " | ".join(f"{part}, CPU ms per token" for part in PARTS)
    print(f"| Server | Tokens/s (range) | {costs} | Cores when idle |\n{'|---' * (len(PARTS) + 3)}|")
    medians = []
    for replicas, name in enumerate(("No Ray", "1 replica", "2 replicas")):
        rates, per_token, idle = measure(replicas, arguments)
        medians.append(statistics.median(rates))
        cells = " | ".join(f"{seconds * 1000:.2f}" for seconds in per_token.values())
        print(
            f"| {name} | {medians[-1]:.1f} ({min(rates):.1f} to {max(rates):.1f}) | {cells} | {idle:.2f} |", flush=True
        )
    plain, one, two = medians
    print(f"\nTwo replicas give {two / one:.2f} times one replica, and {two / plain:.2f} times a server without Ray.")


if __name__ == "__main__":
    main()
