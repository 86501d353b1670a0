"""Reads Word's files as XML.

python-docx passes over tracked insertions, text boxes and footnotes, and mammoth drops equations and list numbers.
"""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from tokenmill.rag.readers.contents import Reading, UnreadableFileError
from tokenmill.rag.readers.inline import Run, Script, checkbox, in_font, join_runs, numeral
from tokenmill.rag.readers.office.equations import equation_text
from tokenmill.rag.readers.office.graphics import graphic_blocks
from tokenmill.rag.readers.office.package import Package, is_on, value_of
from tokenmill.rag.readers.office.word_numbering import Numbering
from tokenmill.rag.readers.office.word_styles import Properties, Styles
from tokenmill.rag.readers.structure import Block, Heading, to_line
from tokenmill.rag.readers.tables import EMPTY, MAX_COLUMNS, Cell, Table

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_SCRIPTS: dict[str, Script] = {"superscript": "super", "subscript": "sub"}
# These hold no visible text, but properties, a second copy for older programs, or a guide to pronunciation.
_NOT_TEXT = ("pPr", "rPr", "sdtPr", "tcPr", "sectPr", "Fallback", "rt")
_LEFT_OUT = {
    "del": "tracked deletions",
    "moveFrom": "tracked deletions",
    "commentReference": "comments",
    "object": "embedded objects",
    "altChunk": "embedded objects",
    "imagedata": "pictures",
    "pic": "pictures",
}


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    package = Package(data)
    # The part with the body is document2.xml if Word for the web wrote it.
    names = sorted(name for name in package.names if name.startswith("word/document") and name.endswith(".xml"))
    if not names:
        raise UnreadableFileError("is a ZIP archive, but not a Word document.")
    yield from _Document(package, names[0], reading).read()


class _Document:
    def __init__(self, package: Package, name: str, reading: Reading) -> None:
        self._package, self._reading = package, reading
        self._body, self._links = package.xml(name), package.links(name)
        self._styles = Styles(package.xml("word/styles.xml"))
        self._numbering = Numbering(package.xml("word/numbering.xml"), reading)
        self._notes = {
            kind: {note.get("id"): note for note in package.xml(f"word/{kind}s.xml")}
            for kind in ("footnote", "endnote")
        }
        self._num_notes = {"footnote": 0, "endnote": 0}
        self._in_code: list[bool] = []  # For each open field, this says whether its code or its result comes next.
        # White text can be read on a picture or a coloured page.
        self._has_backdrop = any(self._body.find(path) is not None for path in ("background", ".//anchor", ".//pict"))

    def read(self) -> Iterator[Block]:
        """Gives the pages' headers and footers once, at the top, where no heading claims them."""
        references = (each for each in self._body.iter() if each.tag in ("headerReference", "footerReference"))
        names = dict.fromkeys(self._links.get(each.get("id", ""), "") for each in references)
        lines = (to_line(self._blocks(self._package.xml(name), on_page=False), self._reading) for name in names)
        yield from dict.fromkeys(line for line in lines if not line.isdecimal())
        yield from self._blocks(self._body, on_page=not self._has_backdrop)

    def _blocks(self, parent: Element, on_page: bool) -> Iterator[Block]:
        """`on_page` says that nothing but white paper is behind the text."""
        for element in parent:
            if element.tag == "p":
                yield from self._paragraph(element, on_page)
            elif element.tag == "tbl":
                yield from self._table(element)
            elif self._is_seen(element):
                yield from self._blocks(element, on_page)

    def _is_seen(self, element: Element) -> bool:
        if element.tag in _LEFT_OUT:
            self._reading.leave_out(_LEFT_OUT[element.tag])
            return False
        is_prompt = element.tag == "sdt" and is_on(value_of(element, "sdtPr/showingPlcHdr"))  # "Click to enter text."
        return element.tag not in _NOT_TEXT and not is_prompt

    def _paragraph(self, paragraph: Element, on_page: bool) -> Iterator[Block]:
        properties = self._styles.of_paragraph(paragraph)
        style = properties.get("pStyle", "")
        after: list[Block] = []  # Notes and text boxes follow the paragraph that they belong to.
        text = join_runs(self._runs(paragraph, style, on_page and "shd" not in properties, after)).strip()
        mark = self._styles.of_run(paragraph.find("pPr/rPr"), style)
        if text or not any(is_on(mark.get(name)) for name in ("del", "moveFrom", "vanish")):
            label = self._numbering.next_label(properties.get("numId", ""), properties.get("ilvl", ""), style)
            text = f"{label} {text}" if label and text else text
        level = int(properties.get("outlineLvl", 9))
        yield Heading(level + 1, text) if level < 9 else text
        yield from after

    def _runs(self, parent: Element, style: str, on_page: bool, after: list[Block]) -> Iterator[Run]:
        for element in parent:
            if element.tag == "r":
                properties = self._styles.of_run(element.find("rPr"), style)
                unseen = _why_unseen(properties, on_page)
                for child in element:
                    if child.tag == "fldChar":
                        yield Run(self._field(child))
                    elif unseen and child.tag != "rPr":
                        self._reading.leave_out(unseen)
                    elif not any(self._in_code):
                        yield from self._content(child, properties, style, after)
            elif element.tag in ("oMath", "oMathPara"):
                yield Run(equation_text(element))
            elif element.tag == "txbxContent":
                after += self._blocks(element, on_page=False)
            elif element.tag == "graphicData" and any(child.tag in ("chart", "relIds") for child in element):
                after += graphic_blocks(element, lambda link: self._package.xml(self._links[link]), self._reading)
            elif element.tag == "textpath":  # This is a watermark, such as DRAFT.
                after.append(element.get("string", ""))
            elif self._is_seen(element):
                yield from self._runs(element, style, on_page, after)

    def _content(self, element: Element, properties: Properties, style: str, after: list[Block]) -> Iterator[Run]:
        script = _script(properties)
        if element.tag == "t":
            yield Run(in_font(element.text or "", properties.get("rFonts", ""), self._reading), script)
        elif element.tag == "sym":
            yield Run(in_font(chr(int(element.get("char", "20"), 16)), element.get("font", ""), self._reading), script)
        elif element.tag in _CHARACTERS:
            yield Run(_CHARACTERS[element.tag])
        elif (kind := element.tag.removesuffix("Reference")) in self._notes:
            if (note := self._notes[kind].pop(element.get("id"), None)) is not None:
                self._num_notes[kind] += 1
                label = f"[{numeral(self._num_notes[kind], '1' if kind == 'footnote' else 'i')}]"
                after.append(f"{label} {to_line(self._blocks(note, on_page=False), self._reading)}")
                yield Run(label)
        elif self._is_seen(element):
            yield from self._runs(element, style, False, after)

    def _field(self, mark: Element) -> str:
        """Follows a field's marks, and returns the state of a check box or a drop-down list, which have no text."""
        if (kind := mark.get("fldCharType")) == "begin":
            self._in_code.append(True)
        elif kind == "separate":
            self._in_code[-1:] = [False]
        else:
            del self._in_code[-1:]
        if (box := mark.find("ffData/checkBox")) is not None:
            return checkbox(is_on(value_of(box, "checked", value_of(box, "default"))))
        entries = [entry.get("val", "") for entry in mark.iterfind("ffData/ddList/listEntry")]
        chosen = int(value_of(mark, "ffData/ddList/result", value_of(mark, "ffData/ddList/default", "0")))
        return entries[chosen] if chosen < len(entries) else ""

    def _table(self, table: Element) -> Iterator[Block]:
        rows = [(row, list(_inside(row, "tc"))) for row in _inside(table, "tr")]
        if all(len(cells) < 2 for _, cells in rows):  # This is only a frame around text.
            yield from self._blocks(table, on_page=False)
            return
        grid: list[list[Cell]] = []
        for row, cells in rows:
            if row.find("trPr/del") is not None:
                self._reading.leave_out("tracked deletions")
                continue
            is_header = is_on(value_of(row, "trPr/tblHeader")) or (not grid and self._styles.marks_first_row(table))
            line = [EMPTY] * min(int(value_of(row, "trPr/gridBefore", "0")), MAX_COLUMNS)
            for element in cells:
                if value_of(element, "tcPr/vMerge", "restart") != "restart" and grid and len(line) < len(grid[-1]):
                    cell = grid[-1][len(line)]
                elif value_of(element, "tcPr/hMerge", "restart") != "restart" and line:
                    cell = line[-1]
                else:
                    text = to_line(self._blocks(element, on_page=False), self._reading)
                    cell = Cell(text, is_header or self._is_bold(element))
                line += [cell] * min(int(value_of(element, "tcPr/gridSpan", "1")), MAX_COLUMNS)
            grid.append(line)
        yield Table(grid)

    def _is_bold(self, cell: Element) -> bool:
        return all(
            is_on(self._styles.of_run(run.find("rPr"), value_of(paragraph, "pPr/pStyle")).get("b"))
            for paragraph in cell.iter("p")
            for run in paragraph.iter("r")
            if run.findtext("t", "").strip()
        )


def _script(run: Properties) -> Script:
    """Text may also be moved off the line by a number of half points, and then has a size of its own."""
    rise = int(run["position"]) if "sz" in run and run.get("position", "").removeprefix("-").isdecimal() else 0
    return _SCRIPTS.get(run.get("vertAlign", ""), "super" if rise >= 6 else "sub" if rise <= -4 else "")


def _why_unseen(run: Properties, on_page: bool) -> str | None:
    is_white = run.get("color", "").upper() == "FFFFFF" and "shd" not in run and "highlight" not in run
    if is_on(run.get("vanish")) or (on_page and is_white):
        return "hidden text"
    return "struck-out text" if is_on(run.get("strike")) or is_on(run.get("dstrike")) else None


def _inside(parent: Element, tag: str) -> Iterator[Element]:
    """Yields the rows or cells, which content controls may wrap."""
    for element in parent:
        yield from [element] if element.tag == tag else _inside(element, tag)
