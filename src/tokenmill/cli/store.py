"""Defines `tokenmill store`, which works on the store itself, whether a server is using it or not."""

import json
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.output import AsJson, progress_bar
from tokenmill.config.settings import ModelSettings, RetrievalSettings, Settings
from tokenmill.errors import SettingsError
from tokenmill.wording import counted

if TYPE_CHECKING:
    from tokenmill.rag.store.records import Totals
    from tokenmill.rag.store.tables import Store

store_app = typer.Typer(no_args_is_help=True, help="Back up, restore, copy or re-embed the stored documents.")

DataDir = Annotated[
    Path | None, typer.Option(envvar="TOKENMILL_DATA_DIR", metavar="FOLDER", help="The server's --data-dir.")
]
StoreUrl = Annotated[
    str | None, typer.Option(envvar="TOKENMILL_STORE", metavar="URL", help="Or the server's PostgreSQL database.")
]
Replace = Annotated[bool, typer.Option("--replace", help="Delete the documents that are there now.")]
_PLACE_HELP = "A --data-dir, or a postgresql:// URL."


@store_app.command()
def info(
    data_dir: DataDir = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show what the store holds, and which model embedded it."""
    with _opened(store, data_dir) as opened, opened.reading() as tables:
        totals, collections = tables.store_totals(), tables.collections()
    facts = {
        "location": opened.location,
        "format": tables.format,
        "embedder": totals.embedder.name if totals.embedder else None,
        "documents": totals.documents,
        "chunks": totals.chunks,
    }
    lines = [f"{name:10} {'none yet' if value is None else value}" for name, value in facts.items()]
    lines += [f"collection {name}: {_amount(each)}" for name, each in collections.items()]
    sizes = {name: {"documents": each.documents, "chunks": each.chunks} for name, each in collections.items()}
    print(json.dumps(facts | {"collections": sizes}) if as_json else "\n".join(lines))


@store_app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The new file to write.")],
    data_dir: DataDir = None,
    store: StoreUrl = None,
) -> None:
    """Write the store as it is now to one file. The server may keep running."""
    from tokenmill.rag.store.copying import back_up

    with _opened(store, data_dir) as source, progress_bar("Backing up") as progress:
        totals = back_up(source, file, progress)
    print(f"Backed up {_amount(totals)} to {file}.")


@store_app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A backup of either kind of store.")],
    data_dir: DataDir = None,
    store: StoreUrl = None,
    replace: Replace = False,
) -> None:
    """Make the store hold what a backup holds. The server may keep running."""
    from tokenmill.rag.store.copying import copy
    from tokenmill.rag.store.sqlite import SqliteStore

    if not file.is_file():
        raise SettingsError(f"There is no file {file}. Name one that `tokenmill store backup` wrote.")
    with (
        closing(SqliteStore(file, read_only=True)) as source,
        _opened(store, data_dir, may_be_new=True) as target,
        progress_bar("Restoring") as progress,
    ):
        totals = copy(source, target, replace=replace, progress=progress)
    print(f"Restored {_amount(totals)} to {target.location}.")


@store_app.command("copy")
def copy_between(
    origin: Annotated[str, typer.Argument(metavar="FROM", help=_PLACE_HELP)],
    destination: Annotated[str, typer.Argument(metavar="TO", help=_PLACE_HELP)],
    replace: Replace = False,
) -> None:
    """Copy one store into another, such as SQLite into PostgreSQL. Nothing is embedded again."""
    from tokenmill.rag.store.copying import copy

    with (
        _opened(*_place(origin)) as source,
        _opened(*_place(destination), may_be_new=True) as target,
        progress_bar("Copying") as progress,
    ):
        totals = copy(source, target, replace=replace, progress=progress)
    print(f"Copied {_amount(totals)} to {target.location}.")


@store_app.command()
def reembed(
    embedder: Annotated[str, typer.Option(metavar="MODEL", help="The new embedder.")],
    data_dir: DataDir = None,
    store: StoreUrl = None,
    threads: Annotated[
        int | None, typer.Option(envvar="TOKENMILL_THREADS", metavar="N", help="Threads that compute.")
    ] = None,
) -> None:
    """Cut and embed every document again, with another model. The store changes only when all are done."""
    from tokenmill.llm.host import ModelHost
    from tokenmill.rag.search import encoders, reembedding

    with _opened(store, data_dir) as opened, closing(ModelHost(Settings(models=(), threads=threads))) as host:
        model = encoders.Embedder(host.add(ModelSettings(source=embedder)))
        with progress_bar("Embedding") as progress:
            totals = reembedding.reembed(opened, model, None if store else data_dir, progress)
    print(f"Embedded {_amount(totals)}. Serve them with --embedder {embedder}.")


def _place(argument: str) -> tuple[str | None, Path | None]:
    return (argument, None) if "://" in argument else (None, Path(argument))


def _opened(url: str | None, data_dir: Path | None, *, may_be_new: bool = False) -> "closing[Store]":
    from tokenmill.rag.store.opening import open_store

    RetrievalSettings(store=url)  # Making the settings refuses a URL of another kind.
    if url is None and data_dir is None:
        raise SettingsError("Name the store, with --data-dir FOLDER or --store URL as the server has it.")
    is_folder_typed = data_dir and data_dir != Path(os.environ.get("TOKENMILL_DATA_DIR", os.devnull))
    # Guessing which store is meant could make a restore replace the wrong one.
    if is_folder_typed and url and url == os.environ.get("TOKENMILL_STORE"):
        raise SettingsError("--data-dir names one store and TOKENMILL_STORE another. Drop the flag or the variable.")
    return closing(open_store(url, data_dir, create=may_be_new))


def _amount(totals: "Totals") -> str:
    return f"{counted(totals.documents, 'document')} ({counted(totals.chunks, 'chunk')})"
