import re

from hypothesis import given
from hypothesis import strategies as st

from tokenmill.text.controls import any_of


@given(strings=st.lists(st.text("<|a>", min_size=1, max_size=4), max_size=8), text=st.text("<|a>", max_size=30))
def test_any_of_finds_what_a_flat_alternation_finds(strings, text):
    flat = "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
    assert any_of(strings).split(text) == re.split(f"({flat})", text)
