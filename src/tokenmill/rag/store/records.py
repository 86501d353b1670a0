"""Defines what a store holds, in the form in which it is written and read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.rag.places import PlaceMark
from tokenmill.rag.store.documents import DocumentInfo

FORMAT_VERSION = 2

ChunkIds = NDArray[np.int64]
# It takes the chunks done and their total. It may raise, which abandons the work.
Progress = Callable[[int, int], None]
CheckWanted = Callable[[], None]  # Long work calls it often, and is abandoned if it raises.


def always_wanted() -> None:
    """Serves as the `CheckWanted` of work that nobody can abandon."""


class Chunk(NamedTuple):
    document_id: str
    position: int  # This counts from 0 within the document.
    start: int
    end: int
    text: str
    terms: str  # This has a line for each sentence, with spaces between terms.
    vector: bytes  # The elements are int8.


class Record(NamedTuple):
    """Holds all that is stored of one document."""

    info: DocumentInfo
    text: str
    chunks: list[Chunk]
    places: tuple[PlaceMark, ...] = ()


class Prompts(NamedTuple):
    """These go before the texts that are embedded."""

    query: str
    document: str


class EmbedderMark(NamedTuple):
    """Models are told apart by what they make of a fixed text, since one model may go by several names."""

    name: str
    probe: bytes  # This is the fixed text's vector, of int8.
    prompts: Prompts | None = None  # None means the model's default prompt, for queries and documents alike.


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Counts what one collection holds, or the whole store."""

    documents: int
    chunks: int
    terms: int
    embedder: EmbedderMark | None  # All collections have the same one. It is None while the whole store is empty.
