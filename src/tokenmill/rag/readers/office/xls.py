"""Reads the workbooks of Excel 97 to 2003 with xlrd, which knows number formats, fonts and hidden rows."""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import xlrd

from tokenmill.rag.readers.contents import ENCRYPTED, Reading, UnreadableFileError
from tokenmill.rag.readers.inline import Run, Script, in_font, join_runs
from tokenmill.rag.readers.office.number_formats import shown, shown_days
from tokenmill.rag.readers.office.sheets import Position, margin_text, sheet_blocks
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell

_SCRIPTS: dict[int, Script] = {1: "super", 2: "sub"}
_DAYS_TO_1904 = 1462  # Excel for the Mac counted its days from 1904.
# These are the types of the records that xlrd passes over, and the kinds of stream and of object that they give.
_BEGIN, _HEADER, _FOOTER, _OBJECT = 0x809, 0x14, 0x15, 0x5D
_WORKSHEET, _CHART = 0x10, 0x20
_OBJECTS = {8: "pictures", 11: "form controls", 12: "form controls"} | dict.fromkeys((2, 3, 6, 9, 30), "text boxes")


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    # An encrypted XLSX file is wrapped in the older format, under this name.
    if "EncryptedPackage".encode("utf-16-le") in data:
        raise UnreadableFileError(ENCRYPTED)
    # With `on_demand`, the book keeps the stream of its records.
    options = {"formatting_info": True, "ragged_rows": True, "on_demand": True}
    book = xlrd.open_workbook(file_contents=data, logfile=io.StringIO(), **options)
    margins = _read_what_xlrd_skips(book, reading)
    for number, sheet in enumerate(book.sheets()):
        if sheet.visibility:
            reading.leave_out(f"the hidden sheet {sheet.name}")
            continue
        if sheet.cell_note_map:
            reading.leave_out("comments")
        merged = [((top, left), (below - 1, beyond - 1)) for top, below, left, beyond in sheet.merged_cells]
        yield from sheet_blocks(sheet.name, dict(_cells(book, sheet, reading)), merged, [" ".join(margins[number])])


def _read_what_xlrd_skips(book: Any, reading: Reading) -> dict[int, list[str]]:
    """Notes the pictures and charts, and returns the page header and footer of each worksheet by its number."""
    margins: dict[int, list[str]] = defaultdict(list)
    number, stream, at, end = -1, 0, book.base, min(book.base + book.stream_len, len(book.mem))
    while at + 4 <= end:
        record, length = struct.unpack_from("<HH", book.mem, at)
        body, at = book.mem[at + 4 : at + 4 + length], at + 4 + length
        if record == _BEGIN:
            stream = int.from_bytes(body[2:4], "little")
            number += stream == _WORKSHEET
            if stream == _CHART:
                reading.leave_out("charts")
        elif record == _OBJECT and (what := _OBJECTS.get(int.from_bytes(body[4:6], "little"))):
            reading.leave_out(what)
        elif record in (_HEADER, _FOOTER) and body and stream == _WORKSHEET:
            is_unicode = book.biff_version >= 80
            coded = xlrd.biffh.unpack_unicode(body, 0) if is_unicode else body[1:].decode(book.encoding, "replace")
            margins[number] += margin_text(coded).split()
    return margins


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
