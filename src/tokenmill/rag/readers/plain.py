"""Reads text and Markdown, in whatever encoding they were saved."""

import re
from collections import Counter

from tokenmill.config.encodings import BYTE_ORDER_MARK, UTF_8, detect_encoding, with_unix_line_ends
from tokenmill.rag.readers.contents import Contents, UnreadableFileError

# Windows, Excel and older Unix systems save in these. Rarer code pages would only win by accident.
_CODE_PAGES = [
    *(f"cp{number}" for number in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 874, 932, 949)),
    *("gb18030", "big5", "euc_jp", "koi8_r"),
]
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_ACCENTED = re.compile(r"[^\W\x00-\x7f²³¹¼½¾ªºµ]")
_ALPHABETS = ("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúü", "áâãàçéêíóôõú", "àèéìòù", "åäæöøé", "áðéíóúýþæö")
_SAMPLE_BYTES = 2**20
# Text in other code pages looks like this when it is read as cp1252.
_NOT_WESTERN = re.compile(r"[¡-ÿ]{4}|[^\W\d][¹³¿¾£¯][a-z]|\ufffd")
_NOT_TEXT = "is not text in a known encoding. Save it as UTF-8."


def read_plain(data: bytes) -> Contents:
    return Contents(decode(data))


def decode(data: bytes, declared: str | None = None) -> str:
    """Returns the text with Unix line ends.

    `declared` is the encoding that the file names for itself, which counts only if UTF-8 fails.
    """
    encoding = detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode(encoding, errors="replace")
        if encoding == UTF_8 and not _is_mostly_whole(text):
            text = data.decode(declared or _guess_code_page(data), errors="replace")
    if len(_CONTROL_CHARACTER.findall(text, 0, 2**16)) > min(len(text), 2**16) // 100 + 1:
        raise UnreadableFileError(_NOT_TEXT)
    text = text.replace("\0", "").replace(BYTE_ORDER_MARK, "").removesuffix("\x1a")
    return with_unix_line_ends(text)


def _is_mostly_whole(text: str) -> bool:
    """Tells UTF-8 that was cut short or has a stray byte from text in another encoding."""
    beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    return text.count("\ufffd") * 4 <= beyond_ascii


def _guess_code_page(data: bytes) -> str:
    if _is_western(data[:_SAMPLE_BYTES].decode("cp1252", errors="replace")):
        return "cp1252"
    from charset_normalizer import from_bytes

    if (best := from_bytes(data, cp_isolation=_CODE_PAGES).best()) is None:
        raise UnreadableFileError(_NOT_TEXT)
    return best.encoding


def _is_western(text: str) -> bool:
    """Returns whether the text looks right as cp1252.

    With only a few accents to go on, the detector cannot tell the Latin code pages apart, and this is the common one.
    """
    accented = Counter(_ACCENTED.findall(text.lower()))
    foreign = min(sum(count for letter, count in accented.items() if letter not in each) for each in _ALPHABETS)
    return foreign <= 1 + len(text) // 200 and not _NOT_WESTERN.search(text)
