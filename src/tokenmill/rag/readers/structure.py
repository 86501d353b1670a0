"""Turns the blocks that a reader finds into text, so that a table or a heading reads the same in every format."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tokenmill.rag.places import Place, PlaceMark
from tokenmill.rag.readers.contents import Contents, Reading, check_length
from tokenmill.rag.readers.tables import Table, table_paragraphs

MAX_PLACES = 100_000
_MAX_HEADING_CHARS = 120


class Heading(NamedTuple):
    level: int  # A heading is under the last one with a lower level.
    text: str
    written: str | None = None  # This stands in the text instead, as "## Leave" does in Markdown.


class Attachment(NamedTuple):
    name: str
    contents: Contents


# A string is a paragraph. A place says that the blocks after it are on another page, sheet or slide.
Block = str | Heading | Table | Place | Attachment


def to_contents(blocks: Iterable[Block], reading: Reading) -> Contents:
    writer = _Writer(reading)
    for block in blocks:
        writer.add(block)
    return Contents("\n\n".join(writer.paragraphs), reading.warning, tuple(writer.marks))


def to_line(blocks: Iterable[Block], reading: Reading) -> str:
    """Returns the text of what a cell or a note holds."""
    return " ".join(to_text(blocks, reading).split())


def to_text(blocks: Iterable[Block], reading: Reading) -> str:
    return "\n".join(paragraph for block in blocks for paragraph in _paragraphs(block, reading))


def _paragraphs(block: Block, reading: Reading) -> Iterator[str]:
    if isinstance(block, str):
        yield block
    elif isinstance(block, Heading):
        yield block.written or block.text
    elif isinstance(block, Table):
        yield from table_paragraphs(block, reading)


class _Writer:
    def __init__(self, reading: Reading) -> None:
        self.paragraphs: list[str] = []
        self.marks: list[PlaceMark] = []
        self._reading = reading
        self._next_start = 0
        self._place = Place()
        self._headings: list[Heading] = []
        self._is_after_heading = False

    def add(self, block: Block) -> None:
        if isinstance(block, Place):
            self._place, self._headings, self._is_after_heading = block, [], False
        elif isinstance(block, Attachment):
            self._attach(block)
        elif not isinstance(block, Heading) or block.text.strip():
            if isinstance(block, Heading):
                self._enter(block)
            for paragraph in _paragraphs(block, self._reading):
                if paragraph.strip():
                    self._mark(self._next_start, self._place)
                    self._write(paragraph)
                    self._is_after_heading = isinstance(block, Heading)

    def _enter(self, heading: Heading) -> None:
        self._headings = [*(each for each in self._headings if each.level < heading.level), heading]
        path = " > ".join(" ".join(each.text.split())[:_MAX_HEADING_CHARS] for each in self._headings)
        before, self._place = self._place, replace(self._place, heading=path)
        # A heading with no text of its own would be a chunk that says nothing.
        if self._is_after_heading and self.marks[-1].place == before:
            self.marks[-1] = PlaceMark(self.marks[-1].start, self._place)

    def _attach(self, attachment: Attachment) -> None:
        name, contents = attachment
        title = f"Attachment: {name}\n\n"
        inner = {0: Place()} | {start and start + len(title): place for start, place in contents.places}
        for start, place in inner.items():
            path = f"{name} > {place.attachment}" if place.attachment else name
            self._mark(self._next_start + start, replace(place, attachment=path))
        self._write(title + contents.text)
        self._is_after_heading = False

    def _mark(self, start: int, place: Place) -> None:
        if place == (self.marks[-1].place if self.marks else Place()):
            return
        if len(self.marks) < MAX_PLACES:
            self.marks.append(PlaceMark(start, place))
        elif len(self.marks) == MAX_PLACES:
            self.marks.append(PlaceMark(start, Place()))
            self._reading.warn(f"Only its first {MAX_PLACES:,} pages or headings can be cited.")

    def _write(self, paragraph: str) -> None:
        """Fails as soon as the text passes the limit, since a small file can spell a vast text."""
        check_length(self._next_start + len(paragraph))
        # JSON's escapes and a PDF's font tables can both spell half of a character, or one that no database stores.
        self.paragraphs.append(paragraph.encode(errors="replace").decode().replace("\0", " "))
        self._next_start += len(paragraph) + 2
