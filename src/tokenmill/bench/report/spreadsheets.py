"""Writes the two CSV files, one with a row for each level and one with a row for each request."""

from collections.abc import Sequence
from dataclasses import fields

from tokenmill.bench.analysis.samples import SAMPLES
from tokenmill.bench.results import Level, Record, Results
from tokenmill.stats import Distribution
from tokenmill.wording import csv_text

_Row = dict[str, object]
_NOT_IN_REQUEST_ROWS = ("chunks_s", "stages_s", "answer_text", "answer_ids")
_NESTED = ("errors", "stages_s", "turns", "client", "warnings", "slo", "server_view", "raw_requests")


def levels_csv(results: Results) -> bytes:
    shared = {"model": results.server.model, "predicted": results.prediction is not None}
    return _csv([_level_row(level) | shared for level in results.levels])


def requests_csv(results: Results) -> bytes:
    shared = {"predicted": results.prediction is not None}
    return _csv([_request_row(level, record) | shared for level in results.levels for record in level.raw_requests])


def _level_row(level: Level) -> _Row:
    row: _Row = {}
    for name in (field.name for field in fields(level) if field.name not in _NESTED):
        value = getattr(level, name)
        if isinstance(value, Distribution):
            row |= {f"{name}_{part}": number for part, number in vars(value).items()}
            row[f"{name}_unreliable"] = " ".join(value.unreliable)
        else:
            row[name] = value
    return row | {
        **{f"errors_{name}": count for name, count in level.errors.items()},
        **{f"{name}_s_mean": seconds.mean for name, seconds in level.stages_s.items()},
        "slo": level.slo and level.slo.outcome,
        "goodput_requests_per_s": level.slo and level.slo.goodput_requests_per_s,
        "goodput_tokens_per_s": level.slo and level.slo.goodput_tokens_per_s,
        "warnings": " ".join(notice.code for notice in level.warnings),
    }


def _request_row(level: Level, record: Record) -> _Row:
    keys = ("ttft_s", "total_s", "latency_s", "user_tokens_per_s")
    return {
        "users": level.users,
        "rate_per_s": level.rate_per_s,
        "speed": level.speed,
        **{key: None if record.error else next(iter(SAMPLES[key](record)), None) for key in keys},
        "chunks": len(record.chunks_s),
        **{
            field.name: getattr(record, field.name)
            for field in fields(record)
            if field.name not in _NOT_IN_REQUEST_ROWS
        },
        **{f"{name}_s": seconds for name, seconds in record.stages_s.items()},
    }


def _csv(rows: Sequence[_Row]) -> bytes:
    # Rows differ in their keys, because a failed request has no stages.
    return csv_text(dict.fromkeys(name for row in rows for name in row), rows).encode()
