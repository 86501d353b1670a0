"""Reads plain text, source code and configuration files, which are stored as they were written."""

import re
from collections.abc import Iterator

from tokenmill.config.encodings import BYTE_ORDER_MARK, decode, with_unix_line_ends
from tokenmill.rag.readers.contents import Reading, UnreadableFileError

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")


def read(data: bytes, reading: Reading) -> Iterator[str]:
    yield text_of(data, reading)


def text_of(data: bytes, reading: Reading, declared: str | None = None) -> str:
    """Returns the text with Unix line ends. `declared` is the encoding that the file names for itself."""
    text, warning = decode(data, reading.encoding or declared)
    if len(_CONTROL_CHARACTER.findall(text, 0, 2**16)) > min(len(text), 2**16) // 100 + 1:
        raise UnreadableFileError("is not text in a known encoding. Save it as UTF-8.")
    reading.warn(warning)
    return with_unix_line_ends(text.replace("\0", "").replace(BYTE_ORDER_MARK, "").removesuffix("\x1a"))
