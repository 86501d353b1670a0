import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.rag import chunking
from tokenmill.rag.chunking import chunk, sentences, split, windows


def words(texts):
    return [len(text.split()) for text in texts]


def dearer_together(texts):
    """As when a byte-level tokenizer counts the white space between sentences."""
    return [(len(text) + 2) // 3 for text in texts]


def parts(text, spans):
    return [text[start:end] for start, end in spans]


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. J. Smith paid $3.50, e.g. for tea.", "Really?", "“Yes!”", "He left at 5 p.m. sharp."],
        ["长城很长。", "他问：“有多长？”", "很长！"],
        ["A line that was\nwrapped.", "Another."],
    ],
)
def test_sentences(expected):
    text = " ".join(expected)
    assert parts(text, sentences(text)) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_list_items_and_paragraphs_end_sentences(newline):
    text = "Title\n\nBuy\n- milk\n- eggs".replace("\n", newline)
    assert parts(text, sentences(text)) == ["Title", "Buy", "- milk", "- eggs"]


def test_a_paragraph_is_a_chunk_and_a_heading_joins_the_next():
    first, second = "One two three four five six.", "Title\n\nSeven eight nine ten eleven."
    text = f"{first}\n\n{second}\n"
    assert parts(text, chunk(text, words, 16)) == [first, second]


def test_a_long_paragraph_overlaps_by_a_sentence_and_leaves_no_runt():
    text = " ".join(f"S{number} x." for number in range(9))
    firsts_and_lasts = [(part[:2], part[-5:-3]) for part in parts(text, chunk(text, words, 8))]
    assert firsts_and_lasts == [("S0", "S3"), ("S3", "S6"), ("S5", "S8")]


def test_a_word_that_counts_as_one_token_is_still_cut():
    assert max(end - start for start, end in chunk("x" * 100_000, words, 10)) <= 160


def test_a_text_of_many_sections_is_cut_between_paragraphs(monkeypatch):
    monkeypatch.setattr(chunking, "_SECTION_CHARS", 200)
    paragraphs = [f"Paragraph {number} has a sentence. And it has another." for number in range(50)]
    text = "\n\n".join(paragraphs)
    assert parts(text, chunk(text, words, 12)) == paragraphs


fragments = st.sampled_from(["a", "Word", " ", " " * 40, ". ", "\n", "\n\n", "\r\n", "。", "长", ", ", "x" * 70, "\0"])


@pytest.mark.parametrize("cut", [chunk, split, windows])
@given(st.lists(fragments, max_size=60).map("".join), st.integers(1, 30), st.sampled_from([words, dearer_together]))
def test_spans_fit_and_hold_the_whole_text(cut, text, limit, count):
    spans = cut(text, count, limit)
    assert all(part and part == part.strip() for part in parts(text, spans))
    assert max(count(parts(text, spans)), default=0) <= limit
    covered = [place for start, end in spans for place in range(start, end)]
    assert {place for place, character in enumerate(text) if not character.isspace()} <= set(covered)
    if cut is split:
        assert covered == sorted(set(covered))
