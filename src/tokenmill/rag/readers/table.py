"""Reads CSV. Each row becomes a paragraph that names its columns, so that it still makes sense when retrieved alone."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from tokenmill.rag.readers.contents import MAX_FILE_BYTES, Contents, join_paragraphs
from tokenmill.rag.readers.plain import decode

_DELIMITERS = "\t;|,"  # Those that are rarer in prose come first, and so win a tie.
_EXCEL_HINT = re.compile(r'"?sep=([^\n"])"?\n', re.IGNORECASE)
_SAMPLE_CHARS = 2**16


def read_table(data: bytes) -> Contents:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    text = decode(data)
    hint = _EXCEL_HINT.match(text)
    text = text[hint.end() :] if hint else text
    sample = text[:_SAMPLE_CHARS]
    delimiter = hint[1] if hint else max(_DELIMITERS, key=lambda each: _shape(sample, each)[0])
    agreeing, width = _shape(sample, delimiter)
    if not agreeing:  # The file has one column, in which a comma is just a comma.
        return Contents(join_paragraphs(row[0] for row in _rows(text, "\0")))
    return Contents(join_paragraphs(_paragraphs(_rows(text, delimiter), width)))


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True):
        if any(cells := [cell.strip() for cell in row]):
            yield cells


def _shape(sample: str, delimiter: str) -> tuple[float, int]:
    """Returns the fraction of rows that agree on a length, and the most cells that one of them fills.

    Both are zero if the sample is no table with this delimiter.
    """
    rows = list(_rows(sample, delimiter))
    lengths = Counter(len(row) for row in rows if len(row) > 1)
    if lengths.total() * 2 < len(rows) or not rows:
        return 0, 0
    length, agreeing = lengths.most_common(1)[0]
    return agreeing / len(rows), max(sum(map(bool, row)) for row in rows if len(row) == length)


def _paragraphs(rows: Iterator[list[str]], width: int) -> Iterator[str]:
    """Yields the titles above the header, and then each row with its columns' names.

    The header is the first row that is mostly filled. It may leave its first column unnamed, as pandas does.
    """
    header: list[str] = []
    for row in rows:
        if sum(map(bool, row)) > width * 2 / 3 or (len(row) > 1 and not row[0] and all(row[1:])):
            header = row
            break
        yield " ".join(filter(None, row))
    is_alone = True
    for row in rows:
        if row != header:
            is_alone = False
            cells = zip_longest(header[: len(row)], row, fillvalue="")
            yield "; ".join(f"{name}: {cell}" if name else cell for name, cell in cells if cell)
    if is_alone:
        yield "; ".join(filter(None, header))
