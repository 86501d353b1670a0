"""Measures the time and memory that it takes to read, sort and walk through a long trace with unsorted times.

python benchmarks/long_trace.py [--lines 1000000] [--rounds 3]

It fails if the process needs more than --cap-mib of address space. Each round is printed as soon as it ends.
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path
from random import Random
from time import perf_counter

from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.plan import make_traffic, read_inputs
from tokenmill.bench.workload.synthetic import Ruler
from tokenmill.bench.workload.trace import MOONCAKE_BLOCK_TOKENS

DAY_MS = 86_400_000
MOST_BLOCKS = 12


def write_day(path: Path, lines: int) -> None:
    random = Random(0)
    with path.open("w") as file:
        for number in range(lines):
            blocks = random.randint(1, MOST_BLOCKS)
            request = {
                "timestamp": random.randrange(DAY_MS),
                "input_length": blocks * MOONCAKE_BLOCK_TOKENS - random.randrange(MOONCAKE_BLOCK_TOKENS),
                "output_length": random.randint(1, 300),
                "hash_ids": [0, *(number * MOST_BLOCKS + block for block in range(1, blocks))],
            }
            print(json.dumps(request), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cap-mib", type=int, default=200)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (arguments.cap_mib << 20,) * 2)
    with tempfile.TemporaryDirectory() as folder:
        write_day(path := Path(folder, "day.jsonl"), arguments.lines)
        settings = BenchSettings(url="", trace=path)
        for _ in range(arguments.rounds):
            start = perf_counter()
            replay = make_traffic(read_inputs(settings), settings, 0, Ruler(), None).replay
            ready_s = perf_counter() - start
            if (count := sum(1 for _ in replay.one_pass())) != arguments.lines:
                sys.exit(f"The replay has {count:,} requests instead of {arguments.lines:,}.")
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(f"{count:,} lines: ready in {ready_s:.1f} s, with {peak_mib} MiB resident at most", flush=True)


if __name__ == "__main__":
    main()
