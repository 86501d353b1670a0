"""Extracts the text that a browser would show, without scripts and menus."""

import codecs
import re
from collections import Counter
from html.parser import HTMLParser

from tokenmill.rag.readers.contents import Contents, join_paragraphs
from tokenmill.rag.readers.plain import decode

_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav", "select"}
_BLOCKS = {
    "address", "article", "aside", "blockquote", "body", "caption", "dd", "details", "div", "dl", "dt", "fieldset",
    "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "header", "hr", "li", "main", "ol",
    "p", "pre", "section", "summary", "table", "title", "tr", "ul",
}  # fmt: skip
_CHARSET = re.compile(rb"<meta[^<>]+charset\s*=\s*[\"']?([\w-]+)", re.IGNORECASE)
# Browsers read these encodings as their supersets too.
_SUPERSETS = {"iso8859-1": "cp1252", "ascii": "cp1252", "gb2312": "gb18030", "gbk": "gb18030"}
_SPACES = re.compile(r"[ \t\n\f]+")


def read_html(data: bytes) -> Contents:
    page = _Page()
    page.feed(decode(data, _declared_encoding(data)))
    page.close()
    return Contents(join_paragraphs("".join(pieces) for pieces in page.paragraphs))


def _declared_encoding(data: bytes) -> str | None:
    if not (match := _CHARSET.search(data, 0, 4096)):
        return None
    try:
        name = codecs.lookup(match[1].decode()).name
        b" ".decode(name, errors="replace")  # Some codecs, such as base64, give no text.
    except (LookupError, UnicodeError):
        return None
    return None if name.startswith("utf") else _SUPERSETS.get(name, name)


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.paragraphs: list[list[str]] = [[]]
        self._open: list[str] = []
        self._times_open: Counter[str] = Counter()
        self._unseen = 0  # This counts the open elements whose text is left out.
        self._in_pre = self._in_cell = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._open.append(tag)
        self._times_open[tag] += 1
        if tag in _UNSEEN:
            self._unseen += 1
        elif tag in ("td", "th"):
            self._in_cell = True
            if self.paragraphs[-1]:
                self.handle_data(" | ")
        elif tag == "br" and not self._unseen:
            self.paragraphs[-1].append("\n")
        self._in_pre |= tag == "pre"
        self._end_block(tag)

    def handle_endtag(self, tag: str) -> None:
        """Also closes what was left open inside, or one unclosed menu would hide the rest of the page."""
        closed = None
        while closed != tag and self._times_open[tag]:
            closed = self._open.pop()
            self._times_open[closed] -= 1
            self._unseen -= closed in _UNSEEN
        self._in_pre &= tag != "pre"
        self._end_block(tag)

    def handle_data(self, data: str) -> None:
        pieces = self.paragraphs[-1]
        if not self._in_pre:
            data = _SPACES.sub(" ", data)
            data = data if pieces and not pieces[-1][-1].isspace() else data.lstrip(" ")
        if data and not self._unseen:
            pieces.append(data)

    def _end_block(self, tag: str) -> None:
        self._in_cell &= tag not in ("tr", "table")
        # Word processors wrap each cell in one of these, but a row belongs together.
        if self._in_cell and tag in ("p", "div"):
            self.handle_data(" ")
        elif tag in _BLOCKS and self.paragraphs[-1]:
            self.paragraphs.append([])
