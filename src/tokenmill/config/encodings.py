"""Reads text as editors save it: in any Unicode encoding, with or without a byte order mark, with any line ends."""

import codecs

from tokenmill.errors import SettingsError

BYTE_ORDER_MARK = "\ufeff"  # Decoding drops the mark at the start, but files that were joined have more in the middle.
UTF_8 = "utf-8-sig"  # This codec reads UTF-8 with or without a byte order mark.

# Windows, Excel and older Unix systems save in these. Rarer code pages would only win by accident.
GUESSED_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{number}" for number in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc_jis_2004", "koi8-r", "iso8859-2"),
)

_ENCODING_BY_MARK = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # This must come before UTF-16, whose little-endian mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(data: bytes) -> str:
    """Returns the name of a codec that reads the data and drops its byte order mark.

    Legacy code pages cannot be told apart, so they count as UTF-8 and fail to decode.
    """
    for mark, encoding in _ENCODING_BY_MARK:
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    # UTF-16 shows even without a mark, because every other byte of its ASCII characters is zero.
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return UTF_8


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decodes a file's bytes in the encoding that `detect_encoding` finds. `errors` is as for `bytes.decode`."""
    return data.decode(detect_encoding(data), errors)


def with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_encoding(name: str) -> str:
    """Returns Python's name for an encoding that a user gave."""
    try:
        b"Text".decode(name, errors="replace")  # Some codecs, such as base64, give no text.
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise SettingsError(f"{name[:40]!r} is not an encoding. Give one such as cp1252, cp1251 or gbk.") from None
