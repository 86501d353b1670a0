"""What the Python API gives back for an encoder-only model."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    index: int  # This is the document's place in the list that was given.
    score: float  # This is the logistic function of the logit, so it lies between 0 and 1.
    logit: float


@dataclass(frozen=True, kw_only=True)
class MaskCandidate:
    text: str
    token_id: int
    probability: float  # The probabilities of the whole vocabulary add up to 1.
