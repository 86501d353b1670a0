"""Reads the text layer of a PDF."""

import io
import logging
import unicodedata

from pypdf import PageObject, PasswordType, PdfReader

from tokenmill.rag.places import Place, PlaceMark
from tokenmill.rag.readers.contents import Contents, UnreadableFileError, check_length, join_paragraphs

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_MAX_PAGES_NAMED = 10


def read_pdf(data: bytes) -> Contents:
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # pypdf reports every flaw that it works around.
    reader = PdfReader(io.BytesIO(data))
    # A file that only forbids printing or editing is encrypted with the empty password.
    if reader.is_encrypted and reader.decrypt("") == PasswordType.NOT_DECRYPTED:
        raise UnreadableFileError("is encrypted. Save a copy without the password.")
    texts, scanned, length = [], [], 0
    for number, page in enumerate(reader.pages, 1):
        texts.append(text := page.extract_text().translate(_LIGATURES))
        check_length(length := length + len(text))
        if not text.strip() and _has_image(page):
            scanned.append(number)
    text = join_paragraphs(texts)
    if scanned and not text:
        raise UnreadableFileError("is a scan: its pages are images without text. Run OCR on it, such as ocrmypdf.")
    places, start = [], 0
    for number, page_text in enumerate(map(str.strip, texts), 1):
        if page_text:
            places.append(PlaceMark(start, Place(pages=(number,))))
            start += len(page_text) + 2
    return Contents(text, _scanned_pages(scanned) if scanned else None, tuple(places))


def _has_image(page: PageObject) -> bool:
    return len(page.images) > 0


def _scanned_pages(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:_MAX_PAGES_NAMED]))
    more = f" and {len(numbers) - _MAX_PAGES_NAMED} more" if len(numbers) > _MAX_PAGES_NAMED else ""
    return f"Pages that are images without text were left out: {named}{more}."
