"""Finds single requests in the history, by id or as the most recent or the slowest."""

import json
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.telemetry.database import GAP_DTYPE
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.selection import Selection

Order = Literal["recent", "slowest"]
ORDERS: tuple[Order, ...] = ("recent", "slowest")

GAP_PROFILE_POINTS = 40
SHORT_ID_CHARS = 8  # The dashboard shows this many characters of an id. Fewer would often match another request.

_ORDER_COLUMNS = {"recent": "ended_unix", "slowest": "end_to_end_ms"}


def list_requests(selection: Selection, order: Order, outcome: str | None, limit: int) -> Document:
    matching = selection.requests + (" AND outcome = :outcome" if outcome else "")
    ordered = f"ORDER BY {_ORDER_COLUMNS[order]} DESC"
    # Rows are chosen first, so that the sort does not carry every request's gaps along.
    chosen = f"SELECT rowid FROM {matching} {ordered} LIMIT :limit"
    rows = selection.rows(f"SELECT * FROM requests WHERE rowid IN ({chosen}) {ordered}", outcome=outcome, limit=limit)
    (total,) = selection.execute(f"SELECT count(*) FROM {matching}", outcome=outcome).fetchone()
    return {"total": total, "requests": [_document(row, every_gap=False) for row in rows]}


def find_request(selection: Selection, request_id: str) -> Document | None:
    """Finds a request by its id or the end of its id, even outside the window.

    If several requests match, it returns the newest.
    """
    rows = selection.rows("SELECT * FROM requests WHERE id = :id ORDER BY rowid DESC LIMIT 1", id=request_id)
    if not rows and len(request_id) >= SHORT_ID_CHARS:
        # No index can look up an ending, but scanning the index of ids reads far less than scanning the table.
        newest = "SELECT max(rowid) FROM requests INDEXED BY requests_by_id WHERE substr(id, -length(:id)) = :id"
        rows = selection.rows(f"SELECT * FROM requests WHERE rowid = ({newest})", id=request_id)
    return _document(rows[0], every_gap=True) if rows else None


def _document(row: Document, *, every_gap: bool) -> Document:
    del row["prefix_hashes"]
    gaps_ms = np.frombuffer(row.pop("gaps_ms"), GAP_DTYPE).astype(np.float64).round(3)
    timings = row["timings"] and json.loads(row["timings"])
    document = row | {"stream": bool(row["stream"]), "timings": timings, "gap_profile_ms": _gap_profile(gaps_ms)}
    if every_gap:
        document["gaps_ms"] = gaps_ms.tolist()
    return document


def _gap_profile(gaps_ms: NDArray[np.float64]) -> list[float]:
    """Cuts the gaps between tokens into equal parts and returns the longest of each, so that a stall stays visible."""
    num_parts = min(GAP_PROFILE_POINTS, len(gaps_ms))
    if not num_parts:
        return []
    starts = np.arange(num_parts) * len(gaps_ms) // num_parts
    return [float(gap) for gap in np.maximum.reduceat(gaps_ms, starts)]
