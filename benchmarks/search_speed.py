"""Search time and memory on a large store.

    python benchmarks/search_speed.py wiki.test.raw FOLDER --chunks 100000
    python benchmarks/search_speed.py wiki.test.raw FOLDER --chunks 100000 --store postgresql://...
    python benchmarks/search_speed.py wiki.test.raw FOLDER --chunks 1000000 --sentences 2

The store is built in FOLDER, or in PostgreSQL with --store, on the first run and kept for later ones. The collection
`large` has --chunks chunks, and `default` a tenth as many beside it. The chunks are sentences of the text drawn at
random, so words are as common as in natural text; their vectors are random. A query is twelve words in a row from the
text. Times are of the whole search, with the query's embedding by the real model. Each round has new queries, and its
times are appended to FOLDER/rounds.jsonl.
"""

import argparse
import json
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
from tokenmill.rag.search.query import Query
from tokenmill.rag.search.terms import term_lines
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.opening import open_store
from tokenmill.rag.store.records import Chunk

CHUNKS_PER_DOCUMENT = 50
DOCUMENTS_PER_BATCH = 100
QUERY_WORDS = 12
WARM_UP_QUERIES = 40  # PostgreSQL starts with empty buffers.
# Each search has its collection and its options.
SEARCHES = {
    "hybrid": ("large", {}),
    "keyword": ("large", {"mode": "keyword"}),
    "vector": ("large", {"mode": "vector"}),
    "hybrid, filtered to a tenth": ("large", {"where": {"tenth": 3}}),
    "hybrid, in one document": ("large", {"document_ids": ["document-0"]}),
    "hybrid, in the collection beside it": ("default", {}),
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--store", help="a PostgreSQL URL")
    parser.add_argument("--chunks", type=int, default=100_000)
    parser.add_argument("--sentences", type=int, default=6, help="in a chunk")
    parser.add_argument("--queries", type=int, default=100, help="in a round")
    parser.add_argument("--rounds", type=int, default=3, help="0 only builds the store")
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


def build(store, collection, num_chunks, lines, mark, num_sentences):
    """Fills a collection in one transaction, since PostgreSQL then indexes its vectors at once and far sooner."""
    with store.reading(collection) as tables:
        built, wanted = tables.totals().documents, max(num_chunks // CHUNKS_PER_DOCUMENT, 1)
    if built >= wanted:
        return
    pool = [(line, term_lines(line)) for line in lines]
    with store.writing(collection) as tables:
        tables.set_embedder(mark)
        for first in range(built, wanted, DOCUMENTS_PER_BATCH):
            numbers = range(first, min(first + DOCUMENTS_PER_BATCH, wanted))
            tables.put([synthetic_record(number, pool, num_sentences, len(mark.probe)) for number in numbers])
            print(f"{collection}: built {numbers.stop * CHUNKS_PER_DOCUMENT:,} chunks", flush=True)


def draw_queries(lines, count, seed):
    chance, queries = random.Random(seed), []
    long_enough = [words for line in lines if len(words := [w for w in line.split() if w.isalnum()]) >= QUERY_WORDS]
    for words in chance.choices(long_enough, k=count):
        first = chance.randint(0, len(words) - QUERY_WORDS)
        queries.append(" ".join(words[first : first + QUERY_WORDS]))
    return queries


def milliseconds_of(library, text, options):
    started = time.perf_counter()
    hits = library.search(Query(text=text, **options)).hits
    elapsed = 1000 * (time.perf_counter() - started)
    assert hits or options, f"nothing was found for {text!r}"
    return elapsed


def measure(library, lines, arguments):
    for name, totals in library.collections().items():
        print(f"{name}: {totals.chunks:,} chunks of {totals.terms / totals.chunks:.0f} terms")
    process = psutil.Process()
    before = process.memory_info().rss
    first_ms = milliseconds_of(library.within("large"), lines[1], {})
    for text in draw_queries(lines, min(WARM_UP_QUERIES, arguments.queries), "warm-up"):
        for collection in ("large", "default"):
            milliseconds_of(library.within(collection), text, {})
    rounds = []
    for number in range(arguments.rounds):
        queries = draw_queries(lines, arguments.queries, number)
        times = {
            name: [milliseconds_of(library.within(collection), text, options) for text in queries]
            for name, (collection, options) in SEARCHES.items()
        }
        rounds.append(times)
        with (arguments.folder / "rounds.jsonl").open("a") as kept:
            print(json.dumps({"store": "postgres" if arguments.store else "sqlite", "ms": times}), file=kept)
    print("\n| Search | p50, ms | p95, ms | p99, ms | p95 of each round |\n|---|---|---|---|---|")
    for name in SEARCHES:
        pooled = " | ".join(f"{ms:.1f}" for ms in np.percentile([each[name] for each in rounds], [50, 95, 99]))
        print(f"| {name} | {pooled} | {', '.join(f'{np.percentile(each[name], 95):.1f}' for each in rounds)} |")
    num_chunks = sum(totals.chunks for totals in library.collections().values())
    print(f"\nThe first search, which in SQLite reads the vectors: {first_ms:.0f} ms")
    print(f"Resident memory added by all searches: {(process.memory_info().rss - before) / num_chunks:.0f} B a chunk")


def main():
    arguments = parse_arguments()
    print(f"{processor_name()}, {arguments.threads} threads")
    text = arguments.text.read_text(encoding="utf-8")
    lines = [text[start:end] for start, end in sentences(text)]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    settings = RetrievalSettings(store=arguments.store)
    with closing(ModelHost(Settings(models=(), threads=arguments.threads))) as host:
        model = host.add(ModelSettings(source=settings.embedder))
        with closing(open_store(arguments.store, arguments.folder)) as store:
            for collection, num_chunks in (("default", arguments.chunks // 10), ("large", arguments.chunks)):
                build(store, collection, num_chunks, lines, Embedder(model).mark, arguments.sentences)
        if arguments.rounds:
            with closing(Library.open(settings, arguments.folder, lambda _: model)) as library:
                measure(library, lines, arguments)


if __name__ == "__main__":
    main()
