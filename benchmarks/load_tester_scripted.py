"""Holds `tokenmill bench` to a scripted server: are known delays measured as such, and does one core keep up?

    python benchmarks/load_tester_scripted.py

The load tester and the server each get a core of their own. The exit status is non-zero if a check fails.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

SERVER = Path(__file__).parents[1] / "tests" / "support" / "scripted_server.py"
TOLERANCE = 0.02


def on_core(index):
    cores = sorted(os.sched_getaffinity(0))
    return lambda: os.sched_setaffinity(0, {cores[index % len(cores)]})


@contextlib.contextmanager
def scripted_server(**script):
    command = [sys.executable, SERVER, json.dumps(script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=on_core(1)) as process:
        try:
            yield process.stdout.readline().strip(), psutil.Process(process.pid)
        finally:
            process.terminate()


def bench(url, **flags):
    with tempfile.TemporaryDirectory() as out:
        options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = [sys.executable, "-m", "tokenmill", "bench", url, "--json", "--out", out, *options]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, preexec_fn=on_core(0)).stdout
    return json.loads(output)["levels"][0]


def known_delays():
    ttft_s, gap_s, tokens, users = 0.3, 0.05, 41, 4
    with scripted_server(ttft_s=ttft_s, gap_s=gap_s) as (url, _):
        level = bench(url, users=users, requests=3 * users, output_tokens=tokens)
    latency_s = gap_s * (tokens - 1)
    rows = {
        "ttft_s": (level["ttft_s"]["p50"], ttft_s),
        "itl_s": (level["itl_s"]["p50"], gap_s),
        "latency_s": (level["latency_s"]["mean"], latency_s),
        "total_s": (level["total_s"]["mean"], ttft_s + latency_s),
        "user_tokens_per_s": (level["user_tokens_per_s"]["mean"], tokens / latency_s),
        "system_tokens_per_s": (level["system_tokens_per_s"], users * tokens / latency_s),
        "output_tokens_per_s": (level["output_tokens_per_s"], users * tokens / (ttft_s + latency_s)),
    }
    print(f"{'Figure':22}{'measured':>10}{'known':>10}{'off by':>9}")
    for name, (measured, known) in rows.items():
        print(f"{name:22}{measured:10.4f}{known:10.4f}{measured / known - 1:+9.2%}")
    return all(abs(measured / known - 1) <= TOLERANCE for measured, known in rows.values())


def capacity(streams, chunks_per_s, seconds):
    gap_s = streams / chunks_per_s
    tokens = round(seconds / gap_s)
    # A late first token keeps the opening of connections apart from the streaming.
    with scripted_server(ttft_s=2, gap_s=gap_s) as (url, server):
        level = bench(url, users=streams, requests=streams, output_tokens=tokens, warm_up=0)
        server_cpu_s = sum(server.cpu_times()[:2])
    times = [request["chunks_s"] for request in level["raw_requests"] if request["chunks_s"]]
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    rate = sum(start < time <= end for each in times for time in each) / (end - start)
    client, failures = level["client"], sum(level["errors"].values())
    ours_us, servers_us = (1e6 * cpu_s / sum(map(len, times)) for cpu_s in (client["cpu_s"], server_cpu_s))
    print(f"Streams at once: {level['peak_in_flight']:,}, of which {failures} failed")
    print(f"Chunks a second while all were open: {rate:,.0f} of {chunks_per_s:,} sent")
    print(f"CPU time per chunk, requests included: {ours_us:.1f} µs; the scripted server's: {servers_us:.1f} µs")
    for name, times_s in (("Own lag", client["lag_s"]), (f"Gaps, scripted as {gap_s * 1e3:g} ms", level["itl_s"])):
        print(f"{name}: p50 {times_s['p50'] * 1e3:.1f} ms, p95 {times_s['p95'] * 1e3:.1f} ms")
    print("Warnings:", " ".join(warning["message"] for warning in level["warnings"]) or "none")
    return level["peak_in_flight"] == streams and not failures and rate >= (1 - TOLERANCE) * chunks_per_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--chunks-per-s", type=int, default=20_000)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    checks = {
        f"known delays within {TOLERANCE:.0%}": known_delays(),
        "capacity": capacity(arguments.streams, arguments.chunks_per_s, arguments.seconds),
    }
    for name, passed in checks.items():
        print(f"{'PASS' if passed else 'FAIL'}: {name}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
