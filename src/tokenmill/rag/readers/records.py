"""Reads JSON Lines and JSON. Each record becomes a paragraph of its fields."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.rag.readers.contents import Contents, UnreadableFileError, join_paragraphs
from tokenmill.rag.readers.plain import decode

_BETWEEN_VALUES = re.compile(r"\s*")


def read_records(data: bytes) -> Contents:
    try:
        return Contents(join_paragraphs("\n".join(_fields(record, "")) for record in parse_records(data)))
    except RecursionError:
        raise UnreadableFileError("nests its values too deeply.") from None


def parse_records(data: bytes, encoding: str | None = None) -> Iterator[Any]:
    """Yields the file's values one after another. The items of a list at the top level are records too."""
    text, decoder, end = decode(data, encoding), json.JSONDecoder(strict=False), 0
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
