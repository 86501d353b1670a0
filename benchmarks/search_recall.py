"""Recall on XQuAD, with default settings. A hit is a chunk of the right document that holds the answer.

    python benchmarks/search_recall.py FOLDER --language en
    python benchmarks/search_recall.py FOLDER --language zh

FOLDER has documents.LANGUAGE.jsonl (`id`, `text`) and questions.LANGUAGE.jsonl (`question`, `answer`, `document`).
The ranking's constants were chosen on every other question, from the first on; the rest are reported as held out.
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
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="ask every Nth question; keep N odd")
    parser.add_argument("--threads", type=int, default=usable_cores())
    return parser.parse_args()


def read(arguments, kind):
    with (arguments.folder / f"{kind}.{arguments.language}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def found_within(library, question, options):
    """Whether the answer is in the first hit, and in the first five."""
    hits = library.search(Query(text=question["question"], num_hits=5, **options)).hits
    right = [hit.document_id == question["document"] and question["answer"] in hit.text for hit in hits]
    return any(right[:1]), any(right)


def main():
    arguments = parse_arguments()
    settings = RetrievalSettings(embedder=EMBEDDERS[arguments.language], reranker=RERANKERS[arguments.language])
    questions = read(arguments, "questions")[:: arguments.every]
    with (
        closing(ModelHost(Settings(models=(), threads=arguments.threads))) as host,
        closing(Library.open(settings, None, host.add)) as library,
    ):
        library.put([Document(each["id"], each["text"]) for each in read(arguments, "documents")])
        print(f"{settings.embedder}, {library.totals().chunks} chunks, {len(questions)} questions\n")
        print("| Search | Recall@1 | Recall@5 | Held out, @1 | Held out, @5 |\n|---|---|---|---|---|")
        for name in arguments.searches:
            found = np.array([found_within(library, question, SEARCHES[name]) for question in questions])
            figures = [*found.mean(0), *found[1::2].mean(0)]
            print(f"| {name} | " + " | ".join(f"{figure:.3f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
