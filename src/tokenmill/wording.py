"""Prepares numbers and outside text for people to read, in the same way in commands, reports and the log."""

import csv
import io
import json
from collections.abc import Iterable, Mapping

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def counted(number: float, noun: str) -> str:
    """Returns a phrase such as "1 token" or "2,048 tokens". The noun's plural must be formed with an s."""
    return f"{round(number):,} {noun}{'' if number == 1 else 's'}"


def escaped(text: str) -> str:
    """Spells out, as JSON does, every character that could start a new line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)


def csv_text(columns: Iterable[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Returns a CSV file with a header. A row that lacks a column leaves its cell empty."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns := list(columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """Keeps outside text from becoming a spreadsheet's formula, even where a semicolon starts a new cell."""
    if isinstance(value, str):
        return ";".join(
            f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in value.split(";")
        )
    return round(value, 6) if isinstance(value, float) else value
