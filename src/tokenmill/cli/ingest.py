"""Defines `tokenmill ingest`, which sends files to a running server."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.cli.entry import EXIT_INTERRUPTED
from tokenmill.cli.output import note, printable, warn
from tokenmill.cli.remote import DEFAULT_URL, Collection, MissingDocumentError, Remote, Url, WriterKey, parse_pairs
from tokenmill.errors import SettingsError, TokenmillError
from tokenmill.rag.results import Ingested
from tokenmill.wording import counted

if TYPE_CHECKING:
    from tokenmill.rag.ingesting import Progress
    from tokenmill.rag.store.documents import Document


def ingest(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Files and folders.", show_default=False)],
    url: Url = DEFAULT_URL,
    key: WriterKey = None,
    collection: Collection = None,
    sync: Annotated[bool, typer.Option("--sync", help="Also remove the documents that have left the folders.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Sync a folder even if it looks unmounted.")] = False,
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set this on every document. Repeatable.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The encoding of text files that are not Unicode, such as cp1251."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print what became of each file, as JSON.")] = False,
) -> None:
    """Add files to a running server's documents: text, PDF, Office files, e-mail, web pages, tables and code.

    Example: tokenmill ingest handbook.pdf notes/ --sync
    """
    from tokenmill.rag import ingesting, syncing

    if sync:
        syncing.require_folder(paths)
    elif force:
        raise SettingsError("--force applies only to --sync.")
    server, labels = Remote(url, key, collection), parse_pairs(metadata or [], "--metadata")
    warnings: set[str] = set()

    def put(document: "Document") -> Ingested:
        reply = server.post("/v1/documents", _body(document))
        warnings.update(reply["warnings"])
        return Ingested(id=document.id, status=reply["status"], chunks=reply["chunks"])

    def list_sources(folder: str) -> list[tuple[str, str]]:
        return [(each["id"], each["source_path"]) for each in server.documents(folder)]

    try:
        with _progress() as progress:
            run = ingesting.ingest(paths, put, progress, metadata=labels, encoding=encoding)
        leftovers = syncing.find_leftovers(run, list_sources)
        removed = leftovers.stale if sync and (force or not leftovers.doubt) else []
        _remove(server, removed)
    except KeyboardInterrupt:
        typer.echo("Interrupted. What is stored stays; run the command again for the rest.", err=True)
        os._exit(EXIT_INTERRUPTED)  # A plain exit would wait for the requests in flight, which may take minutes.
    if leftovers.stale and not sync:
        warnings.add(f"{leftovers.summary} {leftovers.doubt or 'Add --sync to remove what has left.'}")
    warnings.update(f"{path} was skipped, so its earlier version is still stored." for path in leftovers.outdated)
    report = {
        "documents": [asdict(result) for result in run.results],
        "removed": removed,
        "stale": [] if removed else leftovers.stale,
        "warnings": sorted(warnings),
    }
    print(json.dumps(report) if as_json else _summary(run.results, len(removed)))
    warn(*sorted(warnings))
    if sync and not force:
        leftovers.require_mounted()
    if not removed and all(result.status == "skipped" for result in run.results):
        raise TokenmillError("Nothing was stored." if run.results else "There are no files there.")


def _body(document: "Document") -> dict[str, Any]:
    return {
        "id": document.id,
        "text": document.text,
        "metadata": document.metadata,
        "places": [{"start": start, **place.to_json()} for start, place in document.places],
        "source": document.source and asdict(document.source),
    }


def _remove(server: Remote, ids: list[str]) -> None:
    for document_id in ids:
        with suppress(MissingDocumentError):  # Someone else may have deleted it meanwhile.
            server.delete(document_id)
        note(f"Removed: {document_id}")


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


def _summary(results: list[Ingested], num_removed: int) -> str:
    counts = Counter(result.status for result in results)
    stored = counted(len(results) - counts["skipped"], "document")
    chunks = counted(sum(result.chunks for result in results), "chunk")
    statuses = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    removed = f" {counted(num_removed, 'document')} removed." if num_removed else ""
    return f"{stored} in {chunks}" + (f": {statuses}." if results else ".") + removed
