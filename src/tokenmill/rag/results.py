"""Defines what answering and ingesting return, over HTTP and in Python."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tokenmill.rag.places import Place


@dataclass(frozen=True, kw_only=True)
class Located:
    """Says where a person finds a piece of text. Each kind of file has only some of these places."""

    name: str = ""  # This is the document's id, without the folders if that is an absolute path.
    pages: list[int] = field(default_factory=list, hash=False)  # These count from 1.
    sheet: str | None = None
    slide: int | None = None  # This counts from 1.
    heading: str | None = None  # This has the headings above it too, as in "Leave > Sick days".
    attachment: str | None = None  # This names a file in an e-mail. The other places are then in that file.

    @property
    def place(self) -> Place:
        return Place(
            pages=tuple(self.pages),
            sheet=self.sheet,
            slide=self.slide,
            heading=self.heading,
            attachment=self.attachment,
        )


def place_fields(place: Place) -> dict[str, Any]:
    """Returns a place as the fields of `Located`."""
    return asdict(place) | {"pages": list(place.pages)}


@dataclass(frozen=True, kw_only=True)
class Passage(Located):
    """Holds a piece of a source that the model was given."""

    document_id: str  # The texts that came with the question are "rawText-0" and so on.
    text: str  # This is the source's text[start:end].
    start: int
    end: int
    chunk_index: int | None = None  # These three are None unless a search found the passage.
    score: float | None = None
    relevance: float | None = None
    number: int = 0  # The model cites the passage as [number].
    excerpt: str = ""  # This is the line or two of the text that bear most on the question.
    table_header: str | None = None  # If the text begins within a Markdown table, the model got this before it.


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    passages: list[Passage]  # These are exactly the passages that went into the prompt, the best first.
    warnings: list[str]  # A warning may say, for example, that passages were left out for lack of room.
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    timings: dict[str, float]  # This has the seconds that each stage took.
    found_nothing: bool = False  # If so, no passage was relevant, and the text says that.


@dataclass(frozen=True, kw_only=True)
class Ingested:
    """Says what became of one file, or of one record in a file of documents."""

    id: str
    status: Literal["created", "replaced", "unchanged", "skipped", "removed"]
    chunks: int = 0
    note: str | None = None  # The note says why it was skipped, or what of it was left out.
