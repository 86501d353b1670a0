import io
import zipfile
from contextlib import suppress

import openpyxl
import pptx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.damage import damaged_copies
from support.document_files import pdf_of, raw_docx, read_here, saved
from tokenmill.rag.readers import MAX_FILE_BYTES, UnreadableFileError, limits, read_file, structure
from tokenmill.rag.readers.office import package


@pytest.fixture(scope="module")
def pdf():
    return pdf_of("The café opens at nine.", None, "Staff get the ﬁrst day off.")


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def test_a_reader_s_process_returns_text_warning_and_places(pdf):
    contents = read_file("no-suffix", pdf)
    assert contents.text == "The café opens at nine.\n\nStaff get the first day off."
    assert contents.warning == "Pages that are images without text were left out: 2."
    assert [(start, place.pages) for start, place in contents.places] == [(0, (1,)), (25, (3,))]


def test_a_reader_s_process_is_told_the_encoding():
    assert read_file("a.html", "<meta charset=latin1>Шайба".encode("cp1251"), encoding="cp1251").text == "Шайба"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.doc", b"\xd0\xcf\x11\xe0" + bytes(100), r"is a \.doc"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "encrypted"),
        ("a.rtf", rb"{\rtf1 Hello}", "Rich Text"),
        ("a.zip", zipped({"a.txt": "Hello"}), "is a ZIP archive"),
        ("a.docx", raw_docx("<w:p/>")[:-30], "corrupt"),
        ("a.docx", raw_docx("<w:sdt>" * 5000 + "</w:sdt>" * 5000), "too deeply"),
        ("a.pptx", b"Plain text", "is not PPTX"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_an_unreadable_file_says_why(name, data, cause):
    with pytest.raises(UnreadableFileError, match=cause):
        read_here(name, data)


@pytest.mark.parametrize("part", ["word/document.xml", "ppt/a.xml", "xl/workbook.xml", "xl/workbook.bin"])
def test_an_archive_may_not_unpack_without_bounds(part, monkeypatch):
    monkeypatch.setattr(package, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(UnreadableFileError, match="unpacks to more than 1 MiB"):
        read_here("a", zipped({part: "x" * 2**21}))


def test_entities_cannot_spell_a_vast_text():
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    with pytest.raises(UnreadableFileError, match="corrupt"):
        read_here("a.docx", raw_docx("<w:t>&e10;</w:t>", preamble=f'<!DOCTYPE d [<!ENTITY e0 "ha">{entities}]>'))


def test_a_stray_cell_far_away_costs_nothing():
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "Near", "Far"
    assert read_here("a.xlsx", saved(workbook)).text.split() == ["Sheet:", "Sheet", "Near", "|", "Far"]


def test_a_merged_range_may_cover_the_whole_sheet():
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active.oddHeader.center.text = "All", "R&&D, page &P"
    workbook.active.merged_cells.add("A1:XFD1048576")
    assert read_here("a.xlsx", saved(workbook)).text == "Sheet: Sheet\n\nR&D, page\n\nAll"


def test_a_file_without_slides_holds_no_text():
    with pytest.raises(UnreadableFileError, match="holds no text"):
        read_here("a.pptx", saved(pptx.Presentation()))


def test_text_past_the_last_place_is_not_cited_under_it(monkeypatch):
    monkeypatch.setattr(structure, "MAX_PLACES", 2)
    contents = read_here("a.md", "".join(f"# {name}\nText\n" for name in "ABCD"))
    assert [place.heading for _, place in contents.places] == ["A", "B", None]
    assert "first 2 pages or headings" in contents.warning


def test_a_reader_in_a_child_process_gives_its_reason_or_is_stopped(pdf, monkeypatch):
    with pytest.raises(UnreadableFileError, match="is corrupt, or is not DOCX"):
        read_file("a.docx", b"Plain text")
    monkeypatch.setattr(limits, "READ_TIMEOUT_S", 0.001)
    with pytest.raises(UnreadableFileError, match="was not read within"):
        read_file("a.pdf", pdf)


def test_an_abandoned_reader_s_process_is_killed(pdf):
    before, readers = set(psutil.Process().children()), []

    def abandon():
        readers.extend(set(psutil.Process().children()) - before)
        readers[0].suspend()  # so it can never end by itself
        raise TimeoutError

    with pytest.raises(TimeoutError):
        read_file("a.pdf", pdf, abandon)
    assert not readers[0].is_running()


def test_an_oversized_file_is_refused():
    with pytest.raises(UnreadableFileError, match="larger than 64 MiB"):
        read_file("a.txt", bytes(MAX_FILE_BYTES + 1))


@settings(max_examples=40)
@given(st.data())
def test_a_damaged_pdf_gives_text_or_a_reason(pdf, data):
    with suppress(UnreadableFileError):
        assert read_here("a.pdf", data.draw(damaged_copies(pdf))).text.strip()
