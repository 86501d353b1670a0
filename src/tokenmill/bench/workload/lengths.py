"""Parses a length in tokens, which is either exact or drawn from a distribution."""

import re
from dataclasses import dataclass
from random import Random

from tokenmill.errors import SettingsError

MAX_TOKENS = 2_000_000


@dataclass(frozen=True)
class Lengths:
    kind: str
    first: int  # This is the exact length, the lowest of a uniform one, or the mean of a normal one.
    second: int = 0  # This is the highest of a uniform length, or the standard deviation of a normal one.

    @classmethod
    def parse(cls, text: str, flag: str) -> "Lengths":
        lengths = None
        if match := re.fullmatch(r"\d{1,9}", text.strip()):
            lengths = cls("exact", int(match[0]))
        elif match := re.fullmatch(r"(?:(uniform|normal):)?(\d{1,9})[-:](\d{1,9})", text.strip().lower()):
            lengths = cls(match[1] or "uniform", int(match[2]), int(match[3]))
        if lengths is None or lengths.first < 1 or (lengths.kind == "uniform" and lengths.second < lengths.first):
            raise SettingsError(
                f"{flag} takes a length of at least 1 (128), uniform:LOWEST:HIGHEST or normal:MEAN:DEVIATION, "
                f"not {text!r}."
            )
        if max(lengths.first, lengths.second) > MAX_TOKENS:
            raise SettingsError(f"{flag} is at most {MAX_TOKENS:,}.")
        return lengths

    def draw(self, random: Random) -> int:
        if self.kind == "uniform":
            return random.randint(self.first, self.second)
        if self.kind == "normal":
            return max(1, round(random.gauss(self.first, self.second)))
        return self.first

    def __str__(self) -> str:
        return str(self.first) if self.kind == "exact" else f"{self.kind}:{self.first}:{self.second}"
