"""Reads Excel's workbooks with openpyxl, which knows number formats, fonts and hidden rows as well as values."""

import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.worksheet._reader import WorkSheetParser

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.inline import Run, Script, in_font, join_runs
from tokenmill.rag.readers.office.number_formats import shown
from tokenmill.rag.readers.office.package import Package, is_on
from tokenmill.rag.readers.office.sheets import Position, margin_text, sheet_blocks
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell

_SCRIPTS: dict[str, Script] = {"superscript": "super", "subscript": "sub"}
# A program that writes formulas does not work them out. Only a formula for text may have an empty result.
_UNCALCULATED = re.compile(rb'<c (?![^<>]*t="str")[^<>]*><f[^<>]*>[^<>]*</f>(?:<v ?/>|<v></v>)?</c>')
_LEFT_OUT = {
    "xl/media/": "pictures",
    "xl/charts/": "charts",
    "xl/embeddings/": "embedded objects",
    "xl/comments": "comments",
}


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    package = Package(data)
    package.check_whole()
    if b"purl.oclc.org/ooxml" in package.archive.read("xl/workbook.xml"):  # openpyxl knows no "Strict Open XML".
        from tokenmill.rag.readers.office import xlsb

        yield from xlsb.read(data, reading)
        return
    _note_what_is_missing(package, reading)
    warnings.filterwarnings("ignore", module="openpyxl")  # It reports each feature that it could not save again.
    workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, rich_text=True, keep_links=False)
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            yield from _sheet(workbook, sheet, reading)
        else:
            reading.leave_out(f"the hidden sheet {sheet.title}")


def _sheet(workbook: Any, sheet: Any, reading: Reading) -> Iterator[Block]:
    """Calls the parser itself. A read-only sheet does not tell what is hidden or merged, and a full one makes an
    object for every position in a merged range, which may be billions.
    """
    with sheet._get_source() as source:
        dates = workbook.epoch, workbook._date_formats, workbook._timedelta_formats
        parser = WorkSheetParser(source, sheet._shared_strings, True, *dates, rich_text=True)
        cells = dict(_cells(parser, sheet, reading))
    ranges = parser.merged_cells.mergeCell if parser.merged_cells else []
    merged = [((each.min_row, each.min_col), (each.max_row, each.max_col)) for each in ranges]
    margins = (parser.HeaderFooter.oddHeader, parser.HeaderFooter.oddFooter) if hasattr(parser, "HeaderFooter") else ()
    texts = (part.text for each in margins if each for part in (each.left, each.center, each.right))
    return sheet_blocks(sheet.title, cells, merged, [" ".join(map(margin_text, filter(None, texts))).strip()])


def _note_what_is_missing(package: Package, reading: Reading) -> None:
    for name in sorted(package.names):
        if name.startswith("xl/worksheets/") and _UNCALCULATED.search(package.archive.read(name)):
            reading.warn("Formulas without a saved result were left out. Open the file in a spreadsheet and save it.")
        elif name.startswith("xl/drawings/") and b"txBody>" in package.archive.read(name):
            reading.leave_out("text boxes")
        elif what := next((what for folder, what in _LEFT_OUT.items() if name.startswith(folder)), None):
            reading.leave_out(what)


def _cells(parser: Any, sheet: Any, reading: Reading) -> Iterator[tuple[Position, Cell]]:
    hidden_columns: list[range] | None = None
    for row, parsed in parser.parse():
        if hidden_columns is None:  # The parser has passed the columns by the time that it gives a row.
            groups = (each for each in parser.column_dimensions.values() if is_on(each.get("hidden")))
            hidden_columns = [range(int(each["min"]), int(each["max"]) + 1) for each in groups]
        is_row_hidden = is_on(parser.row_dimensions.pop(str(row), {}).get("hidden"))
        for cell in (ReadOnlyCell(sheet, **each) for each in parsed if each["value"] is not None):
            if is_row_hidden or any(cell.column in group for group in hidden_columns):
                reading.leave_out("hidden or filtered rows" if is_row_hidden else "hidden columns")
                continue
            pieces = cell.value if isinstance(cell.value, CellRichText) else [shown(cell.value, cell.number_format)]
            if text := " ".join(join_runs(_run(piece, cell.font, reading) for piece in pieces).split()):
                yield (row, cell.column), Cell(text, is_header=bool(cell.font.b))


def _run(piece: Any, font: Any, reading: Reading) -> Run:
    font, name = (piece.font, piece.font.rFont) if isinstance(piece, TextBlock) else (font, font.name)
    if font.strike:
        reading.leave_out("struck-out text")
        return Run("")
    text = str(piece).replace("_x000D_", "")  # openpyxl leaves the escape of a carriage return as it is.
    return Run(in_font(text, name or "", reading), _SCRIPTS.get(font.vertAlign, ""))
