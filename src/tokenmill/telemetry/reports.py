"""Builds the replies of the /stats routes. Every method may wait for the disk, so call them off the I/O loop."""

import sqlite3
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from tokenmill.errors import InvalidRequestError
from tokenmill.telemetry import lookup
from tokenmill.telemetry.breakdowns import failure_causes, time_spent
from tokenmill.telemetry.diagnosis import diagnose, diagnose_failures
from tokenmill.telemetry.documents import MEMORY_USES, Document
from tokenmill.telemetry.figures import figures
from tokenmill.telemetry.history import History
from tokenmill.telemetry.retrieval import retrieval
from tokenmill.telemetry.roster import Roster
from tokenmill.telemetry.sampler import host_kv_usage
from tokenmill.telemetry.selection import Selection
from tokenmill.telemetry.series import point_seconds, series
from tokenmill.telemetry.steps import steps
from tokenmill.telemetry.viewer import ADMIN, Viewer
from tokenmill.types.observation import ModelInfo, ObservedModel

DEFAULT_WINDOW_S = 900.0
MAX_ERROR_CAUSES = 8

_MODEL_KEYS = (
    "family", "task", "parameters", "weights", "kv_cache", "device", "hardware", "instruction_set", "threads",
    "max_context", "max_concurrent", "max_queue", "kv_cache_tokens", "swap_tokens", "read_bytes_per_s",
    "has_chat_template",
)  # fmt: skip


@dataclass(frozen=True)
class Scope:
    """Holds the filters that a client gave for a report."""

    model_name: str | None = None  # None means every model.
    window_s: float = DEFAULT_WINDOW_S
    until_unix: float | None = None  # None means now.
    replica: str | None = None  # None means every replica.
    viewer: Viewer = ADMIN

    def covers(self, info: ModelInfo) -> bool:
        is_chosen = self.model_name in (None, info.name) and self.replica in (None, info.replica)
        return is_chosen and self.viewer.sees_model(info.name)


class Reports:
    def __init__(self, history: History, roster: Roster) -> None:
        self._history = history
        self._roster = roster

    def stats(self, scope: Scope) -> Document:
        def report(selection: Selection) -> Document:
            latest = {info["name"]: info for info in selection.loads()}
            by_model = {name: replace(selection, model_name=name) for name in latest}
            answers = {name: retrieval(of_model) for name, of_model in by_model.items()}
            spent = {name: time_spent(of_model) for name, of_model in by_model.items()}
            findings = [] if scope.model_name else diagnose_failures(selection)
            for name, info in latest.items():
                findings += diagnose(by_model[name], info, spent[name], answers[name])
            return {
                **figures(selection),
                "error_causes": failure_causes(selection)[:MAX_ERROR_CAUSES],
                "time_spent": [entry for entry in spent.values() if entry],
                "retrieval": [entry for entry in answers.values() if entry],
                "steps": [profile for of_model in by_model.values() for profile in steps(of_model)],
                "diagnosis": [asdict(finding) for finding in findings],
                "model_names": self._model_names(selection.connection, scope),
                "replicas": replace(selection, model_name=None, replica=None).replicas(),
            }

        models = [_state(model) for model in self._roster.live() if scope.covers(model.info)]
        return self._ask(scope, report) | {"models": models, "history": self._history.status()}

    def series(self, scope: Scope) -> Document:
        def report(selection: Selection) -> Document:
            names = [scope.model_name] if scope.model_name else self._model_names(selection.connection, scope)
            of_models = [series(replace(selection, model_name=name)) for name in names]
            # A model has memory figures exactly if it has a sample in the window.
            with_samples = [each for each in of_models if each["memory_bytes"]]
            return {"point_seconds": point_seconds(selection), "series": with_samples}

        return self._ask(scope, report)

    def requests(self, scope: Scope, order: lookup.Order, outcome: str | None, limit: int) -> Document:
        return self._ask(scope, lambda selection: lookup.list_requests(selection, order, outcome, limit))

    def request(self, request_id: str) -> Document | None:
        return self._history.read(lambda db: lookup.find_request(Selection(db, 0, time.time()), request_id))

    def _ask(self, scope: Scope, report: Callable[[Selection], Document]) -> Document:
        def query(connection: sqlite3.Connection) -> Document:
            names = self._model_names(connection, scope)
            if scope.model_name is not None and scope.model_name not in names:
                raise InvalidRequestError(f"model_name must be one of: {', '.join(names)}.", param="model_name")
            if scope.replica is not None and not _has_replica(connection, scope.replica):
                raise InvalidRequestError("replica must be one of the `replicas` that /stats lists.", param="replica")
            end_unix = time.time() if scope.until_unix is None else scope.until_unix
            start_unix = end_unix - scope.window_s
            selection = Selection(connection, start_unix, end_unix, scope.model_name, scope.replica, scope.viewer)
            return selection.describe() | report(selection)

        return self._history.read(query)

    def _model_names(self, connection: sqlite3.Connection, scope: Scope) -> list[str]:
        """Returns the names of the served models, followed by those that are only left in the history."""
        stored = [name for (name,) in connection.execute("SELECT DISTINCT model_name FROM loads")]
        names = dict.fromkeys([*(model.info.name for model in self._roster.live()), *stored])
        return list(filter(scope.viewer.sees_model, names))


def _has_replica(connection: sqlite3.Connection, replica: str) -> bool:
    return connection.execute("SELECT 1 FROM loads WHERE replica = ?", (replica,)).fetchone() is not None


def _state(model: ObservedModel) -> Document:
    info, snapshot = model.info, model.snapshot()
    return {
        "model_name": info.name,
        "replica": info.replica,
        **{key: getattr(info, key) for key in _MODEL_KEYS},
        "load_ms": round(info.load_s * 1000, 3),
        "warm_up_ms": round(info.warm_up_s * 1000, 3),
        "running": snapshot.running,
        "pending": snapshot.waiting,
        "swapped": snapshot.swapped,
        "gpu_kv_cache_percent": 100 * snapshot.kv_usage,
        "cpu_kv_cache_percent": 100 * host_kv_usage(info, snapshot),
        "memory_bytes": {use: snapshot.memory_bytes.get(use, 0) for use in MEMORY_USES},
        "cache_bytes": snapshot.cache_bytes,
        "prefix_cache": {
            "queried_tokens": snapshot.prefix_queries_total,
            "hit_tokens": snapshot.prefix_hits_by_tier,
            "disk_bytes": snapshot.disk_cache_bytes,
        },
    }
