"""Recall on XQuAD, with default settings. A hit is a chunk of the right document that holds the answer.

    python benchmarks/search_recall.py FOLDER --language en
    python benchmarks/search_recall.py FOLDER --language zh

FOLDER has documents.LANGUAGE.jsonl (`id`, `text`) and questions.LANGUAGE.jsonl (`question`, `answer`, `document`).
The second table is for the sources of an answer. Each question is also asked with its article left out of the store.
The constants of ranking and of relevance were chosen on every other question, from the first on.
The rest are reported as held out.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

import numpy as np

from tokenmill.config.machine import usable_cores
from tokenmill.config.settings import RetrievalSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.rag.library import Library
from tokenmill.rag.search.query import Query
from tokenmill.rag.search.relevance import CONVINCING, relevant
from tokenmill.rag.store.documents import Document

EMBEDDERS = {"en": RetrievalSettings().embedder, "zh": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"}
RERANKERS = {"en": "cross-encoder/ms-marco-MiniLM-L6-v2", "zh": "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"}
SEARCHES = {
    "keyword": {"mode": "keyword", "rerank": False},
    "vector": {"mode": "vector", "rerank": False},
    "hybrid": {"rerank": False},
    "reranked": {"rerank": True},
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--language", choices=EMBEDDERS, default="en")
    parser.add_argument("--embedder", help="default: one that suits the language")
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="ask every Nth question; keep N odd")
    parser.add_argument("--threads", type=int, default=usable_cores())
    return parser.parse_args()


def read(arguments, kind):
    with (arguments.folder / f"{kind}.{arguments.language}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def search(library, question, **options):
    return library.search(Query(text=question["question"], num_hits=5, **options)).hits


def found_within(hits, question):
    """Whether the answer is in the first hit, and in the first five."""
    right = [hit.document_id == question["document"] and question["answer"] in hit.text for hit in hits]
    return any(right[:1]), any(right)


def sources_of(library, question):
    return relevant(search(library, question, rerank=False), question["question"])


def is_doubted(sources):
    return all(source.relevance < CONVINCING for source in sources)


def report_sources(library, documents, questions):
    present = [sources_of(library, question) for question in questions]
    absent = [[] for _ in questions]
    for document in documents:
        library.delete(document.id)  # A filter would leave the article's words in the keyword statistics.
        for index, question in enumerate(questions):
            if question["document"] == document.id:
                absent[index] = sources_of(library, question)
        library.put([document])
    found = np.array([found_within(*pair) for pair in zip(present, questions, strict=True)])
    rows = {
        "Article left out: says that nothing was found": [not sources for sources in absent],
        "Article left out: says so, or warns": list(map(is_doubted, absent)),
        "Article present: says that nothing was found": [not sources for sources in present],
        "Article present: says so, or warns": list(map(is_doubted, present)),
        "Article present: the first source holds the answer": found[:, 0],
        "Article present: a source holds the answer": found[:, 1],
        "Article present: sources listed": list(map(len, present)),
        "Article present: sources from other articles": [
            sum(source.document_id != question["document"] for source in sources)
            for sources, question in zip(present, questions, strict=True)
        ],
    }
    print("\n| Sources of a hybrid search | All | Held out |\n|---|---|---|")
    for name, values in rows.items():
        print(f"| {name} | {np.mean(values):.3f} | {np.mean(values[1::2]):.3f} |")


def main():
    arguments = parse_arguments()
    settings = RetrievalSettings(
        embedder=arguments.embedder or EMBEDDERS[arguments.language], reranker=RERANKERS[arguments.language]
    )
    questions = read(arguments, "questions")[:: arguments.every]
    with (
        closing(ModelHost(Settings(models=(), threads=arguments.threads))) as host,
        closing(Library.open(settings, None, host.add)) as library,
    ):
        documents = [Document(each["id"], each["text"]) for each in read(arguments, "documents")]
        library.put(documents)
        print(f"{settings.embedder}, {library.totals().chunks} chunks, {len(questions)} questions\n")
        print("| Search | Recall@1 | Recall@5 | Held out, @1 | Held out, @5 |\n|---|---|---|---|---|")
        for name in arguments.searches:
            found = np.array([found_within(search(library, each, **SEARCHES[name]), each) for each in questions])
            figures = [*found.mean(0), *found[1::2].mean(0)]
            print(f"| {name} | " + " | ".join(f"{figure:.3f}" for figure in figures) + " |", flush=True)
        report_sources(library, documents, questions)


if __name__ == "__main__":
    main()
