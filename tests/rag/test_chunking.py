import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.rag import chunking
from tokenmill.rag.chunking import best_window, chunk, sentences, split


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


@pytest.mark.parametrize("cut", [chunk, split])
@given(st.lists(fragments, max_size=60).map("".join), st.integers(1, 30), st.sampled_from([words, dearer_together]))
def test_spans_fit_and_hold_the_whole_text(cut, text, limit, count):
    spans = cut(text, count, limit)
    assert all(part and part == part.strip() for part in parts(text, spans))
    assert max(count(parts(text, spans)), default=0) <= limit
    covered = [place for start, end in spans for place in range(start, end)]
    assert {place for place, character in enumerate(text) if not character.isspace()} <= set(covered)
    if cut is split:
        assert covered == sorted(set(covered))


@given(st.lists(fragments, max_size=60).map("".join), st.integers(1, 30), st.sampled_from([words, dearer_together]))
def test_the_best_window_fits(text, limit, count):
    text += " End"
    (part,) = parts(text, [best_window(text, count, limit, lambda pieces: lambda first, stop: stop - first)])
    assert part == part.strip() != ""
    assert count([part])[0] <= limit


@pytest.mark.parametrize("limit", [1, 4, 32])
def test_finding_the_best_window_tokenises_a_text_only_a_few_times(limit):
    text = " ".join(f"Sentence {number} goes on, and on, and then it goes on some more." for number in range(20))
    counted = []

    def count(texts):
        counted.extend(texts)
        return words(texts)

    span = best_window(text, count, limit, lambda pieces: lambda first, stop: "13" in " ".join(pieces[first:stop]))
    assert "13" in parts(text, [span])[0]
    assert sum(map(len, counted)) < 1.5 * len(text)


@given(st.lists(fragments, max_size=60).map("".join), st.data())
def test_no_chunk_crosses_a_border(text, data):
    borders = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=4)))
    spans = chunk(text, words, 12, borders)
    assert not [border for border in borders for start, end in spans if start < border < end]
    assert {text[place] for start, end in spans for place in range(start, end)} >= set("".join(text.split()))


@pytest.mark.parametrize("cut", [chunk, split])
@pytest.mark.parametrize("limit", range(8, 20))
def test_a_wide_row_is_cut_between_its_cells(cut, limit):
    cells = [f"Q{number}. Net, in EUR: Paid. Sum {number}, rounded" for number in range(12)]
    text = "; ".join(cells)
    found = [part.rstrip(";").split("; ") for part in parts(text, cut(text, words, limit))]
    assert len(found) > 1
    assert {cell for each in found for cell in each} == set(cells)


def test_a_markdown_table_is_cut_between_its_rows():
    rows = [f"| Item {number}. New | Paid. Thanks | {number} |" for number in range(12)]
    text = "\n".join(rows)
    assert {row for part in parts(text, chunk(text, words, 27)) for row in part.split("\n")} == set(rows)
