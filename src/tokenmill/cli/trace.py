"""Defines `tokenmill trace`, which exports a server's history as traffic that `bench` and `predict` can replay."""

import math
import sqlite3
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.output import note, warn
from tokenmill.errors import SettingsError
from tokenmill.wording import counted, escaped

_TIME_FORMATS = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S"]


def _time(text: str) -> Any:
    return typer.Option(formats=_TIME_FORMATS, metavar="TIME", help=text, show_default=False)


def trace(
    data_dir: Annotated[Path, typer.Option(metavar="FOLDER", help="The server's --data-dir.", show_default=False)],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only the requests to this model.")] = None,
    since: Annotated[datetime | None, _time("From this local time on, such as '2030-01-31 14:00'.")] = None,
    until: Annotated[datetime | None, _time("Up to this local time.")] = None,
) -> None:
    """Print a server's traffic as a trace, with its lengths and shared prefixes but no text.

    Example: tokenmill trace --data-dir data > today.jsonl
    """
    from tokenmill.telemetry.database import connect_to_read
    from tokenmill.telemetry.history import FILE_NAME
    from tokenmill.telemetry.trace_export import export_trace

    if not (path := data_dir / FILE_NAME).is_file():
        raise SettingsError(f"{data_dir} has no {FILE_NAME}. Give the folder that `tokenmill serve --data-dir` uses.")
    try:
        since_unix, until_unix = since.timestamp() if since else 0.0, until.timestamp() if until else math.inf
    except (ValueError, OverflowError):
        raise SettingsError("--since and --until take times from 1970 on.") from None
    try:
        with closing(connect_to_read(path)) as history:
            exported = export_trace(history, sys.stdout, model_name=model, since_unix=since_unix, until_unix=until_unix)
    except sqlite3.Error as error:
        raise SettingsError(f"Cannot read {path}: {error}.") from None
    if not exported.by_model:
        advice = " Check --model, --since and --until." if model or since or until else ""
        raise SettingsError(f"{path} has no request for text to export.{advice}")
    note(f"Exported {counted(exported.by_model.total(), 'request')}.")
    if len(exported.by_model) > 1:
        names = escaped(", ".join(sorted(exported.by_model)))
        warn(f"They went to {names}, and a replay sends them all to one model. Choose one with --model.")
    if exported.unanswered:
        warn(f"{exported.unanswered:,} of them got no answer, and ask for one of the mean length.")
    if exported.without_prefixes:
        warn(f"The history does not know the prefixes of {exported.without_prefixes:,} of them, so those share none.")
