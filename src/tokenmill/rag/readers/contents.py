"""Defines what every reader returns or raises."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.places import PlaceMark

MAX_FILE_BYTES = 64 * 2**20
MAX_TEXT_CHARS = 16 * 2**20  # This is some thirty novels.
ENCRYPTED = "is encrypted. Save a copy without the password."
_MAX_LISTED = 10


@dataclass(frozen=True)
class Contents:
    text: str  # A blank line parts one paragraph, row or record from the next.
    warning: str | None = None  # The warning says what was left out or guessed. The caller adds the file's name.
    places: tuple[PlaceMark, ...] = ()  # These are in the order of the text. `place_of` finds a span's place in them.


@dataclass
class Reading:
    """Holds what a reader is told about one file, and collects what it has to say about it."""

    encoding: str | None = None  # The user gave this, for text that is not Unicode.
    depth: int = 0  # This counts the e-mails that the file is inside.
    _left_out: dict[str, None] = field(default_factory=dict)
    _warnings: dict[str, None] = field(default_factory=dict)

    def leave_out(self, what: str) -> None:
        """Notes something that the text will lack, such as "hidden text"."""
        self._left_out[what] = None

    def warn(self, sentence: str | None) -> None:
        if sentence:
            self._warnings[sentence] = None

    @property
    def warning(self) -> str | None:
        left_out = [f"Left out: {listed(list(self._left_out))}."] if self._left_out else []
        sentences = list(self._warnings)
        if (more := len(sentences) - _MAX_LISTED) > 0:
            sentences[_MAX_LISTED:] = [f"There are {more} more warnings."]
        return " ".join([*left_out, *sentences]) or None


class UnreadableFileError(InvalidRequestError):
    """Has a message that is meant to follow the file's name, as "is empty." does."""

    def __init__(self, message: str) -> None:
        super().__init__(message, param="file", code="unreadable_file")


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise UnreadableFileError(f"is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")
    if not num_bytes:
        raise UnreadableFileError("is empty.")


def check_length(num_chars: int) -> None:
    if num_chars > MAX_TEXT_CHARS:
        raise UnreadableFileError(f"holds more than {MAX_TEXT_CHARS:,} characters of text. Split it.")


def listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(map(str, items[:_MAX_LISTED])) + more
