"""Reads CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from tokenmill.rag.readers.contents import MAX_FILE_BYTES, Reading
from tokenmill.rag.readers.plain import text_of
from tokenmill.rag.readers.structure import Block
from tokenmill.rag.readers.tables import Cell, Table

_DELIMITERS = "\t;|,"  # Those that are rarer in prose come first, and so win a tie.
_EXCEL_HINT = re.compile(r'"?sep=([^\n"])"?\n', re.IGNORECASE)
_SAMPLE_ROWS = 500
_SAMPLE_CHARS = 2**16


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    text = text_of(data, reading)
    hint = _EXCEL_HINT.match(text)
    text = text[hint.end() :] if hint else text
    sample = text[:_SAMPLE_CHARS]
    delimiter = hint[1] if hint else max(_DELIMITERS, key=lambda each: _agreement(sample, each))
    if not _agreement(sample, delimiter):  # The file has one column, in which a comma is just a comma.
        delimiter = "\0"
    yield Table(([Cell(cell) for cell in row] for row in _rows(text, delimiter, reading)), is_sheet=True)


def _rows(text: str, delimiter: str, reading: Reading) -> Iterator[list[str]]:
    """Reads a quote that is never closed as a character, or its cell would swallow the rows after it."""
    # A quoted cell ends at a quote that is followed by a delimiter or the end of a line.
    apart = re.escape(delimiter)
    cell = rf' *+"(?:[^"]++|"")*+" *+(?=[{apart}\n]|\Z)| *+"[^"\n]*+"[^{apart}\n]*+|(?! *")[^{apart}\n]*+'
    # The first reading of a cell that fits is final, or a quoted delimiter could end a row's last cell early.
    whole_row = re.compile(rf"(?:(?>{cell}){apart})*+(?>{cell})(?:\n|\Z)")
    start = 0
    while start < len(text):
        if match := whole_row.match(text, start):
            end = match.end()
            cells = next(csv.reader(io.StringIO(match[0]), delimiter=delimiter, skipinitialspace=True))
        else:
            end = text.find("\n", start) + 1 or len(text)
            # Only the cells that are quoted properly lose their quotes.
            found = re.findall(rf'(?:^|{apart})(?: *"((?:[^"]|"")*+)" *(?={apart}|$)|([^{apart}]*))', text[start:end])
            cells = [quoted.replace('""', '"') or bare for quoted, bare in found]
            reading.warn(f"A quote is not closed in the row {text[start:end][:40].strip()!r}, so it was read as text.")
        yield [cell.strip() for cell in cells]
        start = end


def _agreement(sample: str, delimiter: str) -> float:
    """Returns the fraction of rows that agree on a length, which is zero if this delimiter makes no table."""
    rows = list(islice(filter(any, _rows(sample, delimiter, Reading())), _SAMPLE_ROWS))
    lengths = Counter(len(row) for row in rows if len(row) > 1)
    return max(lengths.values()) / len(rows) if rows and lengths.total() * 2 >= len(rows) else 0
