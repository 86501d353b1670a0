"""Runs a step on a stage."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.backend import Stage
from tokenmill.ops.batch import DRAW, Batch, EncoderBatch, Samples
from tokenmill.scheduler import Step
from tokenmill.types.request import EncoderInput

Draw = tuple[float, float, float, int, int]  # the fields of DRAW
GREEDY: Draw = (0.0, 0.0, 1.0, 0, -1)


def run_step(
    stage: Stage, step: Step, draws: list[Draw], num_candidates: int = 0, keep_logits: bool = False
) -> Samples:
    """`draws` has one entry for each chunk that reaches its sequence's last known token, in order."""
    for block, swap_block in step.swap_out:
        stage.swap_out(block, swap_block)
    for swap_block, block in step.swap_in:
        stage.swap_in(swap_block, block)
    if step.sources:
        _encode_sources(stage, step)

    token_ids, chunks, block_table, output_rows, sources = (array("i") for _ in range(5))
    for sequence, count in step.chunks:
        chunks.extend((sequence.computed, count, len(block_table) + sequence.source_blocks))
        if sequence.source:
            sources.extend((len(sequence.source), len(block_table)))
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
        np.frombuffer(sources, np.int32).reshape(-1, 2),
    )
    return stage.run(batch)


def run_encoder(stage: Stage, inputs: Sequence[EncoderInput]) -> list[NDArray[np.float32]]:
    """The output rows of each input. A graph without a head gives every row, which such inputs must ask for."""
    token_ids, lengths, token_types, output_rows = (array("i") for _ in range(4))
    for each in inputs:
        output_rows.extend(len(token_ids) + row for row in each.output_rows)
        token_ids.extend(each.token_ids)
        token_types.extend(each.token_types or [0] * len(each.token_ids))
        lengths.append(len(each.token_ids))
    rows = stage.encode(
        EncoderBatch(*(np.frombuffer(each, np.int32) for each in (token_ids, lengths, token_types, output_rows)))
    )
    assert len(rows) == len(output_rows)
    return np.split(rows, np.cumsum([len(each.output_rows) for each in inputs[:-1]], dtype=int))


def _encode_sources(stage: Stage, step: Step) -> None:
    batch = EncoderBatch(
        np.concatenate([sequence.source for sequence in step.sources]),
        np.array([len(sequence.source) for sequence in step.sources], np.int32),
        block_table=np.concatenate([sequence.blocks[: sequence.source_blocks] for sequence in step.sources]),
    )
    stage.encode(batch)
