"""Defines what every reader returns or raises."""

from collections.abc import Iterable
from dataclasses import dataclass

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.places import PlaceMark

MAX_FILE_BYTES = 64 * 2**20
MAX_TEXT_CHARS = 16 * 2**20  # This is some thirty novels.


@dataclass(frozen=True)
class Contents:
    text: str  # A blank line parts one paragraph, row or record from the next.
    warning: str | None = None  # The warning says what of the file is missing from the text.
    places: tuple[PlaceMark, ...] = ()  # These are in the order of the text. `place_of` finds a span's place in them.


class UnreadableFileError(InvalidRequestError):
    """Has a message that is meant to follow the file's name, as "is empty." does."""

    def __init__(self, message: str) -> None:
        super().__init__(message, param="file", code="unreadable_file")


def join_paragraphs(paragraphs: Iterable[str]) -> str:
    """Joins paragraphs, and fails as soon as they pass the limit, since a small file can spell a vast text."""
    kept, length = [], 0
    for paragraph in filter(None, map(str.strip, paragraphs)):
        kept.append(paragraph)
        check_length(length := length + len(paragraph))
    return "\n\n".join(kept)


def check_length(num_chars: int) -> None:
    if num_chars > MAX_TEXT_CHARS:
        raise UnreadableFileError(f"holds more than {MAX_TEXT_CHARS:,} characters of text. Split it.")
