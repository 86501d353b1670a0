"""The real models with an encoder that tests run."""

import json
from pathlib import Path

from tokenmill.checkpoint import open_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BERT = "google-bert/bert-base-multilingual-cased"
FLAN = "google/flan-t5-small"
BART = "facebook/bart-large-cnn"


def variant_of(source, folder, files):
    """A folder of links to a hub model's files, in which `files` gives some new JSON, or None to leave one out."""
    original = Path(open_checkpoint(source).tokenizer_files["tokenizer.json"]).parent
    names = {path.relative_to(original).as_posix() for path in original.rglob("*") if path.is_file()}
    for name in names | files.keys():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name not in files:
            (folder / name).symlink_to(original / name)
        elif files[name] is not None:
            (folder / name).write_text(json.dumps(files[name]))
    return folder
