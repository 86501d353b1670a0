"""Runs a whole text through a stage that no engine is using."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.ops.backend import Stage
from tokenmill.ops.batch import DRAW, Batch, Samples
from tokenmill.scheduler.sequence import blocks_for

_CHUNK_TOKENS = 128  # each scored token needs a row of logits


def score(
    stage: Stage, token_ids: Sequence[int], first_scored: int = 1, keep_logits: bool = False
) -> Iterator[Samples]:
    """The log-probability of each token from `first_scored` on, given those before it, a chunk at a time."""
    tokens = np.asarray(token_ids, np.int32)
    block_table = np.arange(blocks_for(len(tokens) - 1), dtype=np.int32)
    for start in range(0, len(tokens) - 1, _CHUNK_TOKENS):
        stop = min(start + _CHUNK_TOKENS, len(tokens) - 1)
        predicting = np.arange(max(start, first_scored - 1), stop, dtype=np.int32)
        draws = np.zeros(len(predicting), DRAW)
        draws["given_token"] = tokens[predicting + 1]
        chunk = np.array([[start, stop - start, 0]], np.int32)
        yield stage.run(Batch(tokens[start:stop], chunk, block_table, predicting - start, draws, 0, keep_logits))
