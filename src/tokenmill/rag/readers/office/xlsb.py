"""Reads XLSB and "Strict Open XML" workbooks with calamine, which gives their values but not how they look."""

import io
from collections.abc import Iterator
from typing import cast

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.office.number_formats import shown
from tokenmill.rag.readers.office.package import Package
from tokenmill.rag.readers.office.sheets import sheet_blocks
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    Package(data).check_whole()
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    reading.warn(
        "Only values can be read from this format, so 15% is stored as 0.15, and hidden rows and struck-out cells are "
        "stored too. Save it as an ordinary XLSX workbook to have it read as it looks."
    )
    for about in workbook.sheets_metadata:
        if about.visible != SheetVisibleEnum.Visible:
            reading.leave_out(f"the hidden sheet {about.name}")
        elif about.typ == SheetTypeEnum.WorkSheet:
            sheet = workbook.get_sheet_by_name(about.name, load_merged_cells=True)
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            cells = {
                (row, column): Cell(text)
                for row, values in enumerate(cast(list[list[object]], rows))
                for column, value in enumerate(values)
                if (text := " ".join(shown(value.value if isinstance(value, CellError) else value).split()))
            }
            yield from sheet_blocks(about.name, cells, sheet.merged_cell_ranges)
