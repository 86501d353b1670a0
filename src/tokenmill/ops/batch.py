"""One step's input and output, as plain arrays."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# How to choose the token of one output row. Tokens rank by logit, and by id among equals. Top-k comes first; top-p then
# keeps the fewest that hold that share of what is left; min-p drops those that are less than that share as likely as
# the best. Sampling walks the survivors in the order of their ids.
SAMPLING_ROW = np.dtype(
    [
        ("uniform", "f8"),  # in [0, 1)
        ("temperature", "f4"),  # 0: the best token
        ("top_p", "f4"),
        ("top_k", "i4"),  # 0: no limit
        ("min_p", "f4"),
        ("given_token", "i4"),  # -1, or the token to score instead of sampling one
    ],
    align=True,
)

# Changes one logit before a token is chosen: a positive logit is divided by `repetition` and a negative one multiplied,
# and then `shift` is added, all in float32. A shift of -inf bars the token.
ADJUSTMENT = np.dtype([("output", "i4"), ("token", "i4"), ("repetition", "f4"), ("shift", "f4")])

NO_TOKEN = -1  # This is sampled when every token is barred.
MAX_EXTRA_OUTPUTS = 64  # Drafts may add this many rows of logits to a step, and so may the scoring of prompts.


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def _no_indices() -> NDArray[np.int32]:
    return np.empty(0, np.int32)


def _no_features() -> NDArray[np.float32]:
    return np.empty((0, 0), np.float32)


@dataclass(frozen=True, slots=True)
class ImageInputs:
    """What images add to a step. Each array may be empty, and all are for a step of text."""

    rows: NDArray[np.int32] = field(default_factory=_no_indices)  # rising indices into token_ids
    features: NDArray[np.float32] = field(default_factory=_no_features)  # [rows, columns], which ImageRows reads
    # [tokens, 3]: what a Rotary with axes turns by. If it is empty, a token's position stands for all three.
    coordinates: NDArray[np.int32] = field(default_factory=_no_indices)
    # [tokens]: how many of the next tokens each one sees, where a Scoring looks ahead. They lie in its own chunk,
    # and no token sees further than the one after it does.
    lookahead: NDArray[np.int32] = field(default_factory=_no_indices)


NO_IMAGES = ImageInputs()


@dataclass(slots=True)
class Batch:
    token_ids: NDArray[np.int32]  # [tokens], chunk after chunk
    chunks: NDArray[np.int32]  # [sequences, 3]: first position, tokens, where its blocks start in block_table
    # [groups, entries]. A chunk has an entry for every 16 positions from 0 to its end, at the same place in each row.
    # An entry that its window has passed is NO_BLOCK. The recurrent group's entries name the snapshots to write.
    block_table: NDArray[np.int32]
    output_rows: NDArray[np.int32]  # [outputs], rising indices into token_ids; a chunk may have none, or several
    sampling_rows: NDArray[np.void]  # [outputs] of SAMPLING_ROW
    num_candidates: int = 0
    keep_logits: bool = False
    # For cross-attention, [sequences, 2]: how many tokens were encoded, and where their blocks start in row 0.
    sources: NDArray[np.int32] = field(default_factory=_no_indices)
    num_top: int = 0
    # For recurrent layers, [sequences, 3]: the state's block, how many tokens it has settled, and how many it is to
    # have settled after this step. Later tokens are a draft, so the state only notes their inputs in its journal.
    states: NDArray[np.int32] = field(default_factory=_no_indices)
    # In the order of their outputs; a token stands at most once for each output.
    adjustments: NDArray[np.void] = field(default_factory=lambda: np.empty(0, ADJUSTMENT))
    masked_outputs: NDArray[np.int32] = field(default_factory=_no_indices)  # rising
    # [masked outputs, mask_words]: token t is barred unless bit t % 32 of word t // 32 is set.
    masks: NDArray[np.uint32] = field(default_factory=lambda: np.empty((0, 0), np.uint32))
    images: ImageInputs = NO_IMAGES


@dataclass(slots=True)
class EncoderBatch:
    """Whole sequences."""

    token_ids: NDArray[np.int32]  # [tokens], sequence after sequence
    lengths: NDArray[np.int32]  # [sequences]
    token_types: NDArray[np.int32] = field(default_factory=_no_indices)  # [tokens]; if empty, all are 0
    output_rows: NDArray[np.int32] = field(default_factory=_no_indices)  # for SelectOutputs: indices into token_ids
    # For StoreSource: just enough of the first pool's blocks for each sequence, one sequence after another.
    block_table: NDArray[np.int32] = field(default_factory=_no_indices)
    images: ImageInputs = NO_IMAGES  # A vision tower's tokens are patches, and all of them have features.


@dataclass(slots=True)
class Samples:
    """Adjustments and masks decide the tokens and the candidates. Log-probabilities and logits are the model's own."""

    tokens: NDArray[np.int32]  # [outputs]
    logprobs: NDArray[np.float32]  # [outputs], at temperature 1; NaN where any logit is not finite
    candidate_ids: NDArray[np.int32]  # [outputs, num_candidates], the best first
    candidate_logits: NDArray[np.float32]  # as adjusted; -inf, and then the id means nothing, past the last allowed
    candidate_logprobs: NDArray[np.float32]
    top_ids: NDArray[np.int32]  # [outputs, num_top], the most likely first
    top_logprobs: NDArray[np.float32]
    logits: NDArray[np.float32]  # [outputs, vocabulary], or [outputs, 0] unless asked for

    @classmethod
    def allocate(cls, batch: Batch, vocab_size: int) -> "Samples":
        rows = len(batch.output_rows)
        return cls(
            np.empty(rows, np.int32),
            np.empty(rows, np.float32),
            np.empty((rows, batch.num_candidates), np.int32),
            np.empty((rows, batch.num_candidates), np.float32),
            np.empty((rows, batch.num_candidates), np.float32),
            np.empty((rows, batch.num_top), np.int32),
            np.empty((rows, batch.num_top), np.float32),
            np.empty((rows, vocab_size if batch.keep_logits else 0), np.float32),
        )
