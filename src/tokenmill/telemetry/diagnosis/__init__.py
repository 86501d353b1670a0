"""Says in plain words why requests are slow or fail, with the evidence and a remedy. This package is internal."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from tokenmill.telemetry.diagnosis import documents, failures, prefixes, serving
from tokenmill.telemetry.diagnosis.words import Severity, Words
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.selection import Selection

_Case = TypeVar("_Case")


@dataclass(frozen=True)
class Finding:
    model_name: str | None  # None means that the finding is about requests that named no served model.
    condition: str
    severity: Severity
    title: str
    evidence: str
    advice: str


def diagnose(selection: Selection, info: Document, spent: Document | None, retrieval: Document | None) -> list[Finding]:
    """Returns the findings for the selected model, problems first.

    `spent` and `retrieval` are the model's entries under `time_spent` and `retrieval` in /stats.
    """
    name = info["name"]
    return [
        *diagnose_failures(selection),
        *_judge(name, prefixes.CONDITIONS, prefixes.case_of(selection)),
        *_judge(name, serving.CONDITIONS, serving.case_of(selection, info, spent)),
        *(_judge(name, documents.CONDITIONS, documents.Case(retrieval)) if retrieval else []),
    ]


def diagnose_failures(selection: Selection) -> list[Finding]:
    """Returns the findings about failed requests.

    If all models are selected, they are about the requests that named no model, such as those with a wrong key.
    """
    return _judge(selection.model_name, failures.CONDITIONS, failures.case_of(selection))


def _judge(
    model_name: str | None, conditions: Iterable[tuple[str, Severity, Callable[[_Case], Words]]], case: _Case
) -> list[Finding]:
    return [
        Finding(model_name, condition, severity, *words)
        for condition, severity, check in conditions
        if (words := check(case))
    ]
