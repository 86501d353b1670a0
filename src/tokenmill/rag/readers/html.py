"""Extracts the text that a browser would show, without scripts and menus."""

import re
from collections.abc import Iterator
from contextlib import suppress

import webencodings
from selectolax.lexbor import LexborHTMLParser, LexborNode

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.inline import Run, Script, checkbox, in_font, join_runs, numeral
from tokenmill.rag.readers.mathml import mathml_text
from tokenmill.rag.readers.plain import text_of
from tokenmill.rag.readers.structure import Block, Heading, to_line
from tokenmill.rag.readers.styles import StyleSheet
from tokenmill.rag.readers.tables import MAX_COLUMNS, Cell, Table, spread

_NOT_CONTENT = {"script", "style", "template", "noscript", "datalist", "rp", "rt", "iframe", "desc", "metadata"}
_BLOCKS = {
    "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div", "dl", "dt",
    "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main", "ol", "p", "pre",
    "section", "summary", "table", "td", "text", "th", "title", "tr", "ul",
}  # fmt: skip
_LEFT_OUT = {
    "pictures": "img, svg, canvas",
    "sound and video": "audio, video",
    "embedded objects": "iframe, frame, object, embed",
}
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_LIST_STYLES = {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "upper-latin": "A", "lower-roman": "i",
                "upper-roman": "I"}  # fmt: skip
_LABEL = re.compile(
    rb"""<!--.*?(?:-->|\Z)|<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?\s*([\w:.-]+)""", re.I | re.DOTALL
)
_SPACES = re.compile(r"[ \t\n\f]+")
_MAX_DEPTH = 200  # Browsers stop nesting too, and pages with unclosed tags go deeper than Python's stack.


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    return read_page(data, reading, None)


def read_page(data: bytes, reading: Reading, declared: str | None) -> Iterator[Block]:
    """`declared` is the encoding from an e-mail's header, which counts before the page's own label."""
    labelled = (encoding_of_label(match[1].decode()) for match in _LABEL.finditer(data, 0, 2**16) if match[1])
    tree = LexborHTMLParser(text_of(data, reading, declared or next(filter(None, labelled), None)))
    _note_what_is_missing(tree, reading)
    page = _Page(StyleSheet(tree), reading)
    if tree.root:
        page.visit(tree.root, 0)
    yield from page.finish()


def encoding_of_label(label: str) -> str | None:
    """Returns the codec that browsers use for a label, such as cp1252 for "latin1", by the WHATWG's standard."""
    encoding = webencodings.lookup(label)
    if encoding is None or encoding.name == "replacement":
        return None
    # The standard decodes GBK as its superset. A label that could be read as ASCII cannot be in UTF-16.
    special = {"gbk": "gb18030", "utf-16le": "utf-8", "utf-16be": "utf-8", "x-user-defined": "cp1252"}
    return special.get(encoding.name) or str(encoding.codec_info.name)


def _note_what_is_missing(tree: LexborHTMLParser, reading: Reading) -> None:
    for what, selector in _LEFT_OUT.items():
        # An empty `alt` declares a picture to be decoration, and one of a single pixel only counts the page's readers.
        if any(node.attributes.get("alt", "?") and _integer(node, "width", 2) > 1 for node in tree.css(selector)):
            reading.leave_out(what)
    if tree.css_first("link[rel~=stylesheet i]") or any("@import" in style.text() for style in tree.css("style")):
        reading.warn("Its style sheets in other files were not read, so what they hide or strike out is stored too.")


class _Page:
    """Collects the blocks of a page, or of one cell or heading in it."""

    def __init__(self, styles: StyleSheet, reading: Reading) -> None:
        self._styles, self._reading = styles, reading
        self._blocks: list[Block] = []
        self._runs: list[Run] = []
        self._marker = ""  # A list item's number waits here for the item's first text.
        self._numbers: dict[int, str] = {}

    def finish(self) -> list[Block]:
        self._end_paragraph()
        return self._blocks

    def visit(self, parent: LexborNode, depth: int, script: Script = "", font: str = "", in_pre: bool = False) -> None:
        if depth > _MAX_DEPTH:
            self._reading.warn("It nests its elements so deeply that some were read as plain text.")
            parent.strip_tags(list(_NOT_CONTENT))
            self._add(parent.text(separator=" "))
            return
        for node in parent.iter(include_text=True):
            if node.is_text_node:
                self._add(in_font(node.text_content or "", font, self._reading), script, in_pre)
            elif node.is_element_node and node.tag not in _NOT_CONTENT:
                if unseen := self._styles.why_unseen(node):
                    if node.text(strip=True):
                        self._reading.leave_out(unseen)
                elif not self._add_whole(node, depth):
                    is_block = node.tag in _BLOCKS or self._styles.of(node).get("display") in ("block", "flex")
                    self._begin(node, is_block)
                    inner = self._styles.script(node) or script, self._styles.font(node) or font
                    self.visit(node, depth + 1, *inner, in_pre or node.tag == "pre")
                    if is_block:
                        self._end_paragraph()
                    if node.tag == "li":
                        self._marker = ""

    def _begin(self, node: LexborNode, is_block: bool) -> None:
        if is_block:
            self._end_paragraph()
        if node.tag == "ol":
            self._number_items(node)
        elif node.tag == "li":
            self._marker += self._numbers.pop(node.mem_id, "")

    def _add_whole(self, node: LexborNode, depth: int) -> bool:
        """Adds an element that is more than the sum of its text, and returns False for any other."""
        tag = node.tag or ""
        if tag in _HEADINGS:
            self._end_paragraph()
            marker, self._marker = self._marker, ""
            self._blocks.append(Heading(_HEADINGS[tag], marker + self._line(node, depth)))
        elif tag == "table" and not _is_for_layout(node):
            self._end_paragraph()
            self._add_table(node, depth)
        elif tag == "br":
            self._runs.append(Run("\n"))
        elif tag == "sup" and _is_footnote_link(node):
            self._add(f"[{self._line(node, depth).strip('[]')}]")
        elif tag == "math":
            self._add(mathml_text(node))
        elif tag in ("input", "select", "img"):
            self._add(f" {shown} " if (shown := _shown_by_control(node)) else "")
        else:
            return False
        return True

    def _add_table(self, table: LexborNode, depth: int) -> None:
        rows: list[list[Cell]] = []
        for section in sorted(table.iter(), key=lambda each: each.tag == "tfoot"):
            if section.tag == "caption":
                self._blocks.append(self._line(section, depth))
            elif self._is_seen(section):
                seen = (row for row in section.iter() if row.tag == "tr" and self._is_seen(row))
                rows += spread(self._cells(row, section.tag == "thead", depth) for row in seen)
        self._blocks.append(Table(rows))

    def _cells(self, row: LexborNode, is_header: bool, depth: int) -> Iterator[Cell]:
        for node in row.iter():
            if node.tag in ("td", "th"):
                # A cell that is struck out or invisible still takes up its column.
                text = self._line(node, depth) if self._is_seen(node) else ""
                is_bold = "".join(each.text(strip=True) for each in node.css("b, strong")) == node.text(strip=True)
                columns, rows = _integer(node, "colspan", 1), _integer(node, "rowspan", 1)
                if self._styles.of(node).get("display") != "none" and "hidden" not in node.attrs:
                    yield Cell(
                        text, is_header or is_bold or node.tag == "th", columns, rows if rows > 0 else MAX_COLUMNS
                    )

    def _is_seen(self, node: LexborNode) -> bool:
        if unseen := self._styles.why_unseen(node):
            self._reading.leave_out(unseen)
        return not unseen

    def _line(self, node: LexborNode, depth: int) -> str:
        inner = _Page(self._styles, self._reading)
        inner.visit(node, depth + 4)
        return to_line(inner.finish(), self._reading)

    def _number_items(self, ordered: LexborNode) -> None:
        items = [node for node in ordered.iter() if node.tag == "li" and self._styles.why_unseen(node) != "hidden text"]
        declared = self._styles.of(ordered)
        named = declared.get("list-style-type") or declared.get("list-style", "")
        if named == "none":
            return
        step = -1 if "reversed" in ordered.attrs else 1
        number = _integer(ordered, "start", len(items) if step < 0 else 1)
        for item in items:
            number = _integer(item, "value", number)
            self._numbers[item.mem_id] = f"{numeral(number, _LIST_STYLES.get(named) or ordered.attrs.sget('type'))}. "
            number += step

    def _add(self, text: str, script: Script = "", in_pre: bool = False) -> None:
        if not in_pre:
            text = _SPACES.sub(" ", text)
            text = text if self._runs and not self._runs[-1].text[-1].isspace() else text.lstrip(" ")
        if text:
            self._runs.append(Run(text, script))

    def _end_paragraph(self) -> None:
        if text := join_runs(self._runs).strip():
            self._blocks.append(self._marker + text)
            self._marker = ""
        self._runs = []


def _is_for_layout(table: LexborNode) -> bool:
    """E-mails and older pages arrange whole pages with tables, whose first row names nothing."""
    if table.attrs.get("role") == "presentation":
        return True
    rows = [row for section in table.iter() for row in section.iter() if row.tag == "tr"]
    if any(cell.tag == "th" for row in rows for cell in row.iter()):
        return False
    is_one_column = all(len(list(row.iter())) < 2 for row in rows)
    return is_one_column or table.css_first("td table, td h1, td h2, td h3") is not None


def _is_footnote_link(raised: LexborNode) -> bool:
    """Written as an exponent, the mark would turn 100 into 100^2. The link may be inside it or around it."""
    text = raised.text(strip=True)
    links = (node for node in (raised.parent, raised.css_first("a")) if node and node.tag == "a")
    return bool(text) and any("href" in link.attrs and link.text(strip=True) == text for link in links)


def _shown_by_control(node: LexborNode) -> str:
    """Returns what a form's field is filled with, or the words that stand for a picture."""
    if node.tag == "img":
        return node.attrs.sget("alt") or ""
    if node.tag == "select":
        return ", ".join(option.text(strip=True) for option in node.css("option[selected]") or node.css("option")[:1])
    kind = (node.attrs.sget("type") or "").lower()
    if kind in ("checkbox", "radio"):
        return checkbox("checked" in node.attrs)
    return "" if kind in ("hidden", "password", "submit", "reset", "button") else node.attrs.sget("value") or ""


def _integer(node: LexborNode, attribute: str, default: int) -> int:
    with suppress(ValueError):
        return int(node.attrs.get(attribute) or "")
    return default
