"""Defines `tokenmill ingest`, which sends files to a running server."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.entry import EXIT_INTERRUPTED
from tokenmill.cli.output import printable, warn
from tokenmill.cli.remote import DEFAULT_URL, Remote, Url
from tokenmill.errors import TokenmillError
from tokenmill.rag.results import Ingested
from tokenmill.wording import counted

if TYPE_CHECKING:
    from tokenmill.rag.ingesting import Progress
    from tokenmill.rag.store.documents import Document


def ingest(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Files and folders.", show_default=False)],
    url: Url = DEFAULT_URL,
    key: Annotated[
        str | None,
        typer.Option(
            "--admin-key",
            "--api-key",
            metavar="KEY",
            envvar=["TOKENMILL_ADMIN_KEY", "TOKENMILL_API_KEY"],
            help="The server's admin key, or its API key if it has no other.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print what became of each file, as JSON.")] = False,
) -> None:
    """Add text, Markdown, HTML, PDF, DOCX, CSV and JSON Lines files to a running server's documents.

    Example: tokenmill ingest handbook.pdf notes/
    """
    from tokenmill.rag import ingesting

    server = Remote(url, key)
    warnings: set[str] = set()

    def put(document: "Document") -> Ingested:
        reply = server.post("/v1/documents", asdict(document))
        warnings.update(reply["warnings"])
        return Ingested(id=document.id, status=reply["status"], chunks=reply["chunks"])

    try:
        with _progress() as progress:
            results = ingesting.ingest(paths, put, progress)
    except KeyboardInterrupt:
        typer.echo("Interrupted. What is stored stays; run the command again for the rest.", err=True)
        os._exit(EXIT_INTERRUPTED)  # A plain exit would wait for the requests in flight, which may take minutes.
    report = {"documents": [asdict(result) for result in results], "warnings": sorted(warnings)}
    print(json.dumps(report) if as_json else _summary(results))
    warn(*sorted(warnings))
    if all(result.status == "skipped" for result in results):
        raise TokenmillError("Nothing was stored." if results else "There are no files there.")


@contextmanager
def _progress() -> Iterator["Progress"]:
    """Shows a bar on a terminal, and otherwise a line for each file. Either goes to standard error."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (bars.SpinnerColumn(), bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1)

        def show(result: Ingested, share: float) -> None:
            bar.update(task, completed=share)
            if result.status == "skipped":
                console.print(printable(f"Skipped: {result.id} {result.note}"), style="yellow")
                return
            line = f"[{share:4.0%}] {result.status:9} {result.id} ({counted(result.chunks, 'chunk')})"
            if result.note or not console.is_terminal:
                console.print(printable(f"{line} {result.note or ''}".rstrip()))

        yield show


def _summary(results: list[Ingested]) -> str:
    counts = Counter(result.status for result in results)
    stored = counted(len(results) - counts["skipped"], "document")
    chunks = counted(sum(result.chunks for result in results), "chunk")
    statuses = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    return f"{stored} in {chunks}" + (f": {statuses}." if results else ".")
