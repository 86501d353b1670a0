"""Reads the workbooks of Excel 97 to 2003 with xlrd, which knows number formats, fonts and hidden rows."""

import io
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import xlrd

from tokenmill.rag.readers.contents import ENCRYPTED, Reading, UnreadableFileError
from tokenmill.rag.readers.inline import Run, Script, in_font, join_runs
from tokenmill.rag.readers.office.number_formats import shown, shown_days
from tokenmill.rag.readers.office.sheets import Position, sheet_blocks
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell

_SCRIPTS: dict[int, Script] = {1: "super", 2: "sub"}
_DAYS_TO_1904 = 1462  # Excel for the Mac counted its days from 1904.


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    # An encrypted XLSX file is wrapped in the older format, under this name.
    if "EncryptedPackage".encode("utf-16-le") in data:
        raise UnreadableFileError(ENCRYPTED)
    book = xlrd.open_workbook(file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    for sheet in book.sheets():
        if sheet.visibility:
            reading.leave_out(f"the hidden sheet {sheet.name}")
            continue
        if sheet.cell_note_map:
            reading.leave_out("comments")
        merged = [((top, left), (below - 1, beyond - 1)) for top, below, left, beyond in sheet.merged_cells]
        yield from sheet_blocks(sheet.name, dict(_cells(book, sheet, reading)), merged)


def _cells(book: Any, sheet: Any, reading: Reading) -> Iterator[tuple[Position, Cell]]:
    hidden_rows = {number for number, row in sheet.rowinfo_map.items() if row.hidden}
    hidden_columns = {number for number, column in sheet.colinfo_map.items() if column.hidden}
    for row in range(sheet.nrows):
        for column, cell in enumerate(sheet.row(row)):
            if cell.value == "":
                continue
            if row in hidden_rows or column in hidden_columns:
                reading.leave_out("hidden or filtered rows" if row in hidden_rows else "hidden columns")
                continue
            style = book.xf_list[cell.xf_index]
            text = _shown(cell, book.format_map[style.format_key].format_str or "General", book.datemode)
            changes = [(0, style.font_index), *sheet.rich_text_runlist_map.get((row, column), ()), (len(text), 0)]
            runs = (
                _run(text[start:end], book.font_list[font], reading) for (start, font), (end, _) in pairwise(changes)
            )
            if text := " ".join(join_runs(runs).split()):
                yield (row, column), Cell(text, is_header=book.font_list[style.font_index].weight > 500)


def _shown(cell: Any, code: str, is_from_1904: bool) -> str:
    if cell.ctype == xlrd.XL_CELL_DATE:
        return shown_days(cell.value + (_DAYS_TO_1904 if is_from_1904 and "y" in code.lower() else 0), code)
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return str(xlrd.error_text_from_code.get(cell.value, "#N/A"))
    return shown(bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value, code)


def _run(text: str, font: Any, reading: Reading) -> Run:
    if text and font.struck_out:
        reading.leave_out("struck-out text")
        return Run("")
    return Run(in_font(text, font.name, reading), _SCRIPTS.get(font.escapement, ""))
