"""Says where in a file a stretch of its text comes from, so that a person can open the file there and check it."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple, Self


@dataclass(frozen=True, kw_only=True)
class Place:
    """Holds whichever of these the kind of file has. Plain text has none."""

    attachment: str | None = None  # This names a file in an e-mail. The other fields are then places in that file.
    pages: tuple[int, ...] = ()  # These count from 1, as a viewer does, whatever numbers are printed on the pages.
    sheet: str | None = None
    slide: int | None = None  # This counts from 1.
    heading: str | None = None  # This has the headings above it too, as in "Leave > Sick days".

    def to_json(self) -> dict[str, Any]:
        """Returns only the fields that are set."""
        fields = asdict(self) | {"pages": list(self.pages)}
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "pages": tuple(fields.get("pages", ()))})

    def __str__(self) -> str:
        """Returns words such as "pages 3-4" or "sheet Costs", which are empty if nothing is known."""
        parts = [f"attachment {self.attachment}"] if self.attachment else []
        if self.pages:
            first, last = self.pages[0], self.pages[-1]
            parts.append(f"page {first}" if first == last else f"pages {first}-{last}")
        if self.sheet:
            parts.append(f"sheet {self.sheet}")
        if self.slide:
            parts.append(f"slide {self.slide}")
        if self.heading:
            parts.append(f'under "{self.heading}"')
        return ", ".join(parts)


class PlaceMark(NamedTuple):
    """Gives the place of a document's text from the character `start` up to the next mark."""

    start: int
    place: Place


def place_of(marks: Sequence[PlaceMark], start: int, end: int) -> Place:
    """Returns the place where a span of the text begins, with every page that the span touches."""
    first = bisect_right(marks, start, key=attrgetter("start")) - 1
    if first < 0:
        return Place()
    place, touched = marks[first].place, marks[first : bisect_left(marks, end, key=attrgetter("start"))]
    pages = {page for _, each in touched if each.attachment == place.attachment for page in each.pages}
    return replace(place, pages=tuple(sorted(pages)))


def borders(marks: Sequence[PlaceMark]) -> list[int]:
    """Returns the offsets that no chunk may cross, or it would have two places. A chunk may run on to another page."""
    return [
        after.start
        for before, after in pairwise([PlaceMark(0, Place()), *marks])
        if after.start and replace(before.place, pages=()) != replace(after.place, pages=())
    ]
