"""Reads typed values. A faulty one is reported and reads as its default, so that one run finds all the faults."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from tokenmill.config.inferflow.dialect import IniFile, Section
from tokenmill.config.inferflow.macros import MacroError, Macros
from tokenmill.config.inferflow.problems import Place, Problems
from tokenmill.errors import quoted

T = TypeVar("T")

_NUMBER = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_PRODUCT = re.compile(rf"{_NUMBER}(?:\s*\*\s*{_NUMBER})*")
# In 0,001 or 4 000 000, the leading number is certainly not what was meant.
_MORE_DIGITS = re.compile(r"[.,'_\s][0-9]")


class Document:
    """Joins an ini file with the macros that are defined for it."""

    def __init__(self, ini: IniFile, built_in: Mapping[str, str], problems: Problems) -> None:
        self.ini = ini
        self.problems = problems
        self.macros = Macros(ini, built_in, problems)

    def values(self, section: str) -> "Values":
        return Values(self, self.ini.section(section))


class Values:
    """Reads the values of one section of a document."""

    def __init__(self, document: Document, section: Section) -> None:
        self._document = document
        self._section = section

    def __contains__(self, key: str) -> bool:
        return key in self._section.entries

    def error(self, key: str, message: str) -> None:
        self._document.problems.error(self._place(key), message)

    def warn(self, key: str, message: str) -> None:
        self._document.problems.warn(self._place(key), message)

    def text(self, key: str) -> str:
        if key not in self:
            return ""
        try:
            return self._document.macros.expand(self._section, self._section.entries[key])
        except MacroError as error:
            self._document.problems.error(error.place, str(error))
            return ""

    def required(self, key: str, meaning: str) -> str:
        if key not in self or not self._section.entries[key].value:
            self.error(key, f"is required. Give {meaning}.")
        return self.text(key)

    def parsed(self, key: str, parse: Callable[[str], T], default: T) -> T:
        """Returns what `parse` makes of the value, or the default if the value is empty.

        `parse` raises ValueError with the message to show.
        """
        text = self.text(key)
        try:
            return parse(text) if text else default
        except ValueError as error:
            self.error(key, str(error))
            return default

    def number(self, key: str, default: float, low: float, high: float, *, kind: str = "a number") -> float:
        """Reads a number as Inferflow does: an empty value is 0, and text after the number is ignored.

        A product such as `2000*2000` is multiplied out.
        """
        text = self.text(key)
        if not text:
            return 0 if key in self and low <= 0 else default
        match = _PRODUCT.match(text)
        value = math.prod(map(float, match[0].split("*"))) if match else math.nan
        rest = text[match.end() :] if match else ""
        if not low <= value <= high or _MORE_DIGITS.match(rest):
            self.error(key, f"must be {kind} from {low} to {high}, not {quoted(text)}.")
            return default
        if rest:
            self.warn(key, f"{quoted(text)} is read as {value:.12g}. A comment needs a line of its own.")
        return value

    def integer(self, key: str, default: int, low: int, high: int) -> int:
        value = self.number(key, default, low, high, kind="a whole number")
        if value != int(value):
            self.warn(key, f"{value} is read as {int(value)}.")
        return int(value)

    def boolean(self, key: str, default: bool = False) -> bool:
        text = self.text(key).lower()
        if key not in self:
            return default
        if text in ("true", "yes", "false", "no", ""):
            return text in ("true", "yes")
        # Any other text is read as a number, and is true if it starts with one that is not zero.
        digits = re.match(r"[+-]?[0-9]+", text)
        value = bool(digits and digits[0].strip("+-0"))
        if not digits or digits[0] != text:
            self.warn(key, f"{quoted(text)} is read as {str(value).lower()}. Write true, yes, 1, false, no or 0.")
        return value

    def path(self, key: str, bases: Sequence[Path]) -> Path | None:
        """Looks for a relative path under each base in turn, and puts it under the first if it exists nowhere.

        `..` is collapsed as text, because Inferflow's files lead through a folder that need not exist.
        """
        text = os.path.expanduser(self.text(key).replace("\\", "/"))  # noqa: PTH111 - Path's raises for an unknown user
        if not text:
            return None
        candidates = [Path(os.path.normpath(base / text)) for base in bases]
        return next(filter(os.path.exists, candidates), candidates[0])

    def numbered(self, stem: str) -> list[str]:
        """Returns the keys STEM1 to STEMn, where the key STEM_count gives n."""
        count_key = f"{stem}_count"
        if count_key not in self:
            self.error(count_key, f"is required. Give the number of the keys {stem}1, {stem}2 and so on.")
        count = self.integer(count_key, 0, 0, 1_000_000)
        keys: list[str] = []
        while len(keys) < count:
            if (key := f"{stem}{len(keys) + 1}") not in self:
                self.error(count_key, f"is {count}, but there is no {key}.")
                break
            keys.append(key)
        return keys

    def _place(self, key: str) -> Place:
        header = self._section.place
        return self._section.entries[key].place if key in self else header._replace(label=f"{header.label} {key}")
