"""Reads Excel's workbooks with openpyxl, which knows number formats, fonts and hidden rows as well as values."""

import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.cell.rich_text import CellRichText, TextBlock

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.inline import Run, Script, in_font, join_runs
from tokenmill.rag.readers.office.number_formats import shown
from tokenmill.rag.readers.office.package import Package
from tokenmill.rag.readers.office.sheets import Position, sheet_blocks
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell

_SCRIPTS: dict[str, Script] = {"superscript": "super", "subscript": "sub"}
# A program that writes formulas does not work them out. Only a formula for text may have an empty result.
_UNCALCULATED = re.compile(rb'<c (?![^<>]*t="str")[^<>]*><f[^<>]*>[^<>]*</f>(?:<v ?/>|<v></v>)?</c>')
_LEFT_OUT = {"xl/media/": "pictures", "xl/charts/": "charts", "xl/embeddings/": "embedded objects"}


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    package = Package(data)
    package.check_whole()
    if b"purl.oclc.org/ooxml" in package.archive.read("xl/workbook.xml"):  # openpyxl knows no "Strict Open XML".
        from tokenmill.rag.readers.office import xlsb

        yield from xlsb.read(data, reading)
        return
    _note_what_is_missing(package, reading)
    with warnings.catch_warnings(action="ignore"):  # It reports each feature that it could not save again.
        workbook = openpyxl.load_workbook(io.BytesIO(data), data_only=True, rich_text=True, keep_links=False)
    for sheet in workbook.worksheets:
        if sheet.sheet_state != "visible":
            reading.leave_out(f"the hidden sheet {sheet.title}")
            continue
        merged = [((each.min_row, each.min_col), (each.max_row, each.max_col)) for each in sheet.merged_cells.ranges]
        margins = (
            part.text for each in (sheet.oddHeader, sheet.oddFooter) for part in (each.left, each.center, each.right)
        )
        printed = " ".join(re.sub(r"&(&?)[A-Z]?", r"\1", text) for text in margins if text)
        yield from sheet_blocks(sheet.title, _cells(sheet, reading), merged, [printed.strip()])


def _note_what_is_missing(package: Package, reading: Reading) -> None:
    for name in sorted(package.names):
        if name.startswith("xl/worksheets/") and _UNCALCULATED.search(package.archive.read(name)):
            reading.warn("Formulas without a saved result were left out. Open the file in a spreadsheet and save it.")
        elif name.startswith("xl/drawings/") and b"txBody>" in package.archive.read(name):
            reading.leave_out("text boxes")
        elif what := next((what for folder, what in _LEFT_OUT.items() if name.startswith(folder)), None):
            reading.leave_out(what)


def _cells(sheet: Any, reading: Reading) -> dict[Position, Cell]:
    hidden_rows = {number for number, row in sheet.row_dimensions.items() if row.hidden}
    groups = (each for each in sheet.column_dimensions.values() if each.hidden)
    hidden_columns = {number for each in groups for number in range(each.min, each.max + 1)}
    cells = {}
    # The public `iter_rows` would make a cell for every position up to the farthest one.
    for (row, column), cell in sheet._cells.items():
        if cell.comment:
            reading.leave_out("comments")
        if cell.value is None:
            continue
        if row in hidden_rows or column in hidden_columns:
            reading.leave_out("hidden or filtered rows" if row in hidden_rows else "hidden columns")
            continue
        font = cell.font
        pieces = cell.value if isinstance(cell.value, CellRichText) else [shown(cell.value, cell.number_format)]
        if text := " ".join(join_runs(_run(piece, font, reading) for piece in pieces).split()):
            cells[row, column] = Cell(text, is_header=bool(font.b))
    return cells


def _run(piece: Any, font: Any, reading: Reading) -> Run:
    font, name = (piece.font, piece.font.rFont) if isinstance(piece, TextBlock) else (font, font.name)
    if font.strike:
        reading.leave_out("struck-out text")
        return Run("")
    text = str(piece).replace("_x000D_", "")  # openpyxl leaves the escape of a carriage return as it is.
    return Run(in_font(text, name or "", reading), _SCRIPTS.get(font.vertAlign, ""))
