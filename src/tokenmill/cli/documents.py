"""Defines `tokenmill documents`, which lists, shows and deletes a running server's documents."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.output import note, printable, write
from tokenmill.cli.remote import DEFAULT_URL, Collection, MissingDocumentError, Remote, Url, WriterKey
from tokenmill.wording import counted

documents_app = typer.Typer(no_args_is_help=True, help="List, show or delete a running server's documents.")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_ID_HELP = "A document's id, or the path of the file that was ingested."


@documents_app.command("list")
def list_documents(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[FOLDER]", help="Only what was ingested from here.", show_default=False)
    ] = None,
    url: Url = DEFAULT_URL,
    key: WriterKey = None,
    collection: Collection = None,
    as_json: AsJson = False,
) -> None:
    """List the documents of a collection, each with the time of its last change and its chunks."""
    documents = list(Remote(url, key, collection).documents(None if folder is None else _as_ingested(folder)))
    if as_json:
        print(json.dumps({"documents": documents}))
        return
    for each in documents:
        print(printable(f"{_updated(each)}  {each['chunks']:6}  {each['id']}"))
    note(f"{counted(len(documents), 'document')} in {counted(sum(each['chunks'] for each in documents), 'chunk')}.")


@documents_app.command()
def show(
    document: Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)],
    url: Url = DEFAULT_URL,
    key: WriterKey = None,
    collection: Collection = None,
    as_json: AsJson = False,
) -> None:
    """Print a document's text as it is stored. Its id and metadata go to standard error."""
    server = Remote(url, key, collection)
    found = server.document(_stored_id(server, document))
    if as_json:
        print(json.dumps(found))
        return
    note(f"{found['id']}, updated {_updated(found)}, {counted(found['chunks'], 'chunk')}")
    note(f"Metadata: {json.dumps(found['metadata'], ensure_ascii=False)}\n")
    write(found["text"].removesuffix("\n") + "\n")


@documents_app.command()
def delete(
    documents: Annotated[list[str], typer.Argument(metavar="ID", help=_ID_HELP, show_default=False)],
    url: Url = DEFAULT_URL,
    key: WriterKey = None,
    collection: Collection = None,
) -> None:
    """Delete documents. An id that is not there is reported after the others are deleted."""
    server, missing = Remote(url, key, collection), []
    for given in dict.fromkeys(documents):
        document_id = _stored_id(server, given)
        try:
            server.delete(document_id)
        except MissingDocumentError as error:
            missing.append(str(error))
        else:
            print(printable(f"Deleted {document_id}"))
    if missing:
        raise MissingDocumentError("\n".join(missing))


@documents_app.command()
def collections(url: Url = DEFAULT_URL, key: WriterKey = None, as_json: AsJson = False) -> None:
    """List the collections that have documents and that the key may read."""
    listed = Remote(url, key).get("/v1/collections")["data"]
    if as_json:
        print(json.dumps({"collections": listed}))
        return
    for each in listed:
        print(
            printable(f"{each['id']}: {counted(each['documents'], 'document')} in {counted(each['chunks'], 'chunk')}")
        )


def _stored_id(server: Remote, given: str) -> str:
    """Takes a path for the id that `ingest` gave its file, even if the file is gone. An id as it was typed wins."""
    return _as_ingested(given) if not server.has_document(given) and server.has_document(_as_ingested(given)) else given


def _as_ingested(path: str | Path) -> str:
    from tokenmill.rag.ingesting import path_id

    return path_id(Path(os.path.realpath(path)))


def _updated(document: dict[str, Any]) -> str:
    return f"{datetime.fromtimestamp(document['updated_unix'], UTC).astimezone():%Y-%m-%d %H:%M}"
