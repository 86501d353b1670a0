import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.document_files import paragraphs_of, read_here
from tokenmill.config.encodings import check_encoding
from tokenmill.errors import SettingsError
from tokenmill.rag.readers import UnreadableFileError, contents, is_known_kind, read_file

FRENCH = "Le café de Zoë coûte 5 € – « très cher », dit-elle. Où est l’hôtel ?"
POLISH = "Każdy pracownik może wziąć urlop. Wniosek należy złożyć w dziale kadr, najpóźniej w środę przed południem."
CZECH = "Každý zaměstnanec má nárok na dovolenou. Žádost je třeba podat včas, nejpozději ve středu před polednem."
RUSSIAN = "Каждый сотрудник имеет право на отпуск. Заявление нужно подать в отдел кадров не позднее среды."
CHINESE = "每位员工每年有二十天的带薪假期。请假申请必须提前一周提交给人事部门，并且需要经理的批准。"
TRADITIONAL = "每位員工每年有二十天的帶薪假期。請假申請必須提前一週提交給人事部門，並且需要經理的批准。"
JAPANESE = "すべての社員は年に二十日の有給休暇を取ることができます。申請は一週間前までに人事部に提出してください。"
KOREAN = "모든 직원은 매년 이십 일의 유급 휴가를 받을 수 있습니다. 신청서는 일주일 전에 인사부에 제출해야 합니다."


def text_of(name, data):
    return read_here(name, data).text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        ("Die Größe der Tür: 2 m².", "cp1252"),
        ("¿Cuánto cuesta la información? ¡Muchísimo!", "latin-1"),
        ("It’s the staff’s “café”.", "cp1252"),
        (POLISH, "cp1250"),
        (CZECH, "cp1250"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        (CHINESE, "gbk"),
        (CHINESE, "utf-16"),
        (TRADITIONAL, "big5"),
        (JAPANESE, "shift_jis"),
        (KOREAN, "euc_kr"),
    ],
    ids=lambda value: value[:10],
)
def test_text_is_read_in_the_encoding_it_was_saved_in(text, encoding):
    assert text_of("notes.txt", f"{text}\r\n\r\nEnd\r".encode(encoding)) == f"{text}\n\nEnd\n"


def test_one_broken_character_does_not_change_the_encoding():
    assert text_of("cut.md", CHINESE.encode()[:-1]) == CHINESE[:-1] + "\ufffd"


def test_a_guess_is_named_and_can_be_overridden():
    data = ("1,Bolt,5\n" * 3000 + "2,Шайба плоская,4").encode("cp1251")
    guessed = read_file("a.txt", data)
    assert guessed.text.endswith("Шайба плоская,4")
    assert "guessed to be cp1251" in guessed.warning
    given = read_file("a.txt", data, encoding="cp1252")
    assert (given.text, given.warning) == (data.decode("cp1252"), None)


def test_a_given_encoding_spares_unicode_and_tells_what_it_cannot_read():
    for encoding in ("utf-8", "utf-16"):
        assert read_file("a.txt", FRENCH.encode(encoding), encoding="cp1251").text == FRENCH
    assert read_file("a.txt", JAPANESE.encode("iso2022_jp"), encoding="iso2022_jp").text == JAPANESE
    assert "not utf-8 were replaced" in read_file("a.txt", b"caf\xe9", encoding="utf-8").warning


@pytest.mark.parametrize("name", ["nonsense", "base64", "idna", "a\0b", ""])
def test_a_name_that_is_no_encoding_is_refused(name):
    with pytest.raises(SettingsError, match="not an encoding"):
        check_encoding(name)


@pytest.mark.parametrize("name", ["main.py", "config.YAML", "Dockerfile", "tsconfig.json"])
def test_source_and_configuration_files_are_stored_as_written(name):
    text = '// Keep it.\n{\n    "port": 80  # ~~not~~ <b>markup</b>\n}\n'
    assert is_known_kind(name)
    assert text_of(name, text) == text


def test_markdown_has_headings_and_tables_and_loses_what_is_struck_out():
    text = (
        "---\ntitle: Rules\n---\n# Leave\n## Days\n\nIt is ~~20~~25 days, `~~not this~~`.<!-- draft -->\n\n"
        "```\n# no heading ~~here~~\n```\n\nPay\n---\n| Day | Debit | Credit |\n|--|--|--|\n| Mon | | 50 |\n"
    )
    read = read_file("a.md", text.encode())
    assert read.text.split("\n\n") == [
        "---\ntitle: Rules\n---", "# Leave", "## Days", "It is 25 days, `~~not this~~`.",
        "```\n# no heading ~~here~~\n```", "Pay\n---", "Day: Mon; Credit: 50",
    ]  # fmt: skip
    places = [(read.text[start:][:7], place.heading) for start, place in read.places]
    assert places == [("# Leave", "Leave > Days"), ("Pay\n---", "Leave > Pay")]
    assert read.warning == "Left out: struck-out text, comments."


@pytest.mark.parametrize(
    "table",
    [
        'name,city,pay\nAnn,"Paris, TX","1,5"\nBob,,2\n',
        "name;city;pay\r\nAnn;Paris, TX;1,5\r\nBob;;2\r\n;;\r\n",
        "sep=;\nname;city;pay\nAnn;Paris, TX;1,5\n\nname;city;pay\nBob;;2",
        "name\tcity\tpay\t\nAnn\tParis, TX\t1,5\t\nBob\t\t2\t\n",
        'name, city, pay\nAnn, "Paris, TX", "1,5"\nBob, , 2\n',
    ],
)
def test_a_row_names_its_columns(table):
    assert text_of("staff.csv", table) == "name: Ann; city: Paris, TX; pay: 1,5\n\nname: Bob; pay: 2"


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("Staff list,,\n,,\nname,city,pay\nAnn,Oslo,3,extra", "Staff list\n\nname: Ann; city: Oslo; pay: 3; extra"),
        ("Exported,May,\na,b,c\n1,2,3", "Exported May\n\na: 1; b: 2; c: 3"),
        (",city\n0,Oslo", "0; city: Oslo"),
        ('note\nFirst, second\nThird\nFourth\n"Fifth"', "note\n\nFirst, second\n\nThird\n\nFourth\n\nFifth"),
        ("only,one,row", "only | one | row"),
    ],
)
def test_odd_tables_lose_nothing(table, expected):
    assert text_of("odd.csv", table) == expected


@pytest.mark.parametrize("rest", ["", 'Pin\t"3"\t1\n', 'Pin 3"x\t3\t1\n'])
def test_a_quote_that_is_not_closed_swallows_no_rows(rest):
    read = read_here("a.tsv", f'item\tsize\tprice\n"Big pipe\t5\t10\nBolt\t2\t3\n{rest}')
    assert read.text.split("\n\n")[:2] == ['item: "Big pipe; size: 5; price: 10', "item: Bolt; size: 2; price: 3"]
    assert "quote is not closed" in read.warning


@pytest.mark.parametrize("last", ["25", "2030-01-02", "$1.50", "a@example.com", "1999", "XK-44"])
def test_a_first_row_of_data_names_no_columns(last):
    read = read_here("a.csv", f"Ann,Oslo,{last}\nBob,,{last}\n")
    assert read.text == f"Ann | Oslo | {last}\n\nBob |  | {last}"
    assert "no header" in read.warning


def test_a_header_that_only_words_stand_under_is_named_as_a_guess():
    assert (
        read_here("a.csv", "Ann,Oslo\nBob,Paris").warning == "The row 'Ann, Oslo' was guessed to be a table's header."
    )
    assert read_here("a.csv", "name,age\nBob,30").warning is None


def test_years_may_name_columns_and_a_second_table_has_its_own():
    assert paragraphs_of("a.csv", "Site,2029,2030\nLeeds,4,5\n,,\nName,Pay,Days\nAnn,3,20") == [
        "Site: Leeds; 2029: 4; 2030: 5",
        "Name: Ann; Pay: 3; Days: 20",
    ]


def test_each_part_of_a_long_row_says_whose_it_is():
    names = [f"column {letter * 20}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    parts = paragraphs_of("a.csv", f"name,{','.join(names)}\nAnn{',7' * 26}")
    assert [part[:11] for part in parts] == ["name: Ann; "] * 2
    assert "; ".join(part[11:] for part in parts) == "; ".join(f"{name}: 7" for name in names)


CELLS = st.text('ab,;|"é 1\n', min_size=1, max_size=6).map(lambda cell: f"x{cell}y")


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
@example([("x", "y", 'x",\ny')], ",")
def test_what_the_csv_module_writes_is_read_back(rows, delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("a", "b", "c"), *rows])
    assert text_of("t.csv", file.getvalue()) == "\n\n".join(f"a: {a}; b: {b}; c: {c}" for a, b, c in rows)


def test_json_lines_and_json_give_a_paragraph_for_each_record():
    records = [{"q": "Größe?", "tags": ["a", "b"], "by": {"id": 0, "ok": False, "gone": None}}, "Plain"]
    expected = "q: Größe?\ntags: a\ntags: b\nby.id: 0\nby.ok: false\n\nPlain"
    assert text_of("a.jsonl", "\r\n\r\n".join(map(json.dumps, records)).encode("utf-16")) == expected
    assert text_of("a.json", json.dumps(records, indent=2)) == expected
    assert text_of("half.jsonl", '{"a": "x\\ud83d"}') == "a: x?"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b" \n", "holds no text"),
        ("a.html", b"<script>app()</script>", "holds no text"),
        ("a.txt", bytes(range(256)) * 8, "not text"),
        ("a.jsonl", b'{"a": 1}\n{"a": ', "not valid JSON at line 2"),
        ("a.jsonl", b'{"a": "cut', r"column 7: Unterminated string\.$"),
        ("a.jsonl", b"[" * 100_000, "nests"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_file_without_text_says_why(name, data, cause):
    with pytest.raises(UnreadableFileError, match=cause):
        read_here(name, data)


def test_a_small_table_cannot_spell_a_vast_text(monkeypatch):
    monkeypatch.setattr(contents, "MAX_TEXT_CHARS", 10_000)
    with pytest.raises(UnreadableFileError, match="more than 10,000 characters"):
        text_of("wide.csv", "a" * 1000 + ",b\n" + "1,2\n" * 100)


@settings(max_examples=150)
@given(
    st.sampled_from(["a.txt", "a.html", "a.csv", "a.jsonl", "a.md", "a.eml"]),
    st.binary(max_size=40) | st.text('<>!/[]{}"\\:,;&#tdp \n1é', max_size=40).map(str.encode),
)
def test_any_bytes_give_text_or_a_reason(name, data):
    with suppress(UnreadableFileError):
        assert read_here(name, data).text.encode().strip()
