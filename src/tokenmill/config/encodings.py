"""Turns a file's bytes into text, however an editor or a spreadsheet saved it."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, NamedTuple, cast

from tokenmill.errors import SettingsError

BYTE_ORDER_MARK = "\ufeff"  # Decoding drops the mark at the start, but files that were joined have more in the middle.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # These codecs drop a byte order mark.
_WIDE = ("utf-16", "utf-32")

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
    if not (encoding and _may_pass_for_utf_8(data, encoding)):
        with suppress(UnicodeDecodeError):
            return Decoded(decode_text(data), None)
    if (marked := json.detect_encoding(data)) in _MARKED:
        encoding = marked
    if encoding is None:
        encoding = guess_encoding(data)
        warning = f"Its encoding was guessed to be {encoding}. If that is wrong, name the right one with --encoding."
        return Decoded(data.decode(encoding, errors="replace"), warning)
    text = data.decode(encoding, errors="replace")
    return Decoded(text, f"Bytes that are not {encoding} were replaced with \ufffd." if "\ufffd" in text else None)


def decode_lines(source: BinaryIO, encoding: str | None = None) -> Iterator[Decoded]:
    """Decodes each line as it arrives, since whoever writes to a pipe may wait for an answer before the next."""
    stream = source if isinstance(source, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, source))
    found = json.detect_encoding(stream.peek(4)[:4])
    if wide := next((name for name in (found, encoding or "") if name.startswith(_WIDE)), None):
        # In these, a byte that looks like the end of a line may be part of another character.
        return (Decoded(line, None) for line in io.TextIOWrapper(stream, wide, errors="replace"))
    return (decode(line, encoding) for line in stream)


def _may_pass_for_utf_8(data: bytes, encoding: str) -> bool:
    """ISO-2022-JP looks like ASCII, and so does Russian in UTF-16, but for the NUL in each space."""
    return encoding.startswith(_WIDE) if b"\0" in data else data.isascii()


def guess_encoding(data: bytes) -> str:
    import chardet  # Most files are UTF-8, and never pay for this import.

    # chardet rules UTF-8 out at the first stray byte, as in a log, and its next guess would garble the whole file.
    valid = data.decode(errors="ignore")
    if len(valid) - len(valid.encode("ascii", "ignore")) >= 2 * (len(data) - len(valid.encode())):
        return "utf-8"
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
