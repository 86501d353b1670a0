import psutil
import pytest

from support.document_files import docx_of, encrypted, pdf_of, raw_docx
from tokenmill.rag.readers import MAX_FILE_BYTES, UnreadableFileError, docx, kinds, read_file
from tokenmill.rag.readers.kinds import read_kind


def run(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


@pytest.fixture(scope="module")
def pdf():
    return pdf_of("The café opens at nine.", None, "Staff get the ﬁrst day off.")


def test_a_pdf_gives_its_text_and_names_the_scanned_pages(pdf):
    contents = read_file("no-suffix", pdf)
    assert contents.text == "The café opens at nine.\n\nStaff get the first day off."
    assert contents.warning == "Pages that are images without text were left out: 2."
    assert [(start, place.pages) for start, place in contents.places] == [(0, (1,)), (25, (3,))]


def test_a_pdf_that_opens_without_a_password_is_read(pdf):
    assert read_kind("PDF", encrypted(pdf, "")) == read_kind("PDF", pdf)


def test_unreadable_pdfs_say_why(pdf):
    for data, cause in ((encrypted(pdf, "secret"), "encrypted"), (pdf_of(None), "scan"), (pdf[:300], "corrupt")):
        with pytest.raises(UnreadableFileError, match=cause):
            read_kind("PDF", data)


def test_a_docx_gives_paragraphs_and_rows():
    data = docx_of("Größe\tzählt.", "", "你好\nthere", table=[("Role", "Days"), ("Cook", "25")])
    assert read_file("a.docx", data).text == "Größe\tzählt.\n\n你好\nthere\n\nRole | Days\n\nCook | 25"


def test_a_docx_is_read_with_its_changes_accepted():
    body = (
        f"<w:p>{run('The limit is ')}<w:del><w:r><w:delText>5</w:delText></w:r></w:del><w:ins>{run(9)}</w:ins></w:p>"
        f"<w:sdt><w:sdtContent><w:p><w:moveFrom>{run('Old')}</w:moveFrom>{run('Field')}</w:p></w:sdtContent></w:sdt>"
    )
    data = raw_docx(body, footnotes=f"<w:footnote><w:p>{run('A note')}</w:p></w:footnote>")
    assert read_kind("DOCX", data).text == "The limit is 9\n\nField\n\nA note"


def test_unreadable_docx_files_say_why(monkeypatch):
    monkeypatch.setattr(docx, "MAX_UNPACKED_BYTES", 2**20)
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    for data, cause in (
        (b"\xd0\xcf\x11\xe0" + bytes(100), "encrypted"),
        (raw_docx(run("x"))[:-30], "corrupt"),
        (raw_docx(run("x" * 2**21)), "unpacks to more than 1 MiB"),
        (raw_docx(run("&e10;"), preamble=f'<!DOCTYPE d [<!ENTITY e0 "ha">{entities}]>'), "corrupt"),
    ):
        with pytest.raises(UnreadableFileError, match=cause):
            read_kind("DOCX", data)


def test_a_reader_in_a_child_process_gives_its_reason_or_is_stopped(pdf, monkeypatch):
    with pytest.raises(UnreadableFileError, match="is corrupt, or is not DOCX"):
        read_file("a.docx", b"Plain text")
    monkeypatch.setattr(kinds, "READ_TIMEOUT_S", 0.001)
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
