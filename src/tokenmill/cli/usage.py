"""Defines `tokenmill usage`, which shows what each key has used."""

import json
import sqlite3
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.output import AsJson, note, warn
from tokenmill.cli.remote import DEFAULT_URL, Remote, Url, strongest_key
from tokenmill.errors import SettingsError, quoted
from tokenmill.types.usage import COLUMNS, Usage, UsageQuery
from tokenmill.wording import csv_text, escaped

_TITLES = {
    "day": "Day (UTC)", "key_name": "Key", "model_name": "Model", "requests": "Requests",
    "prompt_tokens": "Prompt tokens", "cached_tokens": "Cached", "output_tokens": "Output tokens",
    "engine_s": "Engine seconds",
}  # fmt: skip


def _day(text: str) -> Any:
    return typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=text, show_default=False)


def usage(
    url: Url = DEFAULT_URL,
    secret: Annotated[str | None, strongest_key("The admin key sees all usage, and any other only its own.")] = None,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Read the server's --data-dir instead of asking the server.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Only this key.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    since: Annotated[datetime | None, _day("The first day, in UTC.")] = None,
    until: Annotated[datetime | None, _day("The last day, in UTC.")] = None,
    by: Annotated[str, typer.Option(metavar="LIST", help="Give a row for each of these.")] = ",".join(COLUMNS),
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the rows as CSV.")] = False,
) -> None:
    """Show the requests, tokens and engine time of each key, model and day."""
    if as_json and as_csv:
        raise SettingsError("Choose either --json or --csv.")
    if not COLUMNS.keys() >= set(by.split(",")):
        raise SettingsError(f"--by takes one or more of {', '.join(COLUMNS)}, joined by commas, not {quoted(by)}.")
    first, last = since.date() if since else date.min, until.date() if until else date.max
    if first > last:
        raise SettingsError("--since must not be later than --until.")
    query = UsageQuery(key and escaped(key), model and escaped(model), first, last, by.split(","))
    report = _read(data_dir, query) if data_dir else _ask(Remote(url, secret), query)
    if report["problem"]:
        warn(report["problem"])
    elif not report["persistent"]:
        warn("The server has no --data-dir, so this covers only the time since it started.")
    if as_json:
        print(json.dumps(report))
    elif as_csv:
        print(csv_text([*query.columns, *Usage._fields], report["usage"]), end="")
    elif report["usage"]:
        print(_table(query.columns, report))
    else:
        note("No usage is recorded for this choice.")


def _read(data_dir: Path, query: UsageQuery) -> dict[str, Any]:
    from tokenmill.telemetry.ledger import FILE_NAME, read_report

    path = data_dir / FILE_NAME
    if not path.exists():
        raise SettingsError(f"There is no {path}. A server with this --data-dir writes it after its first request.")
    try:
        return read_report(data_dir, query)
    except sqlite3.Error as error:
        raise SettingsError(f"Cannot read {path}: {error}.") from None


def _ask(server: Remote, query: UsageQuery) -> dict[str, Any]:
    names = {"key_name": query.key_name or "", "model_name": query.model_name or "", "by": ",".join(query.by)}
    return server.get("/stats/usage", names | {"since": query.since.isoformat(), "until": query.until.isoformat()})


def _table(columns: list[str], report: dict[str, Any]) -> str:
    total = dict.fromkeys(columns, "") | {columns[0]: "Total"} | report["total"]
    lines = [[_TITLES[name] for name in (*columns, *Usage._fields)]]
    for row in (*report["usage"], total):
        figures = [format(row[name], ",.2f" if name == "engine_s" else ",") for name in Usage._fields]
        lines.append([*(escaped(row[name]) for name in columns), *figures])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    formats = [f"{'<' if place < len(columns) else '>'}{width}" for place, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, formats)) for line in lines)
