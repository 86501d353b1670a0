"""Reads a PDF page by page, into paragraphs and tables."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from tokenmill.rag.places import Place
from tokenmill.rag.readers.contents import ENCRYPTED, Reading, UnreadableFileError, listed
from tokenmill.rag.readers.pdf.aligned import aligned_tables
from tokenmill.rag.readers.pdf.marks import strike_out, with_fields, with_fractions
from tokenmill.rag.readers.pdf.page import Page
from tokenmill.rag.readers.pdf.ruled import WordRows, ruled_tables
from tokenmill.rag.readers.pdf.words import Line, Word, lines_of, main_word, text_of_line
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell, Row, Table, header_rows

_WORD = re.compile(r"[^\W\d]+(?:-[^\W\d]+)*")
_SPLIT_WORD = re.compile(r"(?<![\w.-])([\w.-]*\w)-\n(\w+)")


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    try:
        # A file that only forbids printing or editing is encrypted with the empty password.
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise UnreadableFileError(ENCRYPTED) from None
        raise
    with document:
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            reading.leave_out("an XFA form, which only Adobe's programs show")
        if document.count_attachments():
            reading.leave_out("attached files")
        document.init_forms()
        layout, scanned, has_text = _Layout(reading), [], False
        for number, drawn in enumerate(document, 1):
            page = Page(drawn, reading)
            drawn.close()
            if any(word.text for word in page.words) or page.fields or page.turned_text:
                has_text = True
                if page.picture_share:
                    reading.leave_out("pictures")
                yield Place(pages=(number,))
                yield from layout.blocks(page, number)
            elif page.picture_share or page.has_drawings:
                scanned.append(number)
    if scanned and not has_text:
        raise UnreadableFileError("is a scan: its pages are images without text. Run OCR on it, such as ocrmypdf.")
    if scanned:
        reading.warn(f"Pages that are images without text were left out: {listed(scanned)}.")
    if layout.equation_pages:
        reading.warn(f"Equations may have lost their shape on these pages: {listed(layout.equation_pages)}.")


class _Layout:
    """Turns pages into blocks, and remembers what later pages need from earlier ones."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.equation_pages: list[int] = []
        self._vocabulary: set[str] = set()
        self._header: Sequence[Row] = []  # This is from a table that ended the page before.

    def blocks(self, page: Page, number: int) -> Iterator[Block]:
        strike_out(page.words, page.horizontals, self._reading)
        words, has_fractions = with_fractions(page.words, page.horizontals)
        if has_fractions or page.has_math:
            self.equation_pages.append(number)
        words = with_fields(words, page.fields)
        seen = "\n".join(map(text_of_line, lines_of(words)))
        self._vocabulary.update(_WORD.findall(_SPLIT_WORD.sub(" ", seen).lower()))
        table_of: dict[Word, WordRows] = {}
        for rows in ruled_tables(words, page.horizontals, page.verticals):
            table_of |= {word: rows for row in rows for cell in row for word in cell}
        for column in _columns(lines_of(word for word in words if word not in table_of)):
            for rows in aligned_tables(column):
                table_of |= {word: rows for row in rows for cell in row for word in cell}
        carried, self._header = self._header, []
        done: set[int] = set()
        for _, group in groupby(words, key=lambda word: id(table_of.get(word))):
            if not (lines := lines_of(group)):
                continue
            if (table := table_of.get(lines[0][0])) is None:
                yield from map(self._text, _paragraphs(lines))
                if len(lines) > 3:  # This is more than a page's header or footer, so no table runs on past it.
                    carried, self._header = [], []
            elif id(table) not in done:
                done.add(id(table))
                yield self._table(table, carried)
                carried = []
        yield page.turned_text

    def _table(self, table: WordRows, carried: Sequence[Row]) -> Table:
        cells = {
            id(words): Cell(" ".join(self._text(lines_of(words)).split()), all(word.is_bold for word in words))
            for row in table
            for words in row
        }
        rows: list[Row] = [[cells[id(words)] for words in row] for row in table]
        if carried and len(carried[0]) == len(rows[0]) and not header_rows(rows):
            rows = [*carried, *rows]
            self._reading.warn("A table without a header was taken to continue the one on the page before.")
        self._header = header_rows(rows)
        return Table(rows)

    def _text(self, lines: Sequence[Line]) -> str:
        return _SPLIT_WORD.sub(self._rejoin, "\n".join(map(text_of_line, lines)))

    def _rejoin(self, match: re.Match[str]) -> str:
        """Drops the hyphen of "main-tenance", but keeps those of "well-known" and "XK-4471-B"."""
        head, tail = match.groups()
        joined, hyphenated = head + tail, f"{head}-{tail}"
        if joined.lower() in self._vocabulary:
            return joined
        is_compound = hyphenated.lower() in self._vocabulary or {head.lower(), tail} <= self._vocabulary
        if is_compound or not (joined.isalpha() and (joined[1:].islower() or joined.isupper())):
            return hyphenated
        self._reading.warn("Words that a hyphen splits at the end of a line were joined.")
        return joined


def _columns(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Cuts the lines where they jump up to another column of the page. The next cell of a row is a smaller jump."""
    column: list[Line] = []
    for line in lines:
        if column and main_word(column[-1]).baseline - main_word(line).baseline > 10 * main_word(line).size:
            yield column
            column = []
        column.append(line)
    yield column


def _paragraphs(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Cuts the lines where they stand further apart than most do."""
    steps = [(main_word(b).baseline - main_word(a).baseline) / main_word(b).size for a, b in pairwise(lines)]
    usual = min(median([step for step in steps if step > 0] or [0]), 2.4)
    paragraph = [lines[0]]
    for step, line in zip(steps, lines[1:], strict=True):
        if step > max(1.25 * usual, 1.5) and not paragraph[-1][-1].text.endswith("-"):
            yield paragraph
            paragraph = []
        paragraph.append(line)
    yield paragraph
