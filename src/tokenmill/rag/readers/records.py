"""Reads JSON Lines and JSON. Each record becomes a paragraph of its fields."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.rag.readers.contents import Reading, UnreadableFileError
from tokenmill.rag.readers.plain import text_of

_BETWEEN_VALUES = re.compile(r"\s*")
_COMMENT_LINE = re.compile(r"^[ \t]*/[/*]", re.MULTILINE)


def read(data: bytes, reading: Reading) -> Iterator[str]:
    text = text_of(data, reading)
    if _COMMENT_LINE.search(text):  # Files such as tsconfig.json have comments, which are worth keeping.
        reading.warn("It has comments, so it was stored as written instead of as records.")
        yield text
        return
    try:
        yield from ("\n".join(_fields(record, "")).strip() for record in _records(text))
    except RecursionError:
        raise UnreadableFileError("nests its values too deeply.") from None


def read_records(data: bytes, reading: Reading) -> Iterator[Any]:
    """Yields the file's records as values, and none for a configuration file with comments."""
    if not _COMMENT_LINE.search(text := text_of(data, reading)):
        yield from _records(text)


def _records(text: str) -> Iterator[Any]:
    """Yields the values one after another. The items of a list at the top level are records too."""
    decoder, end = json.JSONDecoder(strict=False), 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            place, cause = f"line {error.lineno}, column {error.colno}", error.msg.removesuffix(" starting at")
            raise UnreadableFileError(f"is not valid JSON at {place}: {cause}.") from None
        except (ValueError, RecursionError):
            raise UnreadableFileError("nests its values too deeply, or holds too long a number.") from None
        yield from value if isinstance(value, list) else [value]


def _fields(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, name)
    elif value not in (None, ""):
        spelled = value if isinstance(value, str) else json.dumps(value)
        yield f"{name}: {spelled}" if name else spelled
