"""Collects what is wrong with a set of ini files, so that one run reports all of it."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tokenmill.errors import SettingsError
from tokenmill.wording import escaped

MAX_REPORTED = 50
_MAX_COMPARED_CHARS = 80  # Finding the nearest choice is slow for a long word.


class Place(NamedTuple):
    path: Path
    line: int = 0  # Line 0 stands for the file as a whole.
    label: str = ""  # An example is "[main] http_port".

    def __str__(self) -> str:
        where = f"{self.path}:{self.line}" if self.line else str(self.path)
        return f"{where}: {self.label}" if self.label else where


class Problems:
    def __init__(self) -> None:
        # These are sets, because a value that several others refer to is found faulty several times.
        self._errors: set[tuple[Place, str]] = set()
        self._warnings: set[tuple[Place, str]] = set()

    def error(self, place: Place, message: str) -> None:
        self._errors.add((place, message))

    def warn(self, place: Place, message: str) -> None:
        self._warnings.add((place, message))

    def conclude(self) -> list[str]:
        """Returns the warnings, or raises a SettingsError if there are errors.

        That error lists the warnings too, since they often explain it.
        """
        warnings = _lines(self._warnings)
        if self._errors:
            raise SettingsError("\n".join(_lines(self._errors) + [f"Warning: {line}" for line in warnings]))
        return warnings


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to append that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word[:_MAX_COMPARED_CHARS], choices, n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _lines(problems: set[tuple[Place, str]]) -> list[str]:
    lines = [escaped(f"{place}: {message}") for place, message in sorted(problems)[:MAX_REPORTED]]
    return [*lines, f"... and {len(problems) - MAX_REPORTED} more."] if len(problems) > MAX_REPORTED else lines
