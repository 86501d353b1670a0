"""Finds out why requests fail, including those that fail before they have named a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.telemetry.breakdowns import failure_causes
from tokenmill.telemetry.diagnosis.words import Severity, Words
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.selection import Selection
from tokenmill.wording import counted

# Every server sees a client's mistake now and then, so it is a problem only if both of these are reached.
INVALID_SHARE = 0.05
INVALID_REQUESTS = 3
MAX_CAUSES_NAMED = 3

_FATES = {"timeout": "timed out", "internal": "failed inside the server", "overload": "could not be taken on"}

# An error code that has no remedy of its own gets that of its class.
_REMEDIES = {
    "validation": "Correct the requests. Each one's reply says what is wrong with it.",
    "timeout": "Remove the cause of the delay, or raise --queue-timeout or --request-timeout.",
    "internal": "The log has the cause of each internal error.",
    "overload": "Have clients try again after a pause.",
    "invalid_api_key": "Give the clients the key that --api-key sets, or one from the settings file.",
    "rate_limit_exceeded": "Have the clients send less, or raise their key's limits. The records name the key.",
    "model_not_allowed": "Have the clients name a model that /v1/models lists, or add it to their key's models.",
    "model_not_found": "Have the clients name a model that /v1/models lists.",
    "context_length_exceeded": "Shorten the prompts, or raise --max-context and --kv-cache-tokens.",
    "body_timeout": "Look at the client or the network: a request's body stopped arriving.",
    "no_replica": "The log says why no replica was ready.",
    "replica_lost": "The log says which replica was lost.",
}


@dataclass(frozen=True)
class Case:
    requests: int  # This counts all requests that ended in the window, failed or not.
    causes: Sequence[Document]  # These come from `failure_causes`.


def case_of(selection: Selection) -> Case:
    """Gathers the selected model's failures.

    If all models are selected, it gathers only the failures that belong to no model, but still compares them with all
    requests.
    """
    (requests,) = selection.execute(f"SELECT count(*) FROM {selection.requests}").fetchone()
    return Case(requests, failure_causes(selection, only_without_model=selection.model_name is None))


def _requests_failing(case: Case) -> Words:
    # A full queue has its own finding, which knows the queue's settings.
    causes = [cause for cause in case.causes if cause["outcome"] in _FATES and cause["error_code"] != "queue_full"]
    if not causes:
        return None
    counts = {fate: _count([cause for cause in causes if cause["outcome"] == name]) for name, fate in _FATES.items()}
    fates = " and ".join(f"{count:,} {fate}" for fate, count in counts.items() if count)
    evidence = f"Of {counted(case.requests, 'request')}, {fates}: {_listed(causes)}."
    return "Requests are failing", evidence, _advice(causes)


def _requests_invalid(case: Case) -> Words:
    causes = [cause for cause in case.causes if cause["outcome"] == "validation"]
    if (count := _count(causes)) < max(INVALID_REQUESTS, INVALID_SHARE * case.requests):
        return None
    evidence = f"{count:,} of {counted(case.requests, 'request')} were refused: {_listed(causes)}."
    return "Requests are refused as invalid", evidence, _advice(causes)


def _count(causes: Sequence[Document]) -> int:
    return sum(cause["count"] for cause in causes)


def _listed(causes: Sequence[Document]) -> str:
    parts = []
    for cause in causes[:MAX_CAUSES_NAMED]:
        field = f" in the field {cause['error_param']}" if cause["error_param"] else ""
        parts.append(f"{cause['count']:,} with {cause['error_code'] or cause['outcome']}{field}")
    if others := _count(causes[MAX_CAUSES_NAMED:]):
        parts.append(f"{others:,} with other errors")
    return ", ".join(parts)


def _advice(causes: Sequence[Document]) -> str:
    remedies = (_REMEDIES.get(cause["error_code"], _REMEDIES[cause["outcome"]]) for cause in causes[:MAX_CAUSES_NAMED])
    return " ".join(dict.fromkeys(remedies))


CONDITIONS: tuple[tuple[str, Severity, Callable[[Case], Words]], ...] = (
    ("requests_failing", "problem", _requests_failing),
    ("requests_invalid", "problem", _requests_invalid),
)
