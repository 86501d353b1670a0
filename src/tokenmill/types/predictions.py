"""What the Python API gives back for an encoder-only model."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    index: int  # its place in the list that was given
    score: float  # from 0 to 1: the logistic function of the logit
    logit: float


@dataclass(frozen=True, kw_only=True)
class MaskCandidate:
    text: str
    token_id: int
    probability: float  # among the whole vocabulary
