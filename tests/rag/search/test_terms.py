import sqlite3
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.rag.search.terms import query_terms, term_lines, terms_of


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Running cats' snake_case QX-4471", "run cat snake case qx 4471 snake_case qx-4471"),
        ("Łódź Tromsø Đà Nẵng Işık Ærø Þór œuf", "lodz tromso da nang isik aero thor oeuf"),
        ("At 10.0.2.1:80.", "at 10 0 2 1 80 10.0.2.1:80 10.0.2.1"),
        ("XK\u20114471\u2013B.pdf", "xk 4471 b pdf xk-4471-b.pdf b.pdf xk-4471-b"),
        ("C++17, C# or .NET", "c 17 c or net c++ c# .net"),
        ("10⁶ 10^6 10⁻³ m² CO₂ rule¹ ٣٤", "10 6 10 6 10 3 m2 co2 rule 1 34 10^6 10^6 10^-3"),
        ("Café ＡＢＣ ﬁsh Straße hy\u00adphen", "cafe abc fish strass hyphen"),
        ("用GPU训练模型。好", "用 gpu 训 训练 练 练模 模 模型 型 好"),
        ("Москва हिन्दी 한국", "москва हिन्दी 한 한국 국"),
        ('"*" ^ (-) 🙂', ""),
    ],
)
def test_terms(text, expected):
    assert [unicodedata.normalize("NFKC", term) for term in terms_of(text)] == expected.split()


def test_a_line_for_each_sentence():
    assert term_lines("Cats sleep. Owls hunt.") == "cat sleep\nowl hunt"


def test_a_query_loses_its_function_words_unless_they_are_all_of_it():
    assert query_terms("When do the owls hunt owls?") == ["owl", "hunt"]
    assert query_terms("谁写的") == ["写", "写的", "的"]
    assert query_terms("The Who") == ["the", "who"]


@given(st.text() | st.text("aB1 -./@^_:+#⁶ł型"))
def test_fts5_keeps_every_term_as_one_token(text):
    terms = terms_of(text)
    database = sqlite3.connect(":memory:")
    database.execute("CREATE VIRTUAL TABLE t USING fts5(x, tokenize=ascii)")
    database.execute("CREATE VIRTUAL TABLE tokens USING fts5vocab(t, instance)")
    database.execute("INSERT INTO t VALUES (?)", (" ".join(terms),))
    assert [term for (term,) in database.execute("SELECT term FROM tokens ORDER BY offset")] == terms
    assert " ".join(terms).split() == terms
    database.close()
