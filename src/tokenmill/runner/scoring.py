"""Runs a whole text through a runner that no engine is using."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.ops.backend import ModelRunner
from tokenmill.ops.batch import SAMPLING_ROW, Batch, Samples
from tokenmill.scheduler.sequence import blocks_for

_CHUNK_TOKENS = 128  # each scored token needs a row of logits


def score(
    runner: ModelRunner, token_ids: Sequence[int], first_scored: int = 1, keep_logits: bool = False
) -> Iterator[Samples]:
    """The log-probability of each token from `first_scored` on, given those before it, a chunk at a time."""
    tokens = np.asarray(token_ids, np.int32)
    block_table = np.arange(blocks_for(len(tokens) - 1), dtype=np.int32)
    for start in range(0, len(tokens) - 1, _CHUNK_TOKENS):
        stop = min(start + _CHUNK_TOKENS, len(tokens) - 1)
        predicting = np.arange(max(start, first_scored - 1), stop, dtype=np.int32)
        sampling_rows = np.zeros(len(predicting), SAMPLING_ROW)
        sampling_rows["given_token"] = tokens[predicting + 1]
        chunk = np.array([[start, stop - start, 0]], np.int32)
        yield runner.run(
            Batch(tokens[start:stop], chunk, block_table, predicting - start, sampling_rows, 0, keep_logits)
        )
