"""Defines `tokenmill ask`, which has a running server answer from its documents."""

import json
import os
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli import output, terminal
from tokenmill.cli.output import printable
from tokenmill.cli.remote import DEFAULT_URL, Collection, Remote, Url, parse_pairs
from tokenmill.errors import InvalidRequestError

_SOURCES = "Sources"
_ADVICE = {
    "query_embedding": "The first question after a start also loads the embedder.",
    "reranking": "Lower --num-hits, or serve without --reranker.",
    "queue": "The server was busy with other requests.",
    "prefill": "The model was reading its prompt: lower --num-hits or --chunk-size.",
    "decode": "The model was writing: ask for a shorter answer, or lower --max-tokens.",
}


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=_SOURCES, show_default=False)


def ask(
    question: Annotated[str, typer.Argument(metavar="QUESTION", show_default=False)],
    url: Url = DEFAULT_URL,
    key: Annotated[
        str | None,
        typer.Option(
            "--api-key", metavar="KEY", envvar=["TOKENMILL_API_KEY", "TOKENMILL_ADMIN_KEY"], help="The server's key."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the first that is served.")] = None,
    timings: Annotated[bool, typer.Option("--timings", help="Show how long each step took.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the server's whole reply, as JSON.")] = False,
    collection: Collection = None,
    documents: Annotated[
        list[str] | None, _option("--document", "ID", "Only this document, file or folder. May be repeated.")
    ] = None,
    filters: Annotated[
        list[str] | None, _option("--filter", "KEY=VALUE", "Only documents with this metadata. May be repeated.")
    ] = None,
    min_similarity: Annotated[
        float | None,
        _option("--min-similarity", "COSINE", "Take hits of this cosine or more as relevant, from -1 to 1."),
    ] = None,
    num_hits: Annotated[int | None, _option("--num-hits", "N", "Passages that the model reads. Default: 5.")] = None,
    chunk_size: Annotated[int | None, _option("--chunk-size", "N", "Tokens per passage. Default: 256.")] = None,
    summarize: Annotated[
        bool, typer.Option("--summarize", help="Read the documents whole, not just hits.", rich_help_panel=_SOURCES)
    ] = False,
    max_tokens: terminal.MaxTokens = None,
    temperature: terminal.GreedyTemperature = 0.0,
    seed: terminal.Seed = None,
) -> None:
    """Answer a question from the documents of a running server.

    Example: tokenmill ask "How many days of leave do I get?" --timings
    """
    server = Remote(url, key, collection)
    body = {
        "content": question,
        "task": "summarize" if summarize else "generate",
        "sources": [{"documentId": id_} for each in documents or () for id_ in _document_ids(server, each)],
        "collection": collection,
        "filter": parse_pairs(filters, "--filter") if filters else None,
        "min_similarity": min_similarity,
        "model": model,
        "num_hits": num_hits,
        "chunk_size": chunk_size,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
    }
    if as_json:
        print(json.dumps(server.post("/generate", body)))
        return
    reply: dict[str, Any] = {}
    for reply in server.events("/generate", body | {"stream": True}):
        output.write(reply["content"])
    print()
    _show_sources(reply, numbered=not summarize)
    if timings:
        _show_timings(reply)


def _document_ids(server: Remote, given: str) -> list[str]:
    """A file that was ingested goes by its absolute path, and one that was uploaded by its name."""
    is_file, is_folder = os.path.isfile(given), os.path.isdir(given)  # noqa: PTH112, PTH113 - these never raise
    if not (is_file or is_folder or given.endswith("/")) or server.has_document(given):
        return [given]
    path = str(Path(given).resolve())
    if is_file:
        return [path]
    from tokenmill.rag.search.query import MAX_DOCUMENT_IDS

    ids = [document["id"] for document in islice(server.documents(path), MAX_DOCUMENT_IDS + 1)]
    if not ids:
        raise InvalidRequestError(
            f"No stored document comes from {printable(path)}. Run `tokenmill ingest` on it first."
        )
    if len(ids) > MAX_DOCUMENT_IDS:
        remedy = "Ingest it with --metadata and ask with --filter, or give it a --collection."
        raise InvalidRequestError(f"{printable(path)} has more than {MAX_DOCUMENT_IDS:,} documents. {remedy}")
    return ids


def _show_sources(reply: dict[str, Any], *, numbered: bool) -> None:
    if numbered:
        lines = []
        for chunk in sorted(reply["chunksUsed"], key=itemgetter("number")):
            lines += [f"[{chunk['number']}] {chunk['citation']}", f"    {chunk['excerpt']}"]
    else:
        lines = [document["name"] for document in reply["documentsUsed"]]
    if lines:
        print("\nSources:", *map(printable, lines), sep="\n")
    cut_off = ["The answer was cut off at its limit; see --max-tokens."] if reply["finish_reason"] == "length" else []
    output.warn(*reply["warnings"], *cut_off)


def _show_timings(reply: dict[str, Any]) -> None:
    from tokenmill.types.observation import ANSWER_STEPS, SEARCH_STEPS

    timings, usage = reply["timings"], reply["usage"]
    overall = timings["overall"]["current"]
    print(f"\n{'Step':30}{'seconds':>9}{'share':>7}{'min':>9}{'mean':>9}{'max':>9}")
    for name in ("index_and_retrieve", *SEARCH_STEPS, *ANSWER_STEPS, "overall"):
        label, timing = f"  {name}" if name in SEARCH_STEPS else name, timings[name]
        history = "".join(f"{timing[figure]:9.3f}" for figure in ("min", "mean", "max"))
        print(f"{label:30}{timing['current']:9.3f}{timing['current'] / overall:7.0%}{history}")
    prompt = f"{usage['prompt_tokens']} tokens in the prompt ({usage['prompt_tokens_details']['cached_tokens']} cached)"
    print(f"\n{prompt}, {usage['completion_tokens']} in the answer.")
    slowest = max((*SEARCH_STEPS, *ANSWER_STEPS), key=lambda name: timings[name]["current"])
    print(f"The slowest step was {slowest}. {_ADVICE.get(slowest, '')}".rstrip())
