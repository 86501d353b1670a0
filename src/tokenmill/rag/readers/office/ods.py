"""Reads OpenDocument spreadsheets as XML, in which each cell holds the very text that it shows.

calamine would give only their values, without merged cells, number formats and hidden rows.
"""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

from tokenmill.rag.readers.contents import ENCRYPTED, Reading, UnreadableFileError, check_length
from tokenmill.rag.readers.inline import Run, Script, in_font, join_runs
from tokenmill.rag.readers.office.package import Package
from tokenmill.rag.readers.office.sheets import Position, sheet_blocks
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell

Style = dict[str, str]


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    package = Package(data)
    if package.xml("META-INF/manifest.xml").find(".//encryption-data") is not None:
        raise UnreadableFileError(ENCRYPTED)
    content, shared = package.xml("content.xml"), package.xml("styles.xml")
    styles: dict[str | None, Style] = {}
    for style in (*shared.iterfind("styles/style"), *content.iterfind("automatic-styles/style")):
        own = {name: value for properties in style for name, value in properties.items()}
        styles[style.get("name")] = styles.get(style.get("parent-style-name"), {}) | own | style.attrib
    pages = {page.get("name"): page for page in shared.iterfind("master-styles/master-page")}
    if content.find(".//frame") is not None:
        reading.leave_out("pictures and charts")
    if content.find(".//custom-shape") is not None:
        reading.leave_out("text boxes")
    if content.find(".//annotation") is not None:
        reading.leave_out("comments")
    for table in content.iterfind("body/spreadsheet/table"):
        name = table.get("name", "")
        look = styles.get(table.get("style-name"), {})
        if look.get("display") == "false":
            reading.leave_out(f"the hidden sheet {name}")
            continue
        cells = dict(_cells(table, styles, reading))
        spans = ((at, cell) for at, cell in cells.items() if cell.rows * cell.columns > 1)
        merged = [((row, column), (row + cell.rows - 1, column + cell.columns - 1)) for (row, column), cell in spans]
        yield from sheet_blocks(name, cells, merged, [_margins(pages.get(look.get("master-page-name"), []))])


def _margins(page: Iterable[Element]) -> str:
    """Returns the words in a page's header and footer, without fields such as its number."""
    shown = (each for each in page if each.tag in ("header", "footer") and each.get("display") != "false")
    return " ".join(word for each in shown for line in each.iter("p") for word in _typed(line).split())


def _typed(element: Element) -> str:
    inner = ((_typed(child) if child.tag == "span" else " ") + (child.tail or "") for child in element)
    return (element.text or "") + "".join(inner)


def _cells(table: Element, styles: dict[str | None, Style], reading: Reading) -> Iterator[tuple[Position, Cell]]:
    columns = list(_repeated(table.iter("table-column"), "columns"))
    num_chars = 0
    for row_numbers, row in _repeated(table.iter("table-row"), "rows"):
        for column_numbers, element in _repeated(iter(row), "columns"):
            if element.tag != "table-cell" or element.find("p") is None:
                continue
            column = next((each for numbers, each in columns if column_numbers.start in numbers), Element("none"))
            if row.get("visibility", "visible") != "visible" or column.get("visibility", "visible") != "visible":
                reading.leave_out("hidden or filtered rows" if row.get("visibility") else "hidden columns")
                continue
            style = styles.get(element.get("style-name", column.get("default-cell-style-name")), {})
            lines = (join_runs(_runs(paragraph, style, styles, reading)) for paragraph in element.iterfind("p"))
            text = " ".join(" ".join(lines).split())
            if element.get("value-type") == "date" and text:  # 01/02/2030 means two things.
                text = element.get("date-value", text).replace("T", " ")
            check_length(num_chars := num_chars + (len(text) + 2) * len(row_numbers) * len(column_numbers))
            width, height = (int(element.get(f"number-{axis}-spanned", 1)) for axis in ("columns", "rows"))
            fields = text, style.get("font-weight") == "bold", width, height
            if text:
                yield from (((y, x), Cell(*fields)) for y in row_numbers for x in column_numbers)


def _repeated(elements: Iterator[Element], axis: str) -> Iterator[tuple[range, Element]]:
    """Yields each element with the numbers of the rows or columns that it stands for."""
    start = 0
    for element in elements:
        yield range(start, start := start + int(element.get(f"number-{axis}-repeated", 1))), element


def _runs(parent: Element, style: Style, styles: dict[str | None, Style], reading: Reading) -> Iterator[Run]:
    def run(text: str | None) -> Run:
        if text and any(style.get(f"text-line-through-{name}", "none") != "none" for name in ("style", "type")):
            reading.leave_out("struck-out text")
            return Run("")
        position = style.get("text-position", "0")
        script: Script = "sub" if position.startswith(("sub", "-")) else "" if position.startswith("0") else "super"
        return Run(in_font(text or "", style.get("font-name", ""), reading), script)

    yield run(" " if parent.tag in ("s", "tab", "line-break") else parent.text)
    for child in parent:
        yield from _runs(child, style | styles.get(child.get("style-name"), {}), styles, reading)
        yield run(child.tail)
