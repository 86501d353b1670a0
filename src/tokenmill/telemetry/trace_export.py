"""Writes the history's requests as a trace in Mooncake's layout: times, lengths and shared prefixes, but no text."""

import json
import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from typing import TextIO

from tokenmill.telemetry.prefix_hashes import HASHED_BLOCK_TOKENS, unpack_prefix_hashes

TRACE_VERSION = 1


@dataclass
class Exported:
    by_model: Counter[str] = field(default_factory=Counter)  # This counts the lines.
    without_prefixes: int = 0
    unanswered: int = 0


def export_trace(
    history: sqlite3.Connection, out: TextIO, *, model_name: str | None, since_unix: float, until_unix: float
) -> Exported:
    """Writes a line for each choice of each request for text, in order of arrival.

    A request that the server was too busy for is traffic too, so it is kept, with an answer of the mean length.
    """
    columns = {name for _, name, *_ in history.execute("PRAGMA table_info(requests)")}
    # Older formats lack these two columns.
    choices = "choices" if "choices" in columns else "1"
    hashes = "prefix_hashes" if "prefix_hashes" in columns else "NULL"
    # Only a request for text has a sampler, and only once the engine has accepted it.
    chosen = (
        f"FROM requests WHERE (sampler IS NOT NULL OR {hashes} IS NOT NULL) AND outcome != 'validation' "
        "AND started_unix >= :since AND started_unix < :until AND (:model IS NULL OR model_name = :model)"
    )
    scope = {"model": model_name, "since": since_unix, "until": until_unix}
    answers = f"SELECT avg(output_tokens * 1.0 / {choices}) {chosen} AND outcome = 'ok'"
    usual_tokens = round(history.execute(answers, scope).fetchone()[0] or 1)
    rows = history.execute(
        f"SELECT model_name, started_unix, prompt_tokens, output_tokens, max_tokens, outcome, {choices}, {hashes} "
        f"{chosen} ORDER BY started_unix",
        scope,
    )
    exported, first_unix = Exported(), None
    for model, started_unix, prompt_tokens, output_tokens, max_tokens, outcome, count, packed in rows:
        first_unix = first_unix or started_unix
        input_length, hash_ids = unpack_prefix_hashes(packed) if packed else (prompt_tokens // count, [])
        is_unanswered = not output_tokens and outcome != "ok"
        output_length = min(usual_tokens, max_tokens or usual_tokens) if is_unanswered else output_tokens / count
        line = {
            "timestamp": round((started_unix - first_unix) * 1000),
            "input_length": input_length,
            "output_length": round(output_length),
            "hash_ids": hash_ids,
            "block_size": HASHED_BLOCK_TOKENS,
        }
        for _ in range(count):
            # A line of its own for the version would trip other readers of this layout.
            out.write(json.dumps(line if exported.by_model else line | {"tokenmill_trace": TRACE_VERSION}) + "\n")
            exported.by_model[model] += 1
        exported.without_prefixes += count * (not packed)
        exported.unanswered += count * is_unanswered
    return exported
