"""Gets a question's sources from the library: whole, or as the hits of a search."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import zip_longest

from tokenmill.rag.answering.follow_ups import leans_on_conversation, shares_a_word
from tokenmill.rag.answering.prompt import whole
from tokenmill.rag.answering.question import Question
from tokenmill.rag.answering.stopwatch import Stopwatch
from tokenmill.rag.answering.table_headers import header_above, may_lack_header
from tokenmill.rag.answering.widening import widen
from tokenmill.rag.chunking import CountTokens
from tokenmill.rag.library import MAX_PAGE, Library
from tokenmill.rag.names import names_of
from tokenmill.rag.places import Place, PlaceMark, borders, place_of
from tokenmill.rag.results import Passage, place_fields
from tokenmill.rag.search.excerpts import excerpt
from tokenmill.rag.search.query import Hit
from tokenmill.rag.search.relevance import relevant
from tokenmill.rag.store.documents import Document, DocumentInfo, DocumentNotFoundError

_ChunkKey = tuple[str, int]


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
        find_all = cache(lambda text: self._find(text, passing, in_store=in_store))

        def find(text: str) -> list[Hit]:
            return relevant(find_all(text), text) if question.min_similarity is None else find_all(text)

        opening = question.search_text or next(text for text in asked if text.strip())
        lists = [find(question.search_text or asked[-1])]
        if len(asked) > 1 and not question.search_text:
            lists.append(_with_conversation(asked, opening, find))
        if not any(lists) and (passing or len(set(question.document_ids or ())) == 1):
            # Whoever names one text may well ask "What is this about?", which resembles none of its passages.
            lists = [find_all(question.search_text or asked[-1])]
        hits: dict[_ChunkKey, Hit] = {}
        for same_rank in zip_longest(*lists):
            for hit in filter(None, same_rank):
                hits.setdefault(_key(hit), hit)
        chosen = list(hits)[: question.num_hits]
        # The prefix cache holds the earlier prompts, so the hits of the first question keep the lead. If a search
        # finds all there is, every question finds the same, and the documents' own order serves them all.
        is_all = len(find_all(opening)) == len(find(opening)) < question.num_hits
        leading = [] if is_all else [_key(hit) for hit in find(opening)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys([*leading, *sorted(chosen)]), 1)}
        return [_passage(hits[key], numbers[key]) for key in chosen]

    def widened(self, hits: Sequence[Passage], max_tokens: int, count_tokens: CountTokens) -> list[Passage]:
        grown: dict[Passage, Passage] = {}
        for document_id in {hit.document_id for hit in hits}:
            own = [hit for hit in hits if hit.document_id == document_id]
            with suppress(DocumentNotFoundError):  # It may have been deleted since the search.
                grown |= zip(own, widen(own, self._text(document_id), max_tokens, count_tokens), strict=True)
        return [grown.get(hit, hit) for hit in hits]

    def with_table_headers(self, passages: Sequence[Passage]) -> list[Passage]:
        headers: dict[Passage, str | None] = {}
        headless = [passage for passage in passages if may_lack_header(passage.text)]
        for document_id in {passage.document_id for passage in headless}:
            with suppress(DocumentNotFoundError):  # It may have been deleted or replaced since the search.
                text = self._text(document_id)
                for each in headless:
                    if each.document_id == document_id and text.startswith(each.text, each.start):
                        headers[each] = header_above(text, each.start)
        return [replace(passage, table_header=headers.get(passage)) for passage in passages]

    def cited(self, passages: Sequence[Passage], *, are_widened: bool) -> list[Passage]:
        """Gives each passage its name, its place and an excerpt. A hit has its place already."""
        names = names_of(passage.document_id for passage in passages)
        unplaced = {each.document_id for each in passages if are_widened or each.chunk_index is None}
        marks = self._library.places(sorted(unplaced - {passage.document_id for passage in self.raw}))
        question = self._question.search_text or self._question.asked[-1]
        return [
            replace(
                _placed(passage, marks.get(passage.document_id, ())),
                name=names[passage.document_id],
                excerpt=excerpt(passage.text, question if self._question.task == "generate" else ""),
            )
            for passage in passages
        ]

    def _text(self, document_id: str) -> str:
        raw = next((passage.text for passage in self.raw if passage.document_id == document_id), None)
        return raw or self._library.get(document_id).text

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


def _with_conversation(asked: Sequence[str], opening: str, find: Callable[[str], list[Hit]]) -> list[Hit]:
    """Gives the hits of a follow-up and the question before it. A new subject must not inherit the old one's."""
    hits = find("\n".join(asked[-2:]))
    if leans_on_conversation(asked[-1]):
        return hits or find(opening)
    return hits if find(asked[-1]) or any(shares_a_word(asked[-1], hit.text) for hit in hits) else []


def _placed(passage: Passage, marks: Sequence[PlaceMark]) -> Passage:
    """A passage that runs over several headings, sheets or slides has only pages, unless it grew from a hit."""
    if not marks:
        return passage
    place = place_of(marks, passage.start, passage.end)
    if passage.chunk_index is not None:
        return replace(passage, pages=list(place.pages)) if place.attachment == passage.attachment else passage
    if any(passage.start < border < passage.end for border in borders(marks)):
        place = Place(attachment=place.attachment, pages=place.pages)
    return replace(passage, **place_fields(place))


def _key(hit: Hit) -> _ChunkKey:
    return hit.document_id, hit.chunk_index


def _passage(hit: Hit, number: int) -> Passage:
    return Passage(
        document_id=hit.document_id,
        text=hit.text,
        start=hit.start,
        end=hit.end,
        chunk_index=hit.chunk_index,
        score=hit.score,
        relevance=hit.relevance,
        number=number,
        **place_fields(hit.place),
    )
