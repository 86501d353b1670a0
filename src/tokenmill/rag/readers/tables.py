"""Writes each row of a table as a paragraph that names its columns, so that it makes sense when retrieved alone."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise, zip_longest

from tokenmill.rag.readers.contents import Reading

MAX_COLUMNS = 16_384  # This is Excel's limit.
_SAMPLE_ROWS = 50
_MAX_HEADER_ROWS = 3
_MAX_ROW_CHARS = 600  # A longer row would be cut into chunks, of which only the first says whose row it is.
# This matches a number, an amount, a date or a time, but not a name with a number in it, such as Q1.
_FIGURE = re.compile(r"(?:[A-Z]{3} )?[^\w#<>≤≥]{0,3}\d[\d\W]{0,40}(?:T[\d:.+Z-]{5,20}|[eE][+-]?\d+| [A-Z]{3})?")
_NUMBER = re.compile(r"\d+")
_PERIOD = re.compile(r"(?:19|20)\d\d(?:[-/]\d\d?){0,2}|(?:\d\d?[./]){1,2}(?:19|20)\d\d")


@dataclass(eq=False, slots=True)
class Cell:
    """A merged cell stands in its rows once for each position that it covers, as the same object."""

    text: str = ""
    is_header: bool = False  # The file marks it as one, or sets it in bold.
    columns: int = 1
    rows: int = 1


Row = Sequence[Cell]
EMPTY = Cell()


@dataclass(frozen=True)
class Table:
    rows: Iterable[Row]
    # A sheet or a CSV file nearly always has a header, perhaps under a title. In a document, a table may be a form.
    is_sheet: bool = False


def is_figure(text: str) -> bool:
    return _FIGURE.fullmatch(text) is not None


def spread(rows: Iterable[Iterable[Cell]]) -> Iterator[list[Cell]]:
    """Puts cells in all the positions that they span, given rows that list each cell only once, as HTML does."""
    reaching: dict[int, tuple[Cell, int]] = {}  # For a column, this has a cell from above and the last row it covers.
    for number, cells in enumerate(rows):
        reaching = {column: entry for column, entry in reaching.items() if entry[1] >= number}
        column = 0
        for cell in cells:
            while column in reaching:
                column += 1
            covered = range(column, min(column + max(cell.columns, 1), MAX_COLUMNS))
            reaching |= dict.fromkeys(covered, (cell, number + cell.rows - 1))
        yield [reaching.get(column, (EMPTY,))[0] for column in range(max(reaching, default=-1) + 1)]


def table_paragraphs(table: Table, reading: Reading) -> Iterator[str]:
    for part in _parts(table.rows) if table.is_sheet else [filter(_filled, table.rows)]:
        sample = list(islice(part, _SAMPLE_ROWS))
        num_titles = _count_titles(sample, table.is_sheet)
        yield from (" ".join(cell.text for cell in _filled(row)) for row in sample[:num_titles])
        header = header_rows(sample[num_titles:], table.is_sheet)
        body = chain(sample[num_titles + len(header) :], part)
        if header:
            if not _is_marked(header[0]) and not _is_over_data(header[0], sample[num_titles + 1 :]):
                names = ", ".join(cell.text for cell in _filled(header[0]))
                reading.warn(f"The row {textwrap.shorten(names, 50)!r} was guessed to be a table's header.")
            yield from _named_rows(header, body)
            continue
        if table.is_sheet and len(sample) > num_titles + 1 and len(_filled(sample[num_titles])) > 1:
            reading.warn("A table seems to have no header row, so its values are stored without their columns' names.")
        yield from map(_plain_row, body)


def header_rows(rows: Sequence[Row], is_sheet: bool = False) -> Sequence[Row]:
    """Returns the first rows if they name the columns. Data taken for names would state false facts."""
    if len(rows) < 2 or all(len(_filled(row)) < 2 for row in rows):
        return []
    num_marked = next((number for number, row in enumerate(rows) if not _is_marked(row)), 0)
    if not num_marked and not _looks_like_header(rows, is_sheet):
        return []
    count = 1
    while count < min(len(rows) - 1, _MAX_HEADER_ROWS) and _has_subheadings(rows[count - 1], rows[count]):
        count += 1
    if not any(is_figure(cell.text) for row in rows[count:num_marked] for cell in row):
        count = max(count, num_marked if num_marked <= _MAX_HEADER_ROWS and len(_filled(rows[count])) > 1 else 0)
    return rows[:count]


def _looks_like_header(rows: Sequence[Row], is_sheet: bool) -> bool:
    first, *others = rows
    others = [row for row in others if [cell.text for cell in row] != [cell.text for cell in first]]
    for column, cell in enumerate(first):
        below = [
            row[column].text for row in others if column < len(row) and row[column].text and row[column] is not cell
        ]
        names_period = _PERIOD.fullmatch(cell.text) and not all(map(_PERIOD.fullmatch, below))
        is_like_below = below and {_NUMBER.sub("0", text) for text in below} == {_NUMBER.sub("0", cell.text)}
        if (_is_data(cell.text) or is_like_below) and not names_period:
            return False
    if is_sheet or (len(others) > 1 and _is_over_data(first, others, all)):
        return True
    # A form has its labels on the left of its values.
    is_form = any(cell.text.endswith(":") for cell in first) or first[0].is_header != first[-1].is_header
    return len(first) > 2 and not (is_form and first[0].text)


def _is_over_data(row: Row, others: Sequence[Row], enough: Callable[[Iterable[bool]], bool] = any) -> bool:
    """Tells whether a cell of the row has figures under it, which suggests that it names them."""
    for column, cell in enumerate(row):
        below = [_is_data(each[column].text) for each in others if column < len(each) and each[column].text]
        if cell.text and below and enough(below):
            return True
    return False


def _is_data(text: str) -> bool:
    return is_figure(text) or "://" in text or ("@" in text[1:] and " " not in text)


def _has_subheadings(upper: Row, lower: Row) -> bool:
    """Tells whether a merged heading, such as 2030, has others under it, such as Q1 and Q2."""
    is_split = any(
        left is right and left.text and under_left is not under_right
        for (left, under_left), (right, under_right) in pairwise(zip(upper, lower, strict=False))
    )
    return is_split and not any(is_figure(cell.text) and not _PERIOD.fullmatch(cell.text) for cell in lower)


def _count_titles(rows: Sequence[Row], is_sheet: bool) -> int:
    """Counts the rows above the table itself. A header may leave its first column unnamed, as pandas does."""
    width = max((len(_filled(row)) for row in rows), default=0)
    for number, row in enumerate(rows):
        covered = sum(bool(cell.text) for cell in row)
        if len(_filled(row)) == 1 and row[0].text:
            continue
        is_wide = covered > width * 2 / 3 or (not row[0].text and covered >= width - 1)
        if not is_sheet or is_wide or (covered > 1 and _is_marked(row)):
            return number
    return 0


def _parts(rows: Iterable[Row]) -> Iterator[Iterator[Row]]:
    """Splits a sheet into the tables on it, without their empty rows."""
    for _, numbered in groupby(_with_table_numbers(rows), key=lambda each: each[0]):
        yield (row for _, row in numbered)


def _with_table_numbers(rows: Iterable[Row]) -> Iterator[tuple[int, Row]]:
    """A table begins after a gap, with perhaps a title, and then a row that is bold or has words above all figures."""
    number = 0
    first_texts: list[str] = []  # A header that is repeated on each page begins no new table.
    for is_filled, group in groupby(rows, key=lambda row: any(cell.text for cell in row)):
        if is_filled:
            first_rows = list(islice(group, _MAX_HEADER_ROWS + 2))
            wide = [row for row in first_rows if len(_filled(row)) > 1]
            if len(wide) > 1 and (texts := [cell.text for cell in wide[0]]) != first_texts:
                if first_texts and _begins_table(wide[0], wide[1]):
                    number, first_texts = number + 1, texts
                first_texts = first_texts or texts
            yield from ((number, row) for row in chain(first_rows, group))


def _begins_table(row: Row, following: Row) -> bool:
    if any(_is_data(cell.text) and not _PERIOD.fullmatch(cell.text) for cell in row):
        return False
    above_figures = [cell.text for cell, below in zip_longest(row, following, fillvalue=EMPTY) if is_figure(below.text)]
    has_names = bool(above_figures) and all(text and not is_figure(text) for text in above_figures)
    return has_names or (_is_marked(row) and not _is_marked(following))


def _named_rows(header: Sequence[Row], body: Iterable[Row]) -> Iterator[str]:
    columns = zip_longest(*header, fillvalue=EMPTY)
    names = [" ".join(" ".join(cell.text for cell in _filled(column)).split()).removesuffix(":") for column in columns]
    repeats = [[cell.text for cell in _filled(row)] for row in header]  # Exports repeat the header on each page.
    used: set[str] = set()
    for row in body:
        if [cell.text for cell in _filled(row)] in repeats:
            continue
        fields = []
        for cell, group in groupby(zip(row, chain(names, [""] * len(row)), strict=False), key=lambda each: each[0]):
            if cell.text:
                covered = list(dict.fromkeys(name for _, name in group if name))
                used.update(covered)
                is_subtitle = len(row) > 1 and cell is row[0] is row[-1]
                fields.append(f"{' / '.join(covered)}: {cell.text}" if covered and not is_subtitle else cell.text)
        yield from _in_short_paragraphs(fields)
    # Where the header is only a guess, its words may be data, and must not get lost.
    unused = [name for name in names if name and name not in used]
    if unused and not (used and _is_marked(header[0])):
        yield f"Empty columns: {'; '.join(unused)}"


def _in_short_paragraphs(fields: list[str]) -> Iterator[str]:
    line, length = fields[:1], 0
    for field in fields[1:]:
        if length and length + len(field) > _MAX_ROW_CHARS:
            yield "; ".join(line)
            line, length = [fields[0][: _MAX_ROW_CHARS // 4]], 0
        line.append(field)
        length += len(field) + 2
    yield "; ".join(line)


def _plain_row(row: Row) -> str:
    """Keeps the empty cells, so that a value's position still tells its column."""
    texts = [cell.text if cell is not before else "" for before, cell in pairwise([EMPTY, *row])]
    if len(texts) == 2 and texts[0].endswith(":"):  # This is a form's label and its value.
        return " ".join(texts).strip()
    return " | ".join(texts).rstrip(" |").lstrip()


def _filled(row: Row) -> list[Cell]:
    return [cell for cell, _ in groupby(row) if cell.text]


def _is_marked(row: Row) -> bool:
    return all(cell.is_header for cell in row if cell.text)
