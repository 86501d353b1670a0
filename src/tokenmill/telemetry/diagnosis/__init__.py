"""Says in plain words why a model is slow: each condition with its evidence and the setting to change. Internal."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from tokenmill.telemetry.diagnosis import documents, serving
from tokenmill.telemetry.diagnosis.words import Severity, Words
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.selection import Selection

_Case = TypeVar("_Case")


@dataclass(frozen=True)
class Finding:
    model_name: str
    condition: str
    severity: Severity
    title: str
    evidence: str
    advice: str


def diagnose(selection: Selection, info: Document, retrieval: Document | None) -> list[Finding]:
    """The findings for the selection's model, problems first."""
    findings = _judge(info["name"], serving.CONDITIONS, serving.case_of(selection, info))
    return findings + (_judge(info["name"], documents.CONDITIONS, documents.Case(retrieval)) if retrieval else [])


def _judge(
    model_name: str, conditions: Iterable[tuple[str, Severity, Callable[[_Case], Words]]], case: _Case
) -> list[Finding]:
    return [
        Finding(model_name, condition, severity, *words)
        for condition, severity, check in conditions
        if (words := check(case))
    ]
