"""Turns a file's bytes into text, however an editor or a spreadsheet saved it."""

import codecs
import json
import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tokenmill.errors import SettingsError

BYTE_ORDER_MARK = "\ufeff"  # Decoding drops the mark at the start, but files that were joined have more in the middle.
UTF_8 = "utf-8-sig"  # This codec reads UTF-8 with or without a byte order mark.

# Windows, Excel and older Unix systems save in these. Rarer code pages would only win by accident.
GUESSED_ENCODINGS = (
    *(f"cp{number}" for number in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc_jis_2004", "koi8-r", "iso8859-2", "utf-8"),
)
_BEYOND_ASCII = re.compile(rb"[\x80-\xff](?:[\x00-\x7f]{0,40}[\x80-\xff])*+")


class Decoded(NamedTuple):
    text: str
    warning: str | None  # This tells of a guess or of lost characters. The caller adds the file's name.


def decode(data: bytes, encoding: str | None = None) -> Decoded:
    """Decodes a file that holds a user's own text. Its encoding is guessed unless it is Unicode or given.

    A file that is plainly Unicode is read as such even so, because one `encoding` may be given for a mixed folder.
    """
    if not (encoding and data.isascii() and b"\0" not in data):  # ISO-2022-JP looks like ASCII.
        with suppress(UnicodeDecodeError):
            return Decoded(decode_text(data), None)
    if (marked := json.detect_encoding(data)) in (UTF_8, "utf-16", "utf-32"):  # It has a byte order mark.
        encoding = marked
    if encoding is None:
        encoding = guess_encoding(data)
        warning = f"Its encoding was guessed to be {encoding}. If that is wrong, name the right one with --encoding."
        return Decoded(data.decode(encoding, errors="replace"), warning)
    text = data.decode(encoding, errors="replace")
    return Decoded(text, f"Bytes that are not {encoding} were replaced with \ufffd." if "\ufffd" in text else None)


def guess_encoding(data: bytes) -> str:
    import chardet  # Most files are UTF-8, and never pay for this import.

    # ASCII is the same in every code page, and pages of it would drown the few words that tell them apart.
    stretches = (match.span() for match in islice(_BEYOND_ASCII.finditer(data), 1000))
    sample = b" ".join(data[max(start - 20, 0) : end + 20] for start, end in stretches)
    return chardet.detect(sample, include_encodings=GUESSED_ENCODINGS, compat_names=False)["encoding"] or "cp1252"


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, and guesses nothing else. It is for settings and for a model's files."""
    return data.decode(json.detect_encoding(data), errors)


def with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_encoding(name: str) -> str:
    """Returns Python's name for an encoding that a user gave."""
    try:
        b"\xffText".decode(name, errors="replace")  # Some codecs, such as base64, give no text.
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise SettingsError(f"{name[:40]!r} is not an encoding. Give one such as cp1252, cp1251 or gbk.") from None
