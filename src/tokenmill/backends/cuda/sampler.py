"""From logits to Samples. It runs outside the CUDA graphs, so those need not know what the requests ask for."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cuda.inputs import Sections
from tokenmill.backends.cuda.kernels.sampling import draw, find_best
from tokenmill.ops.batch import Batch, Samples, mask_words

_LARGEST = torch.finfo(torch.float32).max


def check_sampling_rows(batch: Batch, vocab_size: int) -> None:
    outputs, changes = len(batch.output_rows), batch.adjustments
    limits = [
        (batch.sampling_rows["given_token"].clip(0), vocab_size),
        (changes["token"], vocab_size),
        (changes["output"], outputs),
        (batch.masked_outputs, outputs),
    ]
    if (
        len(batch.sampling_rows) != outputs
        or batch.masks.size != len(batch.masked_outputs) * mask_words(vocab_size)
        or any(len(values) and not 0 <= values.min() <= values.max() < end for values, end in limits)
    ):
        raise ValueError("a draw, an adjustment or a mask is out of range")


def sample(logits: Tensor, batch: Batch, inputs: Sections[Tensor]) -> Tensor:
    """Gives int32 words for `read_samples`, which start with the tokens."""
    starts, sizes = _layout(batch)
    words = logits.new_empty(starts[-1], dtype=torch.int32)
    fields = [
        words[start : start + size].view(torch.float32 if index % 3 else torch.int32)
        for index, (start, size) in enumerate(zip(starts, sizes, strict=False))
    ]
    adjusted, log_totals = _adjusted(logits, inputs), fields[2]
    draw(logits, adjusted, inputs.sampling_rows, *fields[:3])
    if batch.num_candidates:
        find_best(logits, adjusted, log_totals, *fields[3:6])
    if batch.num_top:
        find_best(logits, logits, log_totals, *fields[6:])
    return words


def read_samples(words: NDArray[np.int32], logits: NDArray[np.float32], batch: Batch) -> Samples:
    outputs = len(batch.output_rows)
    fields: list[NDArray[Any]] = [
        words[start : start + size].view(np.float32 if index % 3 else np.int32).reshape(outputs, -1)
        for index, (start, size) in enumerate(zip(*_layout(batch), strict=False))
    ]
    tokens, own, log_totals = fields[:3]
    (candidates, values, candidates_own), (top, _, top_own) = _ranked(*fields[3:6]), _ranked(*fields[6:])
    with np.errstate(invalid="ignore"):  # logits that are not finite are reported as NaN
        logprobs, candidate_logprobs, top_logprobs = (each - log_totals for each in (own, candidates_own, top_own))
    return Samples(tokens[:, 0], logprobs[:, 0], candidates, values, candidate_logprobs, top, top_logprobs, logits)


def _layout(batch: Batch) -> tuple[list[int], list[int]]:
    """Starts and sizes of three fields each for the draws, the candidates and the top: ids, then two of floats."""
    sizes = [len(batch.output_rows) * count for count in (1, batch.num_candidates, batch.num_top) for _ in range(3)]
    return np.cumsum([0, *(size + -size % 4 for size in sizes)]).tolist(), sizes


def _ranked(*fields: NDArray[Any]) -> list[NDArray[Any]]:
    """By the second, the highest first. Equals stay in the order of their ids."""
    if not fields[1].size:
        return [*fields]
    order = np.argsort(-fields[1], axis=1, kind="stable")
    return [np.take_along_axis(field, order, axis=1) for field in fields]


def _adjusted(logits: Tensor, inputs: Sections[Tensor]) -> Tensor:
    if not len(inputs.adjustments) and not len(inputs.masked_outputs):
        return logits
    adjusted = logits.clone()
    if len(inputs.adjustments):
        outputs, tokens = inputs.adjustments.view(-1, 4).T[:2]
        repetition, shift = inputs.adjustments.view(torch.float32).view(-1, 4).T[2:]
        old = logits[outputs, tokens]
        adjusted[outputs, tokens] = (torch.where(old > 0, old / repetition, old * repetition) + shift).clamp(
            max=_LARGEST
        )
    if masked := len(inputs.masked_outputs):
        places = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = (inputs.masks.view(torch.uint8).view(masked, -1, 1) >> places & 1).flatten(1)[:, : logits.shape[1]]
        adjusted[inputs.masked_outputs] = adjusted[inputs.masked_outputs].masked_fill(bits == 0, -torch.inf)
    return adjusted
