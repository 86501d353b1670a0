"""What the conditions share."""

from typing import Literal

Severity = Literal["problem", "limit"]  # something is going wrong, or merely sets the pace
Words = tuple[str, str, str] | None  # title, evidence and advice, if the condition holds

MIN_EVIDENCE_S = 0.05  # less time than this explains no slowness


def times(number: float) -> str:
    return "once" if number == 1 else counted(number, "time")


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"
