import json

import pytest

from tokenmill.rag.places import Place, PlaceMark, borders, place_of

MARKS = [
    PlaceMark(5, Place(attachment="a.pdf", pages=(1,))),
    PlaceMark(10, Place(attachment="a.pdf", pages=(3,))),
    PlaceMark(20, Place(attachment="b.pdf", pages=(7,))),
    PlaceMark(30, Place(sheet="Costs")),
]


@pytest.mark.parametrize(
    ("start", "end", "words"),
    [
        (0, 4, ""),
        (5, 10, "attachment a.pdf, page 1"),
        (9, 11, "attachment a.pdf, pages 1-3"),
        (10, 25, "attachment a.pdf, page 3"),
        (30, 99, "sheet Costs"),
    ],
)
def test_a_span_has_the_place_where_it_begins_and_all_its_pages(start, end, words):
    assert str(place_of(MARKS, start, end)) == words


def test_a_new_page_is_no_border():
    assert borders(MARKS) == [5, 20, 30]


def test_a_place_goes_through_json():
    place = Place(pages=(2, 3), heading="Leave")
    assert place.to_json() == {"pages": [2, 3], "heading": "Leave"}
    assert Place.from_json(json.loads(json.dumps(place.to_json()))) == place
