"""Reads Word's files as XML.

python-docx is not used, because it passes over tracked insertions, content controls, text boxes and footnotes.
"""

import io
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from tokenmill.rag.readers.contents import Contents, UnreadableFileError, join_paragraphs

MAX_UNPACKED_BYTES = 128 * 2**20

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # Encrypted documents start with this, as do those in the format before DOCX.
_NOTES = ("word/footnotes.xml", "word/endnotes.xml")
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# These hold no visible text, but a second copy for older programs, tracked removals or tab stops.
_UNSEEN = ("Fallback", "del", "moveFrom", "pPr")


def read_docx(data: bytes) -> Contents:
    if data.startswith(_COMPOUND_FILE):
        raise UnreadableFileError("is encrypted, or in Word's old .doc format. Save it as DOCX without a password.")
    with ZipFile(io.BytesIO(data)) as archive:
        names = [_main_part(archive), *(name for name in _NOTES if name in archive.namelist())]
        # The reader stops at the size that the archive states, so a false size cannot get past this.
        if sum(archive.getinfo(name).file_size for name in names) > MAX_UNPACKED_BYTES:
            raise UnreadableFileError(f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB. Split it.")
        parts = [ElementTree.fromstring(archive.read(name)) for name in names]
    return Contents(join_paragraphs(text for part in parts for text in _paragraphs(part)))


def _main_part(archive: ZipFile) -> str:
    """Returns the name of the part with the body, which is document2.xml if Word for the web wrote it."""
    for name in archive.namelist():
        if name.startswith("word/document") and name.endswith(".xml"):
            return name
    raise UnreadableFileError("is a ZIP archive, but not a Word document.")


def _paragraphs(parent: Element) -> Iterator[str]:
    for element in parent:
        tag = _tag(element)
        if tag == "p":
            yield "".join(_runs(element))
        elif tag == "tr":
            yield " | ".join(filter(None, (" ".join(_paragraphs(cell)).strip() for cell in element)))
        elif tag not in _UNSEEN:
            yield from _paragraphs(element)


def _runs(parent: Element) -> Iterator[str]:
    for element in parent:
        tag = _tag(element)
        if tag == "t":
            yield element.text or ""
        elif tag in _CHARACTERS:
            yield _CHARACTERS[tag]
        elif tag == "txbxContent":
            yield from (f"\n{text}\n" for text in _paragraphs(element))
        elif tag not in _UNSEEN:
            yield from _runs(element)


def _tag(element: Element) -> str:
    """Returns the tag without its namespace, which differs between the standard's strict and transitional forms."""
    return element.tag.rpartition("}")[2]
