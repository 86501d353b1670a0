"""Selects the part of the history that a report is about, and runs queries on it."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.viewer import ADMIN, Viewer

_LAG_S = 2  # The end of a row in `loads` moves forward only with each sample, so it always lags a little.


@dataclass(frozen=True)
class Selection:
    """Names a window of time and, optionally, one model and one replica.

    A request or a sample belongs to the window in which it ended.
    """

    connection: sqlite3.Connection
    start_unix: float
    end_unix: float
    model_name: str | None = None  # None selects every model, and also the requests that named no model.
    replica: str | None = None  # None selects the whole cluster, or the one server.
    viewer: Viewer = ADMIN

    @property
    def requests(self) -> str:
        """Returns what follows FROM in a query on the selected requests. More conditions may be added with AND."""
        own = "" if self.viewer.sees_others_requests else "AND key_name = :key_name"
        return f"requests WHERE ended_unix BETWEEN :start AND :end {self._filters} {own}"

    @property
    def samples(self) -> str:
        return f"samples WHERE end_unix BETWEEN :start AND :end {self._filters}"

    def execute(self, sql: str, **parameters: object) -> sqlite3.Cursor:
        bounds = {
            "start": self.start_unix,
            "end": self.end_unix,
            "model_name": self.model_name,
            "replica": self.replica,
            "key_name": self.viewer.key_name,
            "models": json.dumps(self.viewer.models),
        }
        return self.connection.execute(sql, bounds | parameters)

    def rows(self, sql: str, **parameters: object) -> list[Document]:
        cursor = self.execute(sql, **parameters)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def columns(self, sql: str, **parameters: object) -> dict[str, Sequence[Any]]:
        cursor = self.execute(sql, **parameters)
        rows = cursor.fetchall()
        return {column[0]: [row[index] for row in rows] for index, column in enumerate(cursor.description)}

    def loads(self) -> list[Document]:
        """Returns the `ModelInfo` of each model that was being served in the window, oldest first."""
        overlapping = f"loads WHERE start_unix <= :end AND end_unix >= :start - {_LAG_S} {self._filters}"
        return [json.loads(info) for (info,) in self.execute(f"SELECT info FROM {overlapping} ORDER BY start_unix")]

    def replicas(self) -> list[str]:
        """Returns the names of the replicas that were serving in the window, oldest first."""
        return list(dict.fromkeys(info["replica"] for info in self.loads() if info.get("replica")))

    def describe(self) -> Document:
        window = {"start_unix": self.start_unix, "end_unix": self.end_unix}
        return {
            "model_name": self.model_name,
            "replica": self.replica,
            "window": window | {"seconds": round(self.end_unix - self.start_unix, 6)},
        }

    @property
    def _filters(self) -> str:
        filters = [f"AND {name} = :{name}" for name in ("model_name", "replica") if getattr(self, name)]
        if self.viewer.models is not None:
            filters.append("AND (model_name IS NULL OR model_name IN (SELECT value FROM json_each(:models)))")
        return " ".join(filters)
