"""Reads PowerPoint's slides from top to bottom, each with its notes."""

import io
import re
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from pptx import Presentation
from pptx.slide import Slide

from tokenmill.rag.places import Place
from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.inline import Run, Script, in_font, join_runs, numeral
from tokenmill.rag.readers.office.equations import equation_text
from tokenmill.rag.readers.office.graphics import graphic_blocks
from tokenmill.rag.readers.office.package import Package, is_on, parse_xml
from tokenmill.rag.readers.structure import Block, Heading, to_line
from tokenmill.rag.readers.tables import Cell, Table

_NUMBER_STYLES = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_PUNCTUATION = {"ParenBoth": "({})", "ParenR": "{})", "Plain": "{}"}
_SHAPES = ("sp", "grpSp", "graphicFrame", "pic", "AlternateContent")


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    Package(data).check_whole()
    presentation = Presentation(io.BytesIO(data))
    size = presentation.slide_width or 0, presentation.slide_height or 0
    backdrops_read: set[str] = set()
    for number, slide in enumerate(presentation.slides, 1):
        # python-pptx has no shapes for equations and SmartArt, and no properties for scripts and list numbers.
        xml = parse_xml(slide.part.blob)
        if not is_on(xml.get("show", "1")):
            reading.leave_out(f"the hidden slide {number}")
            continue
        yield Place(slide=number)
        yield from _Slide(slide, size, reading).shapes(xml.findall("cSld/spTree/*"), is_top=True)
        yield from _backdrop(slide, xml, backdrops_read, reading)
        if any(link.reltype.endswith("/comments") for link in slide.part.rels.values()):
            reading.leave_out("comments")
        if slide.has_notes_slide:
            notes = parse_xml(slide.notes_slide.part.blob).iterfind(".//ph[@type='body']/../../../txBody")
            if text := "\n".join(line for body in notes for line in _lines(body, reading)):
                yield f"Notes: {text}"


def _backdrop(slide: Slide, xml: Element, done: set[str], reading: Reading) -> Iterator[str]:
    """Yields the words that a layout or a master puts on its slides, such as "Draft", once for the first of them."""
    for behind in (slide.slide_layout, slide.slide_layout.slide_master):
        if not is_on(xml.get("showMasterSp", "1")) or behind.part.partname in done:
            return
        done.add(behind.part.partname)
        xml = parse_xml(behind.part.blob)
        for shape in xml.iter("sp"):
            is_prompt = shape.find("nvSpPr/nvPr/ph") is not None  # A placeholder here says "Click to add text".
            is_hidden = any(is_on(each.get("hidden")) for each in shape.iter("cNvPr"))
            if not (is_prompt or is_hidden) and shape.find("txBody//r") is not None:
                yield "\n".join(_lines(shape, reading))


class _Slide:
    def __init__(self, slide: Slide, size: tuple[int, int], reading: Reading) -> None:
        self._part, self._size, self._reading = slide.part, size, reading
        # A placeholder takes its position from the slide's layout.
        placeholders: Any = slide.placeholders
        self._inherited = {str(each.shape_id): (each.top or 0, each.left or 0) for each in placeholders}

    def shapes(self, shapes: list[Element], is_top: bool = False) -> Iterator[Block]:
        for shape in sorted((each for each in shapes if each.tag in _SHAPES), key=self._order):
            identity = shape.find("*/cNvPr")
            if (identity is not None and is_on(identity.get("hidden"))) or (is_top and self._is_outside(shape)):
                if shape.find(".//t") is not None:
                    self._reading.leave_out("hidden text")
            elif shape.tag in ("grpSp", "AlternateContent"):
                yield from self.shapes(shape.findall("Choice/*") or list(shape))
            elif shape.tag == "pic":
                self._reading.leave_out("pictures")
            elif (table := shape.find("graphic/graphicData/tbl")) is not None:
                yield self._table(table)
            elif (graphic := shape.find("graphic/graphicData")) is not None:
                yield from graphic_blocks(graphic, self._linked, self._reading)
            elif (body := shape.find("txBody")) is not None and _role(shape) != "sldNum":
                text = "\n".join(_lines(body, self._reading))
                yield Heading(1, text) if _is_title(shape) else text

    def _order(self, shape: Element) -> tuple[bool, tuple[int, int]]:
        offset, identity = shape.find(".//off"), shape.find(".//cNvPr")
        if offset is not None:
            return not _is_title(shape), (int(offset.get("y", 0)), int(offset.get("x", 0)))
        return not _is_title(shape), self._inherited.get("" if identity is None else identity.get("id", ""), (0, 0))

    def _is_outside(self, shape: Element) -> bool:
        offset, extent = shape.find(".//xfrm/off"), shape.find(".//xfrm/ext")
        return offset is not None and extent is not None and any(
            int(offset.get(axis, 0)) > size > 0 or int(offset.get(axis, 0)) + int(extent.get(f"c{axis}", 0)) < 0
            for axis, size in zip("xy", self._size, strict=True)
        )  # fmt: skip

    def _linked(self, link: str) -> Element:
        return parse_xml(self._part.related_part(link).blob)

    def _table(self, table: Element) -> Table:
        has_header = any(is_on(each.get("firstRow")) for each in table.iterfind("tblPr"))
        rows: list[list[Cell]] = []
        for row in table.iterfind("tr"):
            cells: list[Cell] = []
            for element in row.iterfind("tc"):
                if is_on(element.get("hMerge")) and cells:
                    cells.append(cells[-1])
                elif is_on(element.get("vMerge")) and rows:
                    cells.append(rows[-1][len(cells)])
                else:
                    cells.append(Cell(to_line(_lines(element, self._reading), self._reading), has_header and not rows))
            rows.append(cells)
        return Table(rows)


def _role(shape: Element) -> str | None:
    placeholder = shape.find("nvSpPr/nvPr/ph")
    return None if placeholder is None else placeholder.get("type")


def _is_title(shape: Element) -> bool:
    return _role(shape) in ("title", "ctrTitle")


def _lines(body: Element, reading: Reading) -> Iterator[str]:
    counts: dict[int, tuple[dict[str, str], int]] = {}  # For each level, this has a list's scheme and its last number.
    for paragraph in body.iter("p"):
        if not (text := join_runs(_runs(paragraph, reading)).strip()):
            continue
        level = next((int(each.get("lvl", 0)) for each in paragraph.iterfind("pPr")), 0)
        before = counts.get(level)
        counts = {each: count for each, count in counts.items() if each < level}
        if (scheme := paragraph.find("pPr/buAutoNum")) is not None:
            number = before[1] + 1 if before and before[0] == scheme.attrib else int(scheme.get("startAt", 1))
            counts[level] = scheme.attrib, number
            kind = scheme.get("type", "")
            pattern = next((pattern for ending, pattern in _PUNCTUATION.items() if kind.endswith(ending)), "{}.")
            text = f"{pattern.format(numeral(number, _NUMBER_STYLES.get(kind[:7], '1')))} {text}"
        yield text


def _runs(parent: Element, reading: Reading) -> Iterator[Run]:
    for element in parent:
        if element.tag == "br":
            yield Run("\n")
        elif element.tag == "m":
            yield Run(equation_text(element))
        elif element.tag in ("AlternateContent", "Choice"):
            yield from _runs(element, reading)
        elif text := element.findtext("t"):
            properties = next((each.attrib for each in element.iterfind("rPr")), {})
            if properties.get("strike", "noStrike") != "noStrike":
                reading.leave_out("struck-out text")
                continue
            fonts = {each.tag: each.get("typeface", "") for each in element.iterfind("rPr/*")}
            if re.search("[\uf000-\uf0ff]", text):
                text = in_font(text, fonts.get("sym") or fonts.get("latin", ""), reading, only_private=True)
            rise = float(properties.get("baseline", "0").removesuffix("%"))
            script: Script = "super" if rise > 0 else "sub" if rise < 0 else ""
            yield Run(in_font(text, fonts.get("latin", ""), reading), script)
