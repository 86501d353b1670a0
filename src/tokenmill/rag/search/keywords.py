"""Searches by keywords. The index names candidates within a fixed amount of work, and BM25 then scores them exactly."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.rag.search.terms import identifiers, is_compound, is_pair, query_terms, terms_of
from tokenmill.rag.store.postings import K1, keys_of_term, saturation
from tokenmill.rag.store.records import Chunk, ChunkIds
from tokenmill.rag.store.tables import Tables

# A search reads this many entries of the index, and more only if it has too few candidates by then.
POSTINGS_BUDGET = 20_000


class KeywordSearch:
    """Runs one query on one snapshot of the store.

    The `passing` chunks, which came with the query, count in the statistics as if they were stored.
    """

    def __init__(self, query: str, tables: Tables, passing: Sequence[Chunk]) -> None:
        self._tables = tables
        self._identifiers = list(identifiers(query))
        self._keys = {term: keys_of_term(term) for term in (*query_terms(query), *self._identifiers)}
        self._list_lengths = tables.list_lengths([key for keys in self._keys.values() for key in keys])
        frequencies = {term: sum(self._list_lengths.get(key, 0) for key in keys) for term, keys in self._keys.items()}
        totals = tables.totals()
        num_chunks, num_terms = totals.chunks + len(passing), totals.terms
        for chunk in passing:
            terms = chunk.terms.split()
            num_terms += len(terms)
            for term in frequencies.keys() & terms:
                frequencies[term] += 1
        self.num_chunks = max(num_chunks, 1)
        self._mean_length = max(num_terms, 1) / self.num_chunks
        self.weights = _rarities(frequencies, num_chunks, self._identifiers)
        self.matches_characters = any(map(is_pair, self._keys))

    def candidates(self, scope: ChunkIds | None, count: int) -> list[int]:
        """Reads the lists that add most to a score first, so what the budget leaves out is common words."""
        lead = sum(self.weights.values())  # No other words together can outweigh an identifier with this added.
        gains = {
            key: self.weights[term] * share + lead * (term in self._identifiers)
            for term, keys in self._keys.items()
            for key, share in keys.items()
            if key in self._list_lengths
        }
        unread = sorted(gains, key=gains.__getitem__, reverse=True)
        bounds = (0, np.iinfo(np.int64).max) if scope is None else (int(scope[0]), int(scope[-1]))
        ids: ChunkIds = np.empty(0, np.int64)
        scores: NDArray[Any] = np.empty(0)
        while unread and len(ids) < count:
            keys = self._take_within_budget(unread)
            lists = self._tables.postings(keys, *bounds)
            lists = lists if scope is None else [_within(scope, each) for each in lists]
            added = np.repeat([gains[key] for key in keys], [len(each) for each in lists])
            ids, places = np.unique(np.concatenate([ids, *lists]), return_inverse=True)
            scores = np.bincount(places, np.concatenate([scores, added]))
        if len(ids) > count:  # Sorting them all would take a tenth of the search's time.
            leading = scores >= np.partition(scores, -count)[-count]
            ids, scores = ids[leading], scores[leading]
        best: list[int] = ids[np.argsort(-scores, kind="stable")[:count]].tolist()
        return best

    def scores(self, chunks: Sequence[Chunk]) -> NDArray[np.float64]:
        """Returns the fraction of the query that each chunk matches. It is 0 exactly if the text has none of it."""
        most = (K1 + 2) * sum(self.weights.values()) or 1
        return np.array([self._score(chunk) for chunk in chunks], np.float64) / most

    def exact_shares(self, chunks: Sequence[Chunk]) -> NDArray[np.float64]:
        """Returns the fraction of the query's identifiers that each chunk has, or zeros if it names none."""
        wanted = set(self._identifiers)
        return np.array(
            [len(wanted.intersection(each.terms.split())) / len(wanted) if wanted else 0 for each in chunks]
        )

    def coverage(self, terms: Sequence[str]) -> float:
        return math.fsum(self.weights[term] for term in self.weights.keys() & terms)

    def _score(self, chunk: Chunk) -> float:
        """Adds to BM25 the weight of the most terms that one sentence has together.

        The terms of the document's id count like a title.
        """
        sentences = [line.split() for line in chunk.terms.split("\n")]
        matches = [found for sentence in sentences if (found := [term for term in sentence if term in self.weights])]
        if not matches:
            return 0.0
        found = [term for each in (*matches, _terms_of_id(chunk.document_id)) for term in each]
        length = sum(map(len, sentences))
        bm25 = math.fsum(
            self.weights[term] * (K1 + 1) * saturation(found.count(term), length, self._mean_length)
            for term in self.weights.keys() & found
        )
        return bm25 + max(map(self.coverage, matches))

    def _take_within_budget(self, unread: list[str]) -> list[str]:
        lengths = np.cumsum([self._list_lengths[key] for key in unread])
        taken = unread[: max(1, int(np.searchsorted(lengths, POSTINGS_BUDGET, "right")))]
        del unread[: len(taken)]
        return taken


@lru_cache(maxsize=4096)
def _terms_of_id(document_id: str) -> tuple[str, ...]:
    """Cutting a file's path into terms takes longer than scoring its chunk."""
    return tuple(terms_of(document_id))


def _within(scope: ChunkIds, ids: ChunkIds) -> ChunkIds:
    """Returns the ids that are in the scope. No id may lie beyond the scope's last."""
    return np.compress(scope[np.searchsorted(scope, ids)] == ids, ids)


def _rarities(frequencies: Mapping[str, int], num_chunks: int, named: Sequence[str]) -> dict[str, float]:
    """Returns BM25's inverse document frequency for each term.

    A word that no chunk has still counts, as a part of the query left unmatched. A pair of characters that no chunk has
    is dropped, because it mostly straddles two words. So is a compound that is not among the `named` identifiers.
    """
    return {
        term: math.log(1 + (num_chunks - frequency + 0.5) / (frequency + 0.5))
        for term, frequency in frequencies.items()
        if frequency or term in named or not (is_pair(term) or is_compound(term))
    }
