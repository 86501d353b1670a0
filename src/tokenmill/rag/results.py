"""Defines what answering and ingesting return, over HTTP and in Python."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Passage:
    """Holds a piece of a source that the model was given."""

    document_id: str  # The texts that came with the question are "rawText-0" and so on.
    text: str  # This is the source's text[start:end].
    start: int
    end: int
    chunk_index: int | None = None  # This and the score are None unless a search found the passage.
    score: float | None = None
    number: int = 0  # The model cites the passage as [number].


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    passages: list[Passage]  # These are exactly the passages that went into the prompt, the best first.
    warnings: list[str]  # A warning may say, for example, that passages were left out for lack of room.
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    timings: dict[str, float]  # This has the seconds that each stage took.


@dataclass(frozen=True, kw_only=True)
class Ingested:
    """Says what became of one file, or of one record in a file of documents."""

    id: str
    status: Literal["created", "replaced", "unchanged", "skipped"]
    chunks: int = 0
    note: str | None = None  # The note says why it was skipped, or what of it was left out.
