"""Reads the words and figures in the charts and SmartArt of Word and PowerPoint."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.office.number_formats import shown_serial
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell, Table


def graphic_blocks(graphic: Element, linked: Callable[[str], Element], reading: Reading) -> Iterator[Block]:
    """`graphic` is a `graphicData` element, and `linked` returns the part that has an id."""
    for element in graphic:
        if element.tag == "chart":
            yield from _chart(linked(element.get("id", "")), reading)
        elif element.tag == "relIds":
            yield from map(_words, linked(element.get("dm", "")).iter("p"))
        else:
            reading.leave_out("pictures" if element.tag == "pic" else "embedded objects")


def _chart(chart: Element, reading: Reading) -> Iterator[Block]:
    yield "; ".join(filter(None, map(_words, chart.iter("title"))))
    for series in chart.iter("ser"):
        names, values = _points(series, "cat", "xVal"), _points(series, "val", "yVal")
        if not values:
            reading.leave_out("charts")
            continue
        header = [Cell("", is_header=True), Cell(series.findtext("tx//v") or "Value", is_header=True)]
        yield Table([header, *([Cell(names.get(index, "")), Cell(value)] for index, value in values.items())])
    if chart.find(".//ser") is None:
        reading.leave_out("charts")


def _points(series: Element, *names: str) -> dict[str | None, str]:
    """Returns the values that the chart keeps from its workbook, by their index. A category may have several levels."""
    points: dict[str | None, str] = {}
    for axis in (child for child in series if child.tag in names):
        code = axis.findtext(".//formatCode")
        for point in axis.iter("pt"):
            text = point.findtext("v", "")
            shown = shown_serial(text, code) if code else text
            points[point.get("idx")] = f"{shown} {points.get(point.get('idx'), '')}".strip()
    return points


def _words(element: Element) -> str:
    return "".join(each.text or "" for each in element.iter() if each.tag in ("t", "v"))
