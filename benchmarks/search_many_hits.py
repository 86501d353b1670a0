"""CPU time of a search for 1,000 hits that are narrowed to `chunk_size` tokens.

    python benchmarks/search_many_hits.py XQUAD_FOLDER

The store holds copies of XQuAD's English articles. Each round is printed as it ends.
"""

import argparse
import json
import time
from pathlib import Path

from tokenmill import DocumentStore

QUERY = "Which river flows through the city?"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--articles", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lines = (arguments.folder / "documents.en.jsonl").read_text(encoding="utf-8").splitlines()[: arguments.articles]
    with DocumentStore(None) as store:
        for copy in range(5):
            for article in map(json.loads, lines):
                store.add(f"{article['id']}-{copy}", article["text"])
        store.search(QUERY)
        for number in range(1, arguments.rounds + 1):
            for chunk_size in (None, 32, 1):
                started = time.process_time()
                hits = store.search(QUERY, num_hits=1000, chunk_size=chunk_size)
                seconds = time.process_time() - started
                print(f"round {number}, chunk_size {chunk_size}: {len(hits)} hits, {seconds:.2f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
