"""Prints each variant of a kernel that a step needs although warming up did not, and then how many warming up needed.

    python -m support.late_kernels mixtral:Q4 bert:BF16 FOLDER

A folder is a model whose vision tower is tried. Nothing is compiled or run. Like compiling.py, whose models the others
are, it needs a process without TRITON_INTERPRET.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import triton

from support import compiling, towers
from tokenmill.ops.batch import EncoderBatch

USERS = 16
# Each step has so many users decoding, beside prompts of so many tokens.
STEPS = [
    (1, []), (7, []), (13, []), (0, [5]), (0, [18]), (2, [45]), (0, [80]), (5, [100]), (0, [128]), (3, [131]),
    (15, [700]), (0, [4096]), (0, [5] * USERS), (0, [7] * USERS), (1, [17] * (USERS - 1)),
]  # fmt: skip
IMAGE_TOKENS = (1, 2, 5, 12, 35, 150, 700)


def note_instead_of_launching(variants):
    def note(function, *arguments, grid, warmup, **options):
        _, specialization, options = function.device_caches[0][-1](*arguments, **options)
        variants.add(f"{function.__name__} {specialization} {options}")

    compiling.pretend_gpu(90)
    triton.JITFunction.run = note


def run_steps(runner, graph):
    runner._download = lambda tensor: tensor
    for users, prompts in STEPS:
        chunks = np.array([[100, 1, 0]] * users + [[0, tokens, 0] for tokens in prompts], np.int32)
        batch = compiling.batch_of(len(chunks), len(graph.cache_groups))
        batch = replace(batch, token_ids=np.zeros(users + sum(prompts), np.int32), chunks=chunks)
        batch.states = np.array([[0, first, first + count] for first, count, _ in chunks], np.int32)
        if graph.cache_groups:
            runner.launch(batch)
        if graph.encoder or not graph.cache_groups:
            source = EncoderBatch(batch.token_ids, chunks[:, 1], block_table=batch.token_ids)
            runner._start(runner._encoder, source, lambda *_: {})


def encode_images(tower, loaded):
    picture = towers.picture(410, 660)
    for tokens in IMAGE_TOKENS:
        with np.errstate(all="ignore"):  # No kernel runs, so the rows hold whatever was in their memory.
            towers.features_of(loaded, tower.prepare(picture, tower.layout(*picture.size, tokens)))


def warm_up(case):
    """Gives what then runs the users' steps."""
    if Path(case).is_dir():
        return partial(encode_images, *compiling.load_tower(case, max(IMAGE_TOKENS)))
    family, weights = case.split(":")
    graph = compiling.graph_of(family)
    runner = compiling.absent_runner(graph, weights)
    runner.warm_up(USERS)
    return partial(run_steps, runner, graph)


if __name__ == "__main__":
    note_instead_of_launching(variants := set())
    for case in sys.argv[1:]:
        variants.clear()
        serve = warm_up(case)
        warm = set(variants)
        serve()
        print(*sorted(variants - warm), len(warm), sep="\n")
