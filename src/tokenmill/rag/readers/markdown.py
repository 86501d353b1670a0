"""Reads Markdown. It is stored as written, except for its tables and for what a rendered page hides or strikes out."""

import re
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from tokenmill.rag.readers.contents import Reading
from tokenmill.rag.readers.plain import text_of
from tokenmill.rag.readers.structure import Block, Heading
from tokenmill.rag.readers.tables import Cell, Table

_FRONT_MATTER = re.compile(r"---\n\w[^\n]*:(?s:.*?)\n---\n")
_UNSEEN = re.compile(
    r"(?P<code>``[^\n]{1,500}?``|`[^`]+`)|(?P<comment><!--(?:(?!<!--).)*?-->)"
    r"|(?<![~\\])~~(?=[^\s~])(?:(?!~~).)*+(?<!\s)~~|<(?P<tag>del|s|strike)>(?:(?!</?(?P=tag)>).)*+</(?P=tag)>",
    re.DOTALL,
)


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    text = text_of(data, reading)
    if front_matter := _FRONT_MATTER.match(text):  # Its closing line would make it a heading.
        yield front_matter[0].rstrip()
        text = text[front_matter.end() :]
    lines = text.split("\n")
    tokens = MarkdownIt("commonmark").enable("table").disable("inline").parse(text)
    kept: list[str] = []
    done = 0
    for index, token in enumerate(tokens):
        if token.map is None or token.type not in ("heading_open", "table_open", "paragraph_open", "html_block"):
            continue
        start, end = token.map
        kept += lines[done:start]
        written, done = _as_seen("\n".join(lines[start:end]), reading), end
        if token.type in ("paragraph_open", "html_block"):
            kept.append(written)
            continue
        yield "\n".join(kept).strip("\n")
        kept = []
        if token.type == "heading_open":
            yield Heading(int(token.tag[1]), _as_seen(tokens[index + 1].content, reading), written)
        else:
            yield Table(_rows(tokens, index, reading))
    yield "\n".join(kept + lines[done:]).lstrip("\n")


def _rows(tokens: Sequence[Token], index: int, reading: Reading) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    while (token := tokens[index]).type != "table_close":
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            rows[-1].append(Cell(_as_seen(token.content, reading).strip(), is_header=len(rows) == 1))
        index += 1
    return rows


def _as_seen(text: str, reading: Reading) -> str:
    def replace(match: re.Match[str]) -> str:
        if match["code"]:
            return match[0]
        reading.leave_out("comments" if match["comment"] else "struck-out text")
        return ""

    return _UNSEEN.sub(replace, text)
