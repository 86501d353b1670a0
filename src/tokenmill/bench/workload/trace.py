"""Holds a trace, checked and in order of time.

Its requests lie in a temporary SQLite file, which sorts any number of them in a few megabytes of memory.
"""

import hashlib
import math
import sqlite3
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenmill.bench.results import Notice
from tokenmill.bench.settings import SECONDS_PER_UNIT
from tokenmill.bench.workload.trace_files import MalformedTraceError, TraceLine, read_trace_lines
from tokenmill.errors import SettingsError
from tokenmill.wording import counted

MOONCAKE_BLOCK_TOKENS = 512
MAX_SPAN_S = 5 * 365 * 86_400  # Times that lie further apart are a slip, such as a zero among Unix times.
_UNIX_TIMES_S = (1e9, 4e9)  # These are the years 2001 and 2096.
_SECONDS_PER_UNIT = SECONDS_PER_UNIT | {"ns": 1e-9}

_Row = tuple[int, float, int, int, str, str | None, str | None]
# A follow-up's parent is the latest request before it that ends with the hash id which it names. The two
# searches are apart so that each is a single look into the index.
_FIND_PARENTS = """
CREATE INDEX requests_by_last_id ON requests (last_id, time, line);
UPDATE requests AS later SET parent = coalesce(
    (SELECT max(line) FROM requests WHERE last_id = later.follows AND time = later.time AND line < later.line),
    (SELECT line FROM requests WHERE last_id = later.follows AND time < later.time ORDER BY time DESC, line DESC)
) WHERE follows IS NOT NULL;
CREATE INDEX requests_by_parent ON requests (parent);
UPDATE requests AS earlier SET follow_ups = (SELECT count(*) FROM requests WHERE parent = earlier.line);
"""


class TracedRequest(NamedTuple):
    time_s: float  # It counts from the trace's first request.
    line: int
    input_tokens: int
    output_tokens: int
    hash_ids: str  # The ids are joined by spaces.
    parent_line: int | None  # Its prompt begins with the prompt and the answer of the request on this line.
    follow_ups: int  # It is the parent of so many requests.


class Trace:
    def __init__(self, path: Path, *, unit: str | None, block_tokens: int | None, needs_times: bool) -> None:
        """`unit` and `block_tokens` overrule what the file suggests. Without `needs_times`, times are ignored."""
        self.path = path
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        survey = _Survey(needs_times)
        try:
            self._store(survey.check(read_trace_lines(path)))
            if not survey.requests:
                raise MalformedTraceError("holds no requests")
            self.has_follow_ups = survey.has_follow_ups and needs_times
            if self.has_follow_ups:
                self._database.executescript(_FIND_PARENTS)
            self._first, self._scale = survey.earliest[0], survey.seconds_per_unit(unit)
            self.block_tokens = (block_tokens or survey.blocks.size()) if survey.blocks.are_used else None
        except MalformedTraceError as error:
            raise SettingsError(f"The trace {path} {error}.") from None
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise SettingsError(f"Cannot read the trace {path}: {getattr(error, 'strerror', None) or error}.") from None
        except sqlite3.Error as error:
            raise SettingsError(f"Cannot sort the trace {path} in a temporary file: {error}. Set TMPDIR.") from None
        self.span_s = (survey.latest[0] - self._first) * self._scale
        self.warnings = survey.warnings()
        self.sha256 = self._fingerprint()

    def requests(self, start_s: float = 0.0) -> Iterator[TracedRequest]:
        """Yields the requests from a time on. Those of one instant keep the file's order."""
        rows = self._database.execute(
            "SELECT round((time - :first) * :scale, 6), line, input, output, hash_ids, parent, follow_ups "
            "FROM requests WHERE time >= :first + :start / :scale ORDER BY time, line",
            {"first": self._first, "scale": self._scale, "start": start_s},
        )
        return map(TracedRequest._make, rows)

    def busiest(self, period_s: float) -> tuple[float, int]:
        """Cuts the trace into equal periods, and returns the start and the number of requests of the fullest."""
        index, count = self._database.execute(
            "SELECT CAST((time - ?) * ? AS INTEGER), count(*) FROM requests GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1",
            (self._first, self._scale / period_s),
        ).fetchone()
        return index * period_s, count

    def _store(self, rows: Iterator[_Row]) -> None:
        with self._database as database:
            database.execute(
                "CREATE TABLE requests (line INTEGER PRIMARY KEY, time REAL, input, output, hash_ids, last_id, "
                "follows, parent INTEGER, follow_ups)"
            )
            database.executemany("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, NULL, 0)", rows)
            database.execute("CREATE INDEX requests_by_time ON requests (time)")

    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for time_s, _, input_tokens, output_tokens, hash_ids, *_ in self.requests():
            digest.update(f"{time_s:.4f} {input_tokens} {output_tokens} {hash_ids}\n".encode())
        return digest.hexdigest()


class _Survey:
    """Learns what only the whole file can tell, such as the unit of its times, while its lines pass by."""

    def __init__(self, needs_times: bool) -> None:
        self.requests, self.has_follow_ups = 0, False
        self.earliest, self.latest = (math.inf, 0), (-math.inf, 0)  # Each is a time and its line.
        self.blocks = _BlockSizes()
        self._needs_times = needs_times
        self._typical: TraceLine | None = None  # This is the first line whose time is not a bare zero.
        self._without_unit: TraceLine | None = None
        self._empty_prompts = self._empty_answers = 0

    def check(self, lines: Iterator[TraceLine]) -> Iterator[_Row]:
        for line in lines:
            if not line.input_tokens:
                self._empty_prompts += 1
                continue
            time = self._check_time(line) if self._needs_times else 0.0
            if time < self.earliest[0]:
                self.earliest = time, line.number
            if time > self.latest[0]:
                self.latest = time, line.number
            if line.hash_ids:
                self.blocks.narrow(line)
            self.requests += 1
            self._empty_answers += not line.output_tokens
            self.has_follow_ups |= line.follows is not None
            hash_ids = " ".join(map(str, line.hash_ids))
            last_id = hash_ids.rpartition(" ")[2] or None
            yield line.number, time, line.input_tokens, line.output_tokens or 1, hash_ids, last_id, line.follows

    def seconds_per_unit(self, given_unit: str | None) -> float:
        (earliest, first_line), (latest, last_line) = self.earliest, self.latest
        if self._typical is None or self._typical.time_kind != "a bare number" or earliest == latest:
            scale = 1.0
        else:
            scale = _SECONDS_PER_UNIT[given_unit or _unix_unit(latest) or self._layout_unit(self._typical)]
        if (latest - earliest) * scale > MAX_SPAN_S:
            raise MalformedTraceError(
                f"has times at line {first_line} and line {last_line} that lie over five years apart. "
                "Give all times in one unit, and name it with --trace-unit"
            )
        return scale

    def warnings(self) -> list[Notice]:
        found = (
            (self._empty_prompts, "with no prompt tokens, as failed requests have. They are left out."),
            (self._empty_answers, "with no output tokens. They ask for one token."),
        )
        return [
            Notice(code="trace_lengths", message=f"The trace has {counted(count, 'line')} {text}")
            for count, text in found
            if count
        ]

    def _check_time(self, line: TraceLine) -> float:
        if line.time is None:
            raise MalformedTraceError(
                f"has no time at line {line.number}. Give it a timestamp, or send the trace's requests in the "
                "file's order with --rate or --users"
            )
        if line.time == 0:  # Zero is the same in every unit.
            return 0.0
        typical = self._typical = self._typical or line
        if line.time_kind != typical.time_kind:
            raise MalformedTraceError(
                f"has {typical.time_kind} for a time at line {typical.number}, "
                f"but {line.time_kind} at line {line.number}"
            )
        if line.unit is None or line.unit != typical.unit:
            self._without_unit = self._without_unit or line
        return line.time

    def _layout_unit(self, typical: TraceLine) -> str:
        if line := self._without_unit:
            raise MalformedTraceError(
                f"has the time {line.time:.15g} at line {line.number}, which could be in seconds or milliseconds. "
                "Add --trace-unit s or --trace-unit ms"
            )
        assert typical.unit
        return typical.unit


def _unix_unit(time: float) -> str | None:
    """Returns the unit in which a number is a Unix time of this century, if there is one."""
    low, high = _UNIX_TIMES_S
    return next((unit for unit in ("s", "ms", "us", "ns") if low <= time * _SECONDS_PER_UNIT[unit] <= high), None)


class _BlockSizes:
    """Works out how many tokens a hash id stands for, which Mooncake's layout does not say."""

    def __init__(self) -> None:
        self.are_used = False
        self._stated: int | None = None
        # Mooncake gives a last, partial block an id too. Some recorders do not, which leaves a wider range of sizes.
        self._with_partial = self._with_or_without = range(1, 2**31)
        self._first_misfit: TraceLine | None = None

    def narrow(self, line: TraceLine) -> None:
        self.are_used = True
        if line.block_tokens:
            if line.block_tokens != (self._stated or line.block_tokens):
                raise MalformedTraceError(f"changes its block_size at line {line.number}")
            self._stated = line.block_tokens
        tokens, ids = line.input_tokens, len(line.hash_ids)
        too_large = math.ceil(tokens / (ids - 1)) if ids > 1 else 2**31
        self._with_partial = _within(self._with_partial, math.ceil(tokens / ids), too_large)
        self._with_or_without = _within(self._with_or_without, tokens // (ids + 1) + 1, too_large)
        if not self._with_or_without:
            self._first_misfit = self._first_misfit or line

    def size(self) -> int:
        if self._stated:
            return self._stated
        if line := self._first_misfit:
            raise MalformedTraceError(
                f"has {counted(len(line.hash_ids), 'hash id')} for {counted(line.input_tokens, 'token')} at line "
                f"{line.number}, which no one size of block fits. Say how many tokens an id stands for with "
                "--trace-block-tokens"
            )
        sizes = self._with_partial or self._with_or_without
        usual = (MOONCAKE_BLOCK_TOKENS, *(2**power for power in range(20)))
        return next((size for size in usual if size in sizes), sizes.start)


def _within(sizes: range, start: int, stop: int) -> range:
    return range(max(sizes.start, start), min(sizes.stop, stop))
