"""Holds what the readers of spreadsheets share."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from tokenmill.rag.places import Place
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import EMPTY, Cell, Table

Position = tuple[int, int]  # This is a row and a column.

# These codes set a font, a size, a colour or a side of the page, or stand for something like the page's number.
_MARGIN_CODE = re.compile(r'&(?:(&)|"[^"]*"|\d+|K[\dA-Fa-f+-]{6}|([LCR])|[A-Z])')


def margin_text(coded: str) -> str:
    """Returns the words of one of Excel's page headers or footers."""
    return " ".join(_MARGIN_CODE.sub(lambda code: code[1] or " " * bool(code[2]), coded).split())


def sheet_blocks(
    name: str,
    cells: dict[Position, Cell],
    merged: Iterable[tuple[Position, Position]] = (),
    margins: Iterable[str] = (),
) -> Iterator[Block]:
    """Takes the cells that show text, the corners of merged ranges, and the printed header and footer.

    Only rows and columns that hold something are kept, so a stray cell far away costs nothing.
    """
    if not cells:
        return
    rows: dict[int, dict[int, Cell]] = {}
    for (row, column), cell in cells.items():
        rows.setdefault(row, {})[column] = cell
    columns = sorted({column for _, column in cells})
    last_row = max(rows)
    for (top, left), (bottom, right) in merged:
        if corner := cells.get((top, left)):
            covered = dict.fromkeys((column for column in columns if left <= column <= right), corner)
            for row in filter(rows.__contains__, range(top, min(bottom, last_row) + 1)):
                rows[row] |= covered
    yield from chain([Place(sheet=name), f"Sheet: {name}"], margins)
    yield Table(_dense(rows, columns), is_sheet=True)


def _dense(rows: dict[int, dict[int, Cell]], columns: list[int]) -> Iterator[list[Cell]]:
    for number in sorted(rows):
        if number - 1 not in rows:
            yield []  # A gap may part two tables.
        yield [rows[number].get(column, EMPTY) for column in columns]
