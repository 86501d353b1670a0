from types import SimpleNamespace

import pytest

from tokenmill.rag.search.keywords import KeywordSearch
from tokenmill.rag.search.ranking import Scored
from tokenmill.rag.search.relevance import relevance


@pytest.mark.parametrize(("query", "expected"), [("How long is the wall?", 0.3), ("长城有多长", 0.25)])
def test_matching_characters_count_for_less_than_matching_words(new_place, query, expected):
    hit = Scored(SimpleNamespace(), score=1, matched=0.4, similar=0.2, exact_share=0)
    with new_place("memory").open() as store, store.reading() as tables:
        assert relevance(hit, 0, KeywordSearch(query, tables, [])) == pytest.approx(expected)
