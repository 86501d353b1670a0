"""Runs one of the scheduler's steps on a stage."""

from array import array

import numpy as np

from tokenmill.ops.backend import Stage
from tokenmill.ops.batch import DRAW, Batch, Samples
from tokenmill.scheduler import Step

Draw = tuple[float, float, float, int, int]  # the fields of DRAW


def run_step(
    stage: Stage, step: Step, draws: list[Draw], num_candidates: int = 0, keep_logits: bool = False
) -> Samples:
    """`draws` has one entry for each chunk that reaches its sequence's last known token, in order."""
    for block, swap_block in step.swap_out:
        stage.swap_out(block, swap_block)
    for swap_block, block in step.swap_in:
        stage.swap_in(swap_block, block)

    token_ids, chunks, block_table, output_rows = (array("i") for _ in range(4))
    for sequence, count in step.chunks:
        chunks.extend((sequence.computed, count, len(block_table)))
        token_ids += sequence.tokens[sequence.computed : sequence.computed + count]
        block_table += sequence.blocks
        if count == sequence.pending:
            output_rows.append(len(token_ids) - 1)
    batch = Batch(
        np.frombuffer(token_ids, np.int32),
        np.frombuffer(chunks, np.int32).reshape(-1, 3),
        np.frombuffer(block_table, np.int32),
        np.frombuffer(output_rows, np.int32),
        np.array(draws, DRAW),
        num_candidates,
        keep_logits,
    )
    return stage.run(batch)
