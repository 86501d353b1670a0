"""The slice of history that a question is about, and the queries that read it."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.telemetry.documents import Document


@dataclass(frozen=True)
class Selection:
    """Requests and samples belong to the window in which they ended."""

    connection: sqlite3.Connection
    start_unix: float
    end_unix: float
    model_name: str | None = None  # None: every model, and requests that named none

    @property
    def requests(self) -> str:
        """What follows FROM in a query on the selected requests. More conditions may follow it with AND."""
        return f"requests WHERE ended_unix BETWEEN :start AND :end {self._model_condition}"

    @property
    def samples(self) -> str:
        return f"samples WHERE end_unix BETWEEN :start AND :end {self._model_condition}"

    def execute(self, sql: str, **parameters: object) -> sqlite3.Cursor:
        bounds = {"start": self.start_unix, "end": self.end_unix, "model_name": self.model_name}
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
        """The `ModelInfo` of each model that was being served in the window, oldest first."""
        overlapping = f"loads WHERE start_unix <= :end AND end_unix >= :start {self._model_condition}"
        return [json.loads(info) for (info,) in self.execute(f"SELECT info FROM {overlapping} ORDER BY start_unix")]

    def describe(self) -> Document:
        window = {"start_unix": self.start_unix, "end_unix": self.end_unix}
        return {
            "model_name": self.model_name,
            "window": window | {"seconds": round(self.end_unix - self.start_unix, 6)},
        }

    @property
    def _model_condition(self) -> str:
        return "" if self.model_name is None else "AND model_name = :model_name"
