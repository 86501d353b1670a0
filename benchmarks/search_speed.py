"""Search time and memory on a large store.

    python benchmarks/search_speed.py wiki.test.raw FOLDER --chunks 100000
    python benchmarks/search_speed.py wiki.test.raw FOLDER --chunks 1000000 --sentences 2

The store is built in FOLDER, or in PostgreSQL with --store, on the first run and kept for later ones. Its chunks are
sentences of the text drawn at random, so words are as common as in natural text; its vectors are random. A query is
twelve words in a row from the text. Times are of the whole search, with the query's embedding by the real model.
"""

import argparse
import random
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from tokenmill.config.machine import processor_name, usable_cores
from tokenmill.config.settings import ModelSettings, RetrievalSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.rag.chunking import sentences
from tokenmill.rag.library import Library
from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.search.indexing import record_of
from tokenmill.rag.search.query import MODES, Query
from tokenmill.rag.search.terms import term_lines
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.opening import open_store
from tokenmill.rag.store.records import Chunk

CHUNKS_PER_DOCUMENT = 50
DOCUMENTS_PER_COMMIT = 100
QUERY_WORDS = 12


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--store", help="a PostgreSQL URL")
    parser.add_argument("--chunks", type=int, default=100_000)
    parser.add_argument("--sentences", type=int, default=6, help="in a chunk")
    parser.add_argument("--queries", type=int, default=200)
    parser.add_argument("--threads", type=int, default=usable_cores())
    return parser.parse_args()


def synthetic_record(number, pool, num_sentences, dimensions):
    chance, name, chunks, start = random.Random(number), f"document-{number}", [], 0
    for position in range(CHUNKS_PER_DOCUMENT):
        drawn, terms = zip(*chance.choices(pool, k=num_sentences), strict=True)
        text = " ".join(drawn)
        chunks.append(
            Chunk(name, position, start, start + len(text), text, "\n".join(terms), chance.randbytes(dimensions))
        )
        start += len(text) + 1
    return record_of(Document(name, "\n".join(chunk.text for chunk in chunks), {"tenth": number % 10}), chunks)


def build(store, lines, mark, arguments):
    """Goes on from where an earlier run stopped."""
    with store.reading() as tables:
        built, wanted = tables.totals().documents, arguments.chunks // CHUNKS_PER_DOCUMENT
    pool = [(line, term_lines(line)) for line in lines] if built < wanted else []
    for first in range(built, wanted, DOCUMENTS_PER_COMMIT):
        numbers = range(first, min(first + DOCUMENTS_PER_COMMIT, wanted))
        with store.writing() as tables:
            tables.set_embedder(mark)
            tables.put([synthetic_record(number, pool, arguments.sentences, len(mark.probe)) for number in numbers])
        print(f"built {numbers.stop * CHUNKS_PER_DOCUMENT:,} chunks", flush=True)


def draw_queries(lines, count):
    chance, queries = random.Random(0), []
    long_enough = [words for line in lines if len(words := [w for w in line.split() if w.isalnum()]) >= QUERY_WORDS]
    for words in chance.choices(long_enough, k=count):
        first = chance.randint(0, len(words) - QUERY_WORDS)
        queries.append(" ".join(words[first : first + QUERY_WORDS]))
    return queries


def time_searches(library, name, queries, **options):
    milliseconds = []
    for text in queries:
        started = time.perf_counter()
        library.search(Query(text=text, **options))
        milliseconds.append(1000 * (time.perf_counter() - started))
    print(f"| {name} | " + " | ".join(f"{each:.1f}" for each in np.percentile(milliseconds, [50, 95, 99])) + " |")


def measure(library, queries):
    totals, process = library.totals(), psutil.Process()
    print(f"{totals.chunks:,} chunks of {totals.terms / totals.chunks:.0f} words\n")
    before, started = process.memory_info().rss, time.perf_counter()
    library.search(Query(text=queries[0]))
    first_s = time.perf_counter() - started
    print("| Search | p50, ms | p95, ms | p99, ms |\n|---|---|---|---|")
    for mode in MODES:
        time_searches(library, mode, queries, mode=mode)
    time_searches(library, "hybrid, filtered to a tenth", queries, where={"tenth": 3})
    time_searches(library, "hybrid, in one document", queries, document_ids=["document-0"])
    print(f"\nThe first search, which reads the vectors: {first_s:.2f} s")
    print(
        f"Resident memory added by all searches: {(process.memory_info().rss - before) / totals.chunks:.0f} B a chunk"
    )


def main():
    arguments = parse_arguments()
    print(f"{processor_name()}, {arguments.threads} threads")
    text = arguments.text.read_text(encoding="utf-8")
    lines = [text[start:end] for start, end in sentences(text)]
    settings = RetrievalSettings(store=arguments.store)
    with closing(ModelHost(Settings(models=(), threads=arguments.threads))) as host:
        model = host.add(ModelSettings(source=settings.embedder))
        with closing(open_store(arguments.store, arguments.folder)) as store:
            build(store, lines, Embedder(model).mark, arguments)
        with closing(Library.open(settings, arguments.folder, lambda _: model)) as library:
            measure(library, draw_queries(lines, arguments.queries))


if __name__ == "__main__":
    main()
