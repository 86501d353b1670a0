"""Where a step's time goes, op by op, and how close it comes to the memory bandwidth. The tool for tuning kernels.

    python benchmarks/step_profile.py model.gguf 1x1@64 16x1@160 1x512@0 1x1@4096

Each case is SEQUENCESxTOKENS@CONTEXT. The best of several runs counts, since noise only ever adds time.
"""

import argparse
import re
import time
from collections import Counter

import numpy as np

from tokenmill.config.machine import usable_cores
from tokenmill.config.settings import ModelSettings
from tokenmill.ops.backend import BLOCK_TOKENS, KvPool
from tokenmill.runner.blueprint import make_blueprint
from tokenmill.runner.loading import Allowance, load_shard
from tokenmill.runner.steps import run_step
from tokenmill.scheduler import Scheduler, Sequence

SAMPLING_ROW = (0.5, 1.0, 0.95, 40, 0.0, -1)


def profile(runner, pool: KvPool, sequences: int, tokens: int, context: int, seconds: float) -> tuple[float, Counter]:
    scheduler, random = Scheduler(pool.blocks, 0, sequences), np.random.default_rng(0)
    for _ in range(sequences):
        scheduler.add(Sequence(random.integers(1000, 30000, context + tokens).tolist()))
    step = scheduler.schedule(sequences * (context + tokens))
    for sequence, _ in step.chunks:
        sequence.computed = context  # the cache holds zeros, which cost as much to read as anything else
    step.chunks = [(sequence, tokens) for sequence, _ in step.chunks]

    runs, deadline = [], time.perf_counter() + seconds
    while len(runs) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run_step(runner, step, [SAMPLING_ROW] * sequences)
        runs.append((time.perf_counter() - start, runner.traces()))
    best_s, traces = min(runs, key=lambda run: run[0])
    return best_s, sum((Counter({trace.name: trace.seconds}) for trace in traces), Counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("cases", nargs="+", type=lambda case: tuple(map(int, re.split("[x@]", case))))
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--kv-cache", default="F16")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1.5, help="per case")
    args = parser.parse_args()

    model = ModelSettings(source=args.model, weights=args.weights, kv_cache=args.kv_cache)
    blocks = max(sequences * ((context + tokens) // BLOCK_TOKENS + 2) for sequences, tokens, context in args.cases)
    pool = KvPool(args.kv_cache, blocks, swap_blocks=1)
    loaded = load_shard(make_blueprint(model), 0, pool, Allowance(args.threads or usable_cores()))
    backend, runner = loaded.backend, loaded.runner
    for block in range(blocks):
        runner.swap_in(0, block)  # untouched pages would all be the same page, and always in cache
    print(
        f"{backend.instruction_set}, {backend.threads} threads, reads {runner.measure_read_bandwidth() / 1e9:.1f} GB/s"
    )
    for sequences, tokens, context in args.cases:
        best_s, by_op = profile(runner, pool, sequences, tokens, context, args.seconds)
        print(
            f"{sequences}x{tokens}@{context}: {1000 * best_s:.2f} ms, {sequences * tokens / best_s:.1f} tokens/s, "
            f"weights at {runner.weight_bytes / best_s / 1e9:.1f} GB/s\n   ",
            ", ".join(f"{name} {1000 * spent:.2f}" for name, spent in by_op.most_common(8)),
        )


if __name__ == "__main__":
    main()
