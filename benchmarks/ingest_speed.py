"""Ingest against embedding alone, and whether it slows as the store grows.

    python benchmarks/ingest_speed.py documents.en.jsonl [--into FOLDER]

Each document is embedded alone, already cut into chunks, and then stored with a commit of its own; the two take turns
at going first. With --into, they join the store in that folder, such as a large one of search_speed.py's, and are
deleted from it afterwards.
"""

import argparse
import json
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from tokenmill.config.machine import processor_name, usable_cores
from tokenmill.config.settings import ModelSettings, RetrievalSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.rag.library import Library
from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.store.documents import Document

PARTS = 4


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("documents", type=Path, help="JSON Lines with `text`")
    parser.add_argument("--into", type=Path)
    parser.add_argument("--threads", type=int, default=usable_cores())
    return parser.parse_args()


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def race(model, library, documents):
    """A row for each document: chunks, seconds to embed, seconds to ingest."""
    embedder, rows = Embedder(model), []
    for number, document in enumerate(documents):
        chunks = [document.text[start:end] for start, end in embedder.chunk(document.text)]
        calls = [lambda chunks=chunks: model.run(model.encoder("embed").embedding(chunks))]
        calls.append(partial(library.put, [document]))
        step = 1 if number % 2 else -1
        rows.append([len(chunks), *[seconds(call) for call in calls[::step]][::step]])
    return np.array(rows)


def main():
    arguments = parse_arguments()
    lines = arguments.documents.read_text(encoding="utf-8").strip().split("\n")
    documents = [Document(f"ingested-{number}", json.loads(line)["text"]) for number, line in enumerate(lines)]
    settings = RetrievalSettings()
    with (
        closing(ModelHost(Settings(models=(), threads=arguments.threads))) as host,
        tempfile.TemporaryDirectory(dir=".") as scratch,  # the system's may be in memory, where a commit is free
    ):
        model = host.add(ModelSettings(source=settings.embedder))
        with closing(Library.open(settings, arguments.into or Path(scratch), lambda _: model)) as library:
            print(f"{processor_name()}, {arguments.threads} threads, a store of {library.totals().chunks:,} chunks\n")
            rows = race(model, library, documents)
            for document in documents:
                library.delete(document.id)
    print("| Documents | Chunks | Embedding alone, chunks/s | Ingest, chunks/s | Extra time |\n|---|---|---|---|---|")
    parts = {f"part {number} of {PARTS}": part for number, part in enumerate(np.array_split(rows, PARTS), 1)}
    for name, part in (parts | {"all": rows}).items():
        chunks, alone, whole = part.sum(0)
        print(f"| {name} | {chunks:.0f} | {chunks / alone:.1f} | {chunks / whole:.1f} | {whole / alone - 1:+.1%} |")


if __name__ == "__main__":
    main()
