"""The list of sources under an answer."""

from collections import defaultdict
from collections.abc import Iterable


def list_sources(passages: Iterable[tuple[int, str]]) -> list[str]:
    """Makes a line for each document, such as "[1][2] notes.md", from the number and document of each passage."""
    marks: defaultdict[str, str] = defaultdict(str)
    for number, document_id in sorted(passages):
        marks[document_id] += f"[{number}]"
    return [f"{cited} {document_id}" for document_id, cited in marks.items()]
