"""Gets a question's sources from the library: whole, or as the hits of a search."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import zip_longest

from tokenmill.rag.answering.prompt import whole
from tokenmill.rag.answering.question import Question
from tokenmill.rag.answering.stopwatch import Stopwatch
from tokenmill.rag.answering.widening import widen
from tokenmill.rag.chunking import CountTokens
from tokenmill.rag.library import MAX_PAGE, Library
from tokenmill.rag.results import Passage
from tokenmill.rag.search.query import Hit
from tokenmill.rag.store.documents import Document, DocumentInfo, DocumentNotFoundError

_Place = tuple[str, int]


class Sources:
    def __init__(
        self, library: Library, question: Question, stopwatch: Stopwatch, check_wanted: Callable[[], None]
    ) -> None:
        self._check_wanted = check_wanted
        self._library, self._question, self._stopwatch = library, question, stopwatch
        self.raw = [whole(f"rawText-{index}", text) for index, text in enumerate(question.raw_texts)]
        ids = question.document_ids
        self.has_stored = library.totals().documents > 0 if ids is None else len(ids) > 0
        self._stopwatch.lap("index_and_retrieve", "check_indexed_documents")

    def stored(self, max_chars: int) -> list[Passage] | None:
        """Gives the stored sources whole, or None if they are longer than that."""
        named, library = self._question.document_ids, self._library
        ids, num_chars = [], 0
        for info in every_document(library) if named is None else library.describe(list(dict.fromkeys(named))):
            ids.append(info.id)
            if (num_chars := num_chars + info.characters) > max_chars:
                break
        self._stopwatch.lap("index_and_retrieve", "check_indexed_documents")
        passages = list(self._whole(ids)) if num_chars <= max_chars else None
        self._stopwatch.lap("index_and_retrieve")
        return passages

    def search(self, raw: Sequence[Passage], *, in_store: bool) -> list[Passage]:
        """Gives the hits with the best first, each numbered with its place in the prompt.

        "And when was that?" finds nothing by itself, while a new topic is drowned by the question before it. So a
        follow-up is searched both ways, and the two lists take turns.
        """
        question, asked = self._question, self._question.asked
        passing = [Document(passage.document_id, passage.text) for passage in raw]
        find = cache(lambda text: self._find(text, passing, in_store=in_store))
        texts = [question.search_text] if question.search_text else [asked[-1], "\n".join(asked[-2:])]
        hits: dict[_Place, Hit] = {}
        for same_rank in zip_longest(*map(find, texts)):
            for hit in filter(None, same_rank):
                hits.setdefault(_place(hit), hit)
        chosen = list(hits)[: question.num_hits]
        # The prefix cache holds the earlier prompts, so the hits of the first question keep the lead. If a search
        # finds all there is, every question finds the same, and the documents' own order serves them all.
        opening = question.search_text or next(text for text in asked if text.strip())
        leading = [_place(hit) for hit in find(opening)] if len(chosen) == question.num_hits else []
        numbers = {place: number for number, place in enumerate(dict.fromkeys([*leading, *sorted(chosen)]), 1)}
        return [_passage(hits[place], numbers[place]) for place in chosen]

    def widened(self, hits: Sequence[Passage], max_tokens: int, count_tokens: CountTokens) -> list[Passage]:
        raw_texts = {passage.document_id: passage.text for passage in self.raw}
        grown: dict[Passage, Passage] = {}
        for document_id in {hit.document_id for hit in hits}:
            own = [hit for hit in hits if hit.document_id == document_id]
            with suppress(DocumentNotFoundError):  # It may have been deleted since the search.
                text = raw_texts.get(document_id) or self._library.get(document_id).text
                grown |= zip(own, widen(own, text, max_tokens, count_tokens), strict=True)
        return [grown.get(hit, hit) for hit in hits]

    def _whole(self, ids: Sequence[str]) -> Iterator[Passage]:
        for document_id in ids:
            with suppress(DocumentNotFoundError):  # It may have been deleted since it was listed.
                yield whole(document_id, self._library.get(document_id).text)

    def _find(self, text: str, passing: Sequence[Document], *, in_store: bool) -> list[Hit]:
        query = self._question.query(text, passing)
        query = query if in_store else replace(query, document_ids=[])
        found = self._library.search(query, self._check_wanted)
        self._stopwatch.lap("index_and_retrieve", parts=found.seconds)
        return found.hits


def every_document(library: Library) -> Iterator[DocumentInfo]:
    after = ""
    while page := library.list(after, MAX_PAGE):
        yield from page
        after = page[-1].id


def _place(hit: Hit) -> _Place:
    return hit.document_id, hit.chunk_index


def _passage(hit: Hit, number: int) -> Passage:
    return Passage(
        document_id=hit.document_id,
        text=hit.text,
        start=hit.start,
        end=hit.end,
        chunk_index=hit.chunk_index,
        score=hit.score,
        number=number,
    )
