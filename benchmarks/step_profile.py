"""Where a step's time goes, op by op, and how close it comes to the memory bandwidth. The tool for tuning kernels.

    python benchmarks/step_profile.py model.gguf 1x1@64 16x1@160 1x512@0 1x1@4096

Each case is SEQUENCESxTOKENS@CONTEXT. The best of several runs counts, since noise only ever adds time.
"""

import argparse
import re
import time
from collections import Counter

import numpy as np

from tokenmill.cache import CacheManager
from tokenmill.config.machine import usable_cores
from tokenmill.config.settings import ModelSettings
from tokenmill.ops.cache import BLOCK_TOKENS
from tokenmill.runner.blueprint import make_blueprint
from tokenmill.runner.budget import pool_sizes
from tokenmill.runner.loading import Allowance, load_shard
from tokenmill.runner.steps import run_step
from tokenmill.scheduler import Chunk, Sequence, Step

SAMPLING_ROW = (0.5, 1.0, 0.95, 40, 0.0, -1)


def profile(
    runner, cache: CacheManager, sequences: int, tokens: int, context: int, seconds: float
) -> tuple[float, Counter]:
    step, random = Step(), np.random.default_rng(0)
    for _ in range(sequences):
        sequence = Sequence(random.integers(1000, 30000, context + tokens).tolist(), is_shared=False)
        sequence.computed = context  # The cache holds zeros, which cost as much to read as anything else.
        cache.admit(sequence.allocation, 0, context + tokens, [])
        for position in range(0, context, BLOCK_TOKENS):  # A window gives its blocks back on the way.
            cache.commit(sequence.allocation, cache.allocate(sequence.allocation, position), context)
        cache.allocate(sequence.allocation, context + tokens)
        cache.commit(sequence.allocation, context, context)
        step.chunks.append(Chunk(sequence, tokens))

    runs, deadline = [], time.perf_counter() + seconds
    while len(runs) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run_step(runner, cache, step, [SAMPLING_ROW] * sequences)
        runs.append((time.perf_counter() - start, runner.traces()))
    best_s, traces = min(runs, key=lambda run: run[0])
    return best_s, sum((Counter({trace.name: trace.seconds}) for trace in traces), Counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("cases", nargs="+", type=lambda case: tuple(map(int, re.split("[x@]", case))))
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--kv-cache", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1.5, help="per case")
    args = parser.parse_args()

    model = ModelSettings(source=args.model, weights=args.weights, kv_cache=args.kv_cache)
    blueprint, users = make_blueprint(model), max(sequences for sequences, _, _ in args.cases)
    most_tokens = max(sequences * (context + tokens + 2 * BLOCK_TOKENS) for sequences, tokens, context in args.cases)
    pools = pool_sizes(blueprint, most_tokens, users)
    loaded = load_shard(blueprint, 0, pools, Allowance(args.threads or usable_cores()))
    backend, runner = loaded.backend, loaded.runner
    for group, blocks in enumerate(pools.blocks):
        for block in range(blocks):  # Untouched pages would all be the same page, and always in the processor's cache.
            runner.write_block(group, block, np.zeros(runner.block_bytes[group], np.uint8))
    print(
        f"{backend.instruction_set}, {backend.threads} threads, reads {runner.measure_read_bandwidth() / 1e9:.1f} GB/s"
    )
    for sequences, tokens, context in args.cases:
        cache = CacheManager(blueprint.graph.cache_groups, pools)
        best_s, by_op = profile(runner, cache, sequences, tokens, context, args.seconds)
        print(
            f"{sequences}x{tokens}@{context}: {1000 * best_s:.2f} ms, {sequences * tokens / best_s:.1f} tokens/s, "
            f"weights at {runner.weight_bytes_read / best_s / 1e9:.1f} GB/s\n   ",
            ", ".join(f"{name} {1000 * spent:.2f}" for name, spent in by_op.most_common(8)),
        )


if __name__ == "__main__":
    main()
