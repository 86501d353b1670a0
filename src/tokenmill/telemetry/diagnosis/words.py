"""Defines the types and the wording that all conditions share."""

from typing import Literal

from tokenmill.wording import counted

Severity = Literal["problem", "limit"]  # A problem is something that goes wrong, and a limit merely sets the pace.
# A check returns a title, evidence and advice, or None if its condition does not hold.
Words = tuple[str, str, str] | None

MIN_EVIDENCE_S = 0.05  # Less time than this cannot explain why a request feels slow.


def times(number: float) -> str:
    return "once" if number == 1 else counted(number, "time")
