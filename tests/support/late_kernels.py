"""Prints each variant of a kernel that a step needs although warming up did not, and then how many warming up needed.

    python -m support.late_kernels mixtral:Q4 bert:BF16

Nothing is compiled or run. Like compiling.py, whose models these are, it needs a process without TRITON_INTERPRET.
"""

import sys
from dataclasses import replace

import numpy as np
import triton

from support import compiling
from tokenmill.ops.batch import EncoderBatch

USERS = 16
# Each step has so many users decoding, beside a prompt of so many tokens.
STEPS = [(1, 0), (7, 0), (13, 0), (0, 5), (0, 18), (2, 45), (0, 80), (5, 100), (0, 128), (3, 131), (15, 700), (0, 4096)]


def note_instead_of_launching(variants):
    def note(function, *arguments, grid, warmup, **options):
        _, specialization, options = function.device_caches[0][-1](*arguments, **options)
        variants.add(f"{function.__name__} {specialization} {options}")

    compiling.pretend_gpu(90)
    triton.JITFunction.run = note


def run_steps(runner, graph):
    runner._download = lambda tensor: tensor
    for users, prompt in STEPS:
        chunks = np.array([[100, 1, 0]] * users + [[0, prompt, 0]] * (prompt > 0), np.int32)
        batch = compiling.batch_of(len(chunks), len(graph.cache_groups))
        batch = replace(batch, token_ids=np.zeros(users + prompt, np.int32), chunks=chunks)
        batch.states = np.array([[0, first, first + count] for first, count, _ in chunks], np.int32)
        if graph.cache_groups:
            runner.launch(batch)
        if graph.encoder or not graph.cache_groups:
            source = EncoderBatch(batch.token_ids, chunks[:, 1], block_table=batch.token_ids)
            runner._start(runner._encoder, source, lambda *_: {})


if __name__ == "__main__":
    note_instead_of_launching(variants := set())
    for family, weights in (case.split(":") for case in sys.argv[1:]):
        graph = compiling.graph_of(family)
        runner = compiling.absent_runner(graph, weights)
        variants.clear()
        runner.warm_up(USERS)
        warm = set(variants)
        run_steps(runner, graph)
        print(*sorted(variants - warm), len(warm), sep="\n")
