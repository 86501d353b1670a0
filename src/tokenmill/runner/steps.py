"""Runs a step on a runner."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenmill.cache import CacheManager
from tokenmill.ops.backend import ModelRunner
from tokenmill.ops.batch import SAMPLING_ROW, Batch, EncoderBatch, Samples
from tokenmill.scheduler import Step
from tokenmill.types.request import EncoderInput

SamplingRow = tuple[float, float, float, int, float, int]  # It holds the fields of SAMPLING_ROW.
GREEDY: SamplingRow = (0.0, 0.0, 1.0, 0, 0.0, -1)


def scoring(token: int) -> SamplingRow:
    return (0.0, 0.0, 1.0, 0, 0.0, token)


@dataclass(slots=True)
class SamplingMetadata:
    """What a step does with its logits. Its outputs come chunk by chunk: those that score, then those that sample."""

    rows: list[SamplingRow] = field(default_factory=list)  # Each output has one.
    adjustments: list[NDArray[np.void]] = field(default_factory=list)
    masks: dict[int, NDArray[np.uint32]] = field(default_factory=dict)  # The keys are the numbers of the outputs.
    num_candidates: int = 0
    num_top: int = 0
    keep_logits: bool = False


def run_step(runner: ModelRunner, cache: CacheManager, step: Step, rows: list[SamplingRow]) -> Samples:
    prepare_cache(runner, cache, step)
    return runner.run(to_batch(cache, step, SamplingMetadata(rows)))


def prepare_cache(runner: ModelRunner, cache: CacheManager, step: Step) -> None:
    if step.copies:
        runner.copy_blocks(step.copies)
    if step.sources:
        _encode_sources(runner, cache, step)


def to_batch(cache: CacheManager, step: Step, sampling: SamplingMetadata) -> Batch:
    token_ids, chunks, output_rows, sources, states = (array("i") for _ in range(5))
    table = [array("i") for _ in cache.pools]
    for chunk in step.chunks:
        sequence, count = chunk.sequence, chunk.num_tokens
        first, first_row = sequence.computed, len(token_ids)
        if sequence.source:  # Such a model has a single group, so the rows keep one length.
            sources.extend((len(sequence.source), len(table[0])))
            table[0] += cache.source_blocks(sequence.allocation)
        chunks.extend((first, count + len(chunk.draft), len(table[0])))
        for row, own in zip(
            table, cache.table_rows(sequence.allocation, first + count + len(chunk.draft)), strict=True
        ):
            row += own
        if state := cache.recurrent_state(sequence.allocation):
            block, settled = state
            states.extend((block, settled, first + count if chunk.is_sure else settled))
        token_ids += sequence.tokens[first : first + count]
        token_ids.extend(chunk.draft)
        if sequence.is_scoring:
            output_rows.extend(first_row + position - first for position in sequence.scored_positions(count))
        if count == sequence.pending:
            output_rows.extend(range(first_row + count - 1, len(token_ids)))
    batch = Batch(
        np.frombuffer(token_ids, np.int32),
        np.frombuffer(chunks, np.int32).reshape(-1, 3),
        np.frombuffer(b"".join(table), np.int32).reshape(len(table), -1),
        np.frombuffer(output_rows, np.int32),
        np.array(sampling.rows, SAMPLING_ROW),
        sampling.num_candidates,
        sampling.keep_logits,
        np.frombuffer(sources, np.int32).reshape(-1, 2),
        sampling.num_top,
        np.frombuffer(states, np.int32).reshape(-1, 3),
    )
    if sampling.adjustments:
        batch.adjustments = np.concatenate(sampling.adjustments)
    if sampling.masks:
        batch.masked_outputs = np.fromiter(sampling.masks, np.int32)
        batch.masks = np.stack([*sampling.masks.values()])
    return batch


def run_encoder(runner: ModelRunner, inputs: Sequence[EncoderInput]) -> list[NDArray[np.float32]]:
    """Gives the output rows of each input. A graph without a head gives every row, which such inputs must ask for."""
    token_ids, lengths, token_types, output_rows = (array("i") for _ in range(4))
    for each in inputs:
        output_rows.extend(len(token_ids) + row for row in each.output_rows)
        token_ids.extend(each.token_ids)
        token_types.extend(each.token_types or [0] * len(each.token_ids))
        lengths.append(len(each.token_ids))
    ids, sizes, types, wanted = (
        np.frombuffer(each, np.int32) for each in (token_ids, lengths, token_types, output_rows)
    )
    rows = runner.encode(EncoderBatch(ids, sizes, types, wanted))
    assert len(rows) == len(output_rows)
    return np.split(rows, np.cumsum([len(each.output_rows) for each in inputs[:-1]], dtype=int))


def _encode_sources(runner: ModelRunner, cache: CacheManager, step: Step) -> None:
    batch = EncoderBatch(
        np.concatenate([sequence.source for sequence in step.sources]),
        np.array([len(sequence.source) for sequence in step.sources], np.int32),
        block_table=np.concatenate([cache.source_blocks(sequence.allocation) for sequence in step.sources]),
    )
    runner.encode(batch)
