"""PDF and DOCX files, written by other libraries than the code that reads them."""

import io
import zipfile

import docx
import pypdf
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from tokenmill.rag.readers.contents import Reading, check_size
from tokenmill.rag.readers.kinds import kind_of, read_kind

_WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:m="urn:math"'


def read_here(name, data):
    """Reads a file without the process that guards the reader, which would take most of a test's time."""
    data = data.encode() if isinstance(data, str) else data
    check_size(len(data))
    return read_kind(kind_of(name, data), data, Reading())


def paragraphs_of(name, data):
    return read_here(name, data).text.split("\n\n")


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def pdf_of(*pages):
    """A page for each text; None gives one that is only a picture, like a scan."""
    with io.BytesIO() as file:
        with rc_context({"pdf.fonttype": 42}), PdfPages(file) as pdf:
            for text in pages:
                page = Figure()
                page.figimage([[0, 1], [1, 0]]) if text is None else page.text(0.1, 0.5, text)
                pdf.savefig(page)
        return file.getvalue()


def encrypted(pdf, password):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf))
    writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def docx_of(*paragraphs, table=()):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    grid = document.add_table(0, len(table[0])) if table else None
    for row in table:
        for cell, text in zip(grid.add_row().cells, row, strict=True):
            cell.text = text
    return saved(document)


def raw_docx(body, *, preamble="", **other_parts):
    """From the XML of its body, and of parts such as footnotes."""
    with io.BytesIO() as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, xml in {"document": body, **other_parts}.items():
                archive.writestr(f"word/{name}.xml", f"{preamble}<w:{name} {_WORD}>{xml}</w:{name}>")
        return file.getvalue()
