import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.rag.search.excerpts import EXCERPT_CHARS, excerpt

TEXT = "Stock\n\nItem: Bolt M65; In: 195; Out: 455\n\nItem: Bolt M66;\nIn: 198; Out: 462"


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("How many Bolt M65 went out?", "… Item: Bolt M65; In: 195; Out: 455 …"),
        ("M66", "… Item: Bolt M66; In: 198; Out: 462"),
        ("What is in stock?", "Stock · Item: Bolt M65; In: 195; Out: 455 · Item: Bolt M66; In: 198; Out: 462"),
    ],
)
def test_an_excerpt_is_the_row_that_matches_or_a_heading_with_its_text(question, expected):
    assert excerpt(TEXT, question) == expected


@given(st.lists(st.text() | st.sampled_from(["\n\n", "Word. ", "x" * 300])).map("".join), st.text(max_size=9))
def test_any_text_gives_one_short_line(text, question):
    line = excerpt(text, question)
    assert len(line.splitlines()) == bool(text.strip())
    assert len(line) <= 1.5 * EXCERPT_CHARS
