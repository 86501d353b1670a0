"""Made-up steps that between them need every variant of a program's kernels, so that start-up can compile them all.

Triton compiles a kernel anew for each tile size, and for whether a stride is a multiple of 16. Both follow from the
number of rows. All tokens are 0 and all blocks are the pool's first, so these steps are only for an empty cache.
"""

from collections.abc import Iterator

import numpy as np

from tokenmill.backends.cuda.inputs import Demands
from tokenmill.ops.batch import SAMPLING_ROW, Batch, EncoderBatch
from tokenmill.ops.cache import BLOCK_TOKENS

_DECODING_ROWS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 512)  # The fewer they are, the more parts attention has.
# A product changes its tile or its parts around these. The large ones are for experts, which each get few of the rows.
_PROMPT_ROWS = (16, 32, 64, 96, 112, 128, 256, 512, 1024, 2048)
_CHUNK_TOKENS = 2 * BLOCK_TOKENS  # This is long enough for attention's tall tiles.
_ENCODER_ROWS = 512  # The plan leaves an encoder room for at least so many.


def decoder_rehearsals(demands: Demands, groups: int, max_outputs: int) -> Iterator[Batch]:
    for lengths in _chunk_lengths(demands):
        tokens, zeros = lengths.sum(), np.zeros_like(lengths)
        outputs = min(tokens, max_outputs)
        yield Batch(
            np.zeros(tokens, np.int32),
            np.column_stack([zeros, lengths, zeros]),
            np.zeros((groups, _CHUNK_TOKENS // BLOCK_TOKENS), np.int32),
            np.arange(outputs, dtype=np.int32),
            np.zeros(outputs, SAMPLING_ROW),
            num_top=1,
            sources=np.column_stack([zeros + 1, zeros]),
            states=np.column_stack([zeros, zeros, lengths]),
        )


def encoder_rehearsals(demands: Demands, max_outputs: int) -> Iterator[EncoderBatch]:
    for lengths in _chunk_lengths(demands):
        if (tokens := lengths.sum()) <= _ENCODER_ROWS:
            zeros = np.zeros(tokens, np.int32)
            output_rows = np.arange(min(tokens, max_outputs), dtype=np.int32)
            yield EncoderBatch(zeros, lengths, output_rows=output_rows, block_table=zeros)


def _chunk_lengths(demands: Demands) -> Iterator[np.ndarray]:
    yield from (np.ones(rows, np.int32) for rows in _DECODING_ROWS)
    longest = min([_CHUNK_TOKENS, *(len(allowed) for index, allowed in demands.index_ranges if index == "position")])
    for rows in (even + odd for even in _PROMPT_ROWS for odd in (0, 3)):
        yield np.diff([*range(0, rows, longest), rows]).astype(np.int32)
