"""Stores that the first release wrote. Never write them again: every later release must open them."""

import shutil
from pathlib import Path

import pytest

from support.stores import NOTES, filler, found_ids
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.sqlite import FILE_NAME

FORMATS = Path(__file__).with_name("formats")
DOCUMENTS = [
    *NOTES,
    Document(
        "policy",
        "Dr. Zoë's organizations were generously running Straße cafés; universities emerged later.\n"
        f"- Москва, हिन्दी, 한국어, ภาษาไทย and ＧＰＵ ﬁles\n\n{filler(30)}",
        {"year": 2030.0, "owner": None, "nested": {"é": [1.5]}},
    ),
]


@pytest.fixture
def first_version(place):
    if place.url:
        place.execute((FORMATS / "version-1.sql").read_text(encoding="utf-8"))
    else:
        shutil.copy(FORMATS / "version-1.db", place.data_dir / FILE_NAME)
    return place


def test_a_first_version_store_is_read_searched_and_changed(first_version, open_library):
    library = open_library(first_version)
    assert [library.get(each.id) for each in DOCUMENTS] == DOCUMENTS
    assert found_ids(library, "hunting", mode="keyword") == ["cats"]
    assert found_ids(library, "军事", mode="keyword") == ["长城"]
    assert found_ids(library, "drowsy felines", mode="vector")[0] == "cats"
    assert found_ids(library, "anything", where={"legs": 2.0, "tags": "b"}) == ["owls"]
    (receipt,) = library.put([Document("copy", NOTES[0].text)])
    assert receipt.embedded_chunks == 0
    for info in library.list():
        library.delete(info.id)
    assert {name for name, rows in first_version.contents().items() if rows} <= {
        "state",
        "format",
        "removals",
        "collections",
    }
