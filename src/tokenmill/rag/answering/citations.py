"""The list of sources under an answer."""

from collections import defaultdict
from collections.abc import Iterable

from tokenmill.rag.places import Place


def citation(name: str, place: Place) -> str:
    """Gives one line, such as "handbook.pdf, page 3"."""
    return " ".join(", ".join(filter(None, (name, str(place)))).split())


def list_sources(citations: Iterable[tuple[int, str]]) -> list[str]:
    """Makes a line for each place, such as "[1][2] notes.md", from the number and citation of each passage."""
    marks: defaultdict[str, str] = defaultdict(str)
    for number, cited in sorted(citations):
        marks[cited] += f"[{number}]"
    return [f"{numbers} {cited}" for cited, numbers in marks.items()]
