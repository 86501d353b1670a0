"""What answering and ingesting give back, over HTTP and in Python."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A piece of a source that the model was given."""

    document_id: str  # "rawText-0" and so on for the texts that came with the question
    text: str  # the source's text[start:end]
    start: int
    end: int
    chunk_index: int | None = None  # None, like the score, unless a search found it
    score: float | None = None
    number: int = 0  # the model cites it as [number]


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    passages: list[Passage]  # exactly those that went into the prompt, the best first
    warnings: list[str]  # such as that passages were left out for lack of room
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    timings: dict[str, float]  # seconds per step


@dataclass(frozen=True, kw_only=True)
class Ingested:
    """What became of one file, or of one record in a file of documents."""

    id: str
    status: Literal["created", "replaced", "unchanged", "skipped"]
    chunks: int = 0
    note: str | None = None  # why it was skipped, or what of it was left out
