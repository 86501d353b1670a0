from dataclasses import replace

import pytest

from support.stores import Place
from tokenmill.rag.search.query import Query
from tokenmill.rag.search.relevance import relevant
from tokenmill.rag.search.terms import identifiers
from tokenmill.rag.store.documents import Document

TEXTS = {
    "10.0.2.1": "After lunch, somebody plugged the grey box at http://10.0.2.1:8080/admin into the wall.",
    "10.0.1.2": "Host 10.0.1.2 is a host. Which host is it? It is 10.0.1.2.",
    "10.0.2.10": "Host 10.0.2.10 is a host.",
    "C++": "The garden club's calendar was written in C++17.",
    "C#": "C is a language, and C# is a language.",
    "XK-4471-B": "See drawing XK\u20114471\u2011B.pdf before lunch.",
    "XK-4471-C": "Part XK-4471-C is part B of the XK parts.",
    "max_tokens": "Set max_tokens.",
    "tokens_max": "The max of tokens is tokens_max.",
    "10^6": "It lasts 10⁶ cycles.",
    "Lodz": "The depot is in Łódź.",
}


@pytest.mark.parametrize("options", [{"mode": "keyword", "rerank": False}, {"rerank": False}, {"rerank": True}])
def test_the_exact_spelling_ranks_first_and_alone(open_library, options):
    library = open_library(Place(data_dir=None), reranker="cross-encoder/ms-marco-MiniLM-L6-v2")
    library.put([Document(chr(ord("p") + index) * 3, text) for index, text in enumerate(TEXTS.values())])
    for spelling, text in TEXTS.items():
        query = spelling if spelling == "Lodz" else f"Which host, language or part is {spelling}?"
        first, *others = library.search(Query(text=query, **options)).hits
        assert first.text == text
        assert all(0 <= other.score < first.score <= 1 for other in others)


def test_an_identifier_is_found_behind_many_chunks_that_match_the_other_words(open_library):
    library = open_library(Place(data_dir=None))
    crowd = [Document(f"n{number}", f"Rotate amber valve gasket {number} B XK 4471.") for number in range(60)]
    library.put([*crowd, *(Document(f"o{number}", "Other.") for number in range(600)), Document("it", "XK-4471-B")])
    query = Query(text="rotate amber valve gasket XK-4471-B", mode="keyword", num_hits=1)
    assert library.search(query).hits[0].document_id == "it"


def test_a_look_alike_is_no_source_beside_the_real_thing(open_library):
    library, question = open_library(Place(data_dir=None)), "What is the warranty on pump XK-4471-B?"
    texts = {name: f"Pump XK-4471-{name} has a warranty of a year." for name in "BC"}
    library.put([Document(*each) for each in (texts | {"all": "The warranty on a pump covers its seals."}).items()])
    hits = [replace(hit, relevance=0.9) for hit in library.search(Query(text=question)).hits]
    assert [hit.document_id for hit in relevant(hits, question)] == ["B", "all"]


def test_words_years_and_amounts_are_no_identifiers():
    assert identifiers("A well-known 19th-century 25-day trip, e.g. in 2024 or the mid-1990s, with 5kg") == {}
    assert list(identifiers("E1042 at ann@example.com in .NET, order 88213").values()) == [
        ".net", "e1042", "ann@example.com", "88213"
    ]  # fmt: skip
