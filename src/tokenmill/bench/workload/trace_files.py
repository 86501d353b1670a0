"""Reads the lines of a trace: Mooncake's JSON Lines, the Azure and BurstGPT tables, and files named like them.

One line is in memory at a time. A value is read only where it can mean one thing.
"""

import csv
import gzip
import io
import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from pydantic_core import from_json

from tokenmill.bench.settings import NUMBER, SECONDS_PER_UNIT
from tokenmill.bench.workload.files import MAX_TITLE_ROWS
from tokenmill.bench.workload.lengths import MAX_TOKENS
from tokenmill.config.encodings import BYTE_ORDER_MARK

MAX_LINE_CHARS = 4 << 20  # This holds the hash ids of the longest prompt, in blocks of 16 tokens.
EXPORT_VERSION = 1  # `tokenmill trace` marks its first line with this, as `tokenmill_trace`.

# Names are compared in lower case, without spaces or punctuation. A time's name may end in its unit.
_TIME = re.compile(r"(timestamp|time|arrivaltime|arrival|arrivedat|datetime|ts)(s|sec|seconds|ms|milliseconds|us|ns)?")
_UNITS = {"sec": "s", "seconds": "s", "milliseconds": "ms"}
_INPUTS = ("inputlength", "contexttokens", "requesttokens", "inputtokens", "prompttokens", "numprefilltokens")
_OUTPUTS = ("outputlength", "generatedtokens", "responsetokens", "outputtokens", "completiontokens", "numdecodetokens")
# A bare number is in the unit of the layout that has this column: Qwen's, Mooncake's, BurstGPT's and Vidur's.
_UNIT_BY_COLUMN = {"chatid": "s", "inputlength": "ms", "requesttokens": "s", "arrivedat": "s"}
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,'\s]\d{3})+")
_WITH_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+?\d+")
_WITH_UNIT = re.compile(rf"({NUMBER})\s*([a-z]+)")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d{4,},\d+|\d+,(\d\d?|\d{4,}))")  # "1,500" could also be 1500.
_DATE = re.compile(r"(\d{4})[-/.](\d\d)[-/.](\d\d)(?=[T ]\d)")

TimeKind = Literal["a bare number", "a number with a unit", "a date", "a date with a time zone"]


class MalformedTraceError(Exception):
    """Has a message that is meant to follow the file's name, such as "holds no requests"."""


class TraceLine(NamedTuple):
    number: int
    time: float | None  # A bare number is as written. Any other time is in seconds.
    time_kind: TimeKind
    unit: str | None  # This is the unit of a bare number, if the names tell.
    input_tokens: int
    output_tokens: int
    hash_ids: list[int | str]
    block_tokens: int | None
    follows: str | None  # The prompt quotes the request that has this for its last hash id, and that request's answer.


@dataclass(frozen=True)
class _Layout:
    """Gives the position of each column that matters."""

    time: int | None
    input: int
    output: int
    hash_ids: int | None
    block_size: int | None
    follows: int | None
    named_unit: str | None
    usual_unit: str | None


def read_trace_lines(path: Path) -> Iterator[TraceLine]:
    with _opened(path) as file:
        lines = _numbered_lines(file)
        head = list(itertools.islice(lines, MAX_TITLE_ROWS))
        if not head:
            return
        if head[0][1].startswith("{"):
            yield from _read_json_lines(itertools.chain(head, lines))
        elif head[0][1].startswith("["):
            raise MalformedTraceError(f"begins a JSON list at line {head[0][0]}. Write one request on each line")
        else:
            yield from _read_table(head, lines)


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    with path.open("rb") as raw:
        data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        # Only digits and names matter, so a stray byte in another column does no harm.
        with io.TextIOWrapper(cast(Any, data), json.detect_encoding(data.peek(4)), errors="replace") as text:
            yield text


def _numbered_lines(file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Leaves out blank lines and comments. A comment has a space after its sign, unlike a spreadsheet's #N/A."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise MalformedTraceError(f"has over {MAX_LINE_CHARS:,} characters at line {number}")
        line = line.strip(f" \n\x1a{BYTE_ORDER_MARK}")
        if line and not line.isspace() and not line.startswith(("# ", "// ")):
            yield number, line


def _read_json_lines(lines: Iterator[tuple[int, str]]) -> Iterator[TraceLine]:
    for number, line in lines:
        try:
            fields = from_json(line)
        except ValueError as error:
            cause = str(error).replace("line 1 column", "column")
            raise MalformedTraceError(f"is not one JSON object at line {number}: {cause}") from None
        if not isinstance(fields, dict):
            raise MalformedTraceError(f"is not one JSON object at line {number}")
        if fields.get("tokenmill_trace", EXPORT_VERSION) != EXPORT_VERSION:
            raise MalformedTraceError(f"has a newer format at line {number} than this release reads. Upgrade Tokenmill")
        if (layout := _layout_of(tuple(fields))) is None:
            has = ", ".join(map(_quoted, list(fields)[:8])) or "an empty object"
            raise MalformedTraceError(
                f"needs 'input_length' and 'output_length' at line {number}, which has {has}. "
                "A file of prompts or a batch file goes to --prompts"
            )
        yield _parse(number, list(fields.values()), layout)


def _read_table(head: list[tuple[int, str]], rest: Iterator[tuple[int, str]]) -> Iterator[TraceLine]:
    index, delimiter, header, layout = _find_header(head)
    lines = itertools.chain(head[index + 1 :], rest)
    for number, line in lines:
        row = _cells(number, line, delimiter, lines)
        if row == header or not "".join(row).strip():
            continue  # Files that were joined repeat the header.
        if "".join(row[len(header) :]).strip():
            raise MalformedTraceError(f"has more cells at line {number} than its header")
        yield _parse(number, row + [""] * (len(header) - len(row)), layout)


def _find_header(head: list[tuple[int, str]]) -> tuple[int, str, list[str], _Layout]:
    for (index, (_, line)), delimiter in itertools.product(enumerate(head), ",;\t|"):
        header = line.split(delimiter)
        if layout := _layout_of(tuple(header)):
            return index, delimiter, _cells(head[index][0], line, delimiter, iter(())), layout
    raise MalformedTraceError(
        f"has no header that names the lengths; line {head[0][0]} is {_quoted(head[0][1])}. "
        "Begin it with a row such as timestamp_s,input_tokens,output_tokens"
    )


def _cells(number: int, line: str, delimiter: str, later: Iterator[tuple[int, str]]) -> list[str]:
    """Takes as many of the `later` lines as a quoted cell runs on for."""
    if '"' not in line:
        return line.split(delimiter)
    csv.field_size_limit(MAX_LINE_CHARS)
    source = itertools.chain([line], (f"\n{text}" for _, text in later))
    try:
        return next(csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise MalformedTraceError(f"opens a quote at line {number} that does not close at its cell's end") from None


@lru_cache(maxsize=8)
def _layout_of(names: tuple[str, ...]) -> _Layout | None:
    plain = [re.sub(r"[^a-z0-9]", "", name.lower()) for name in names]

    def find(*wanted: str) -> int | None:
        return next((plain.index(name) for name in wanted if name in plain), None)

    if (input := find(*_INPUTS)) is None or (output := find(*_OUTPUTS)) is None:
        return None
    times = [match for name in plain if (match := _TIME.fullmatch(name))]
    # A plain "time" beside a timestamp is more likely a duration.
    time = min(times, key=lambda match: match[1] == "time", default=None)
    return _Layout(
        time=find(time[0]) if time else None,
        input=input,
        output=output,
        hash_ids=find("hashids"),
        block_size=find("blocksize"),
        follows=find("follows"),
        named_unit=_UNITS.get(time[2], time[2]) if time else None,
        usual_unit=next((unit for column, unit in _UNIT_BY_COLUMN.items() if column in plain), None),
    )


def _parse(number: int, values: list[Any], layout: _Layout) -> TraceLine:
    time, kind = _time(number, None if layout.time is None else values[layout.time])
    unit = layout.named_unit or layout.usual_unit
    if not layout.named_unit and unit == "ms" and time is not None and not time.is_integer():
        unit = None  # Mooncake's milliseconds are whole, and files that borrow its names often count seconds.
    block_size = None if layout.block_size is None else values[layout.block_size]
    follows = None if layout.follows is None else values[layout.follows]
    return TraceLine(
        number,
        time,
        kind,
        unit,
        _count(number, values[layout.input], "input length"),
        _count(number, values[layout.output], "output length"),
        [] if layout.hash_ids is None else _hash_ids(number, values[layout.hash_ids]),
        _count(number, block_size, "block size") if block_size else None,
        None if follows is None else str(follows).strip() or None,
    )


def _time(number: int, value: Any) -> tuple[float | None, TimeKind]:
    if value is None or not (text := str(value).strip()):
        return None, "a bare number"
    try:
        time, kind = _parse_time(text)
        if math.isfinite(time):
            return time, kind
    except (ValueError, KeyError):
        pass
    raise MalformedTraceError(
        f"has the time {_quoted(text)} at line {number}. Write it like 1500, 1.5, 1.5s or 2030-01-31 14:30:00.5"
    )


def _parse_time(text: str) -> tuple[float, TimeKind]:
    if date := _DATE.match(text):
        moment = datetime.fromisoformat("-".join(date.groups()) + text[date.end() :].replace(" UTC", "Z"))
        if moment.tzinfo:
            return moment.timestamp(), "a date with a time zone"
        return moment.replace(tzinfo=UTC).timestamp(), "a date"
    if text[-1].isalpha() and (match := _WITH_UNIT.fullmatch(text.lower())):
        return float(match[1]) * SECONDS_PER_UNIT[match[2]], "a number with a unit"
    return float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text), "a bare number"


def _count(number: int, value: Any, name: str) -> int:
    text = "" if value is None else str(value).strip()
    if not text:
        raise MalformedTraceError(f"has no {name} at line {number}")
    digits = text if text.isdecimal() else _plain_digits(text)
    if not digits.isdecimal() or len(digits) > 9 or int(digits) > MAX_TOKENS:
        raise MalformedTraceError(
            f"has the {name} {_quoted(text)} at line {number}. Give a whole number of tokens, up to {MAX_TOKENS:,}"
        )
    return int(digits)


def _plain_digits(text: str) -> str:
    """Undoes a spreadsheet's formats. "1.000" stays, as it is a thousand in some countries and one in others."""
    if _GROUPED_DIGITS.fullmatch(text):
        return re.sub(r"\D", "", text)
    if _WITH_EXPONENT.fullmatch(text):
        text = str(float(text))
    return re.sub(r"[.,]00?$", "", text)


def _hash_ids(number: int, value: Any) -> list[int | str]:
    if isinstance(value, str):  # A table's cell holds the list as text.
        value = re.findall(r"[\w-]+", value)
    if value is None:
        return []
    if not isinstance(value, list) or not set(map(type, value)) <= {int, str}:
        raise MalformedTraceError(f"has hash_ids at line {number} that are not a list of whole numbers or strings")
    return value


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "…")
