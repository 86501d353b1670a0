"""Runs llama.cpp's own converter on tiny models. It is a script, because the converter needs its own `gguf` package.

    python convert_to_gguf.py LLAMA_CPP_SOURCE FOLDER...

Each folder gets a `converted/model.gguf`, or a `converted/error.txt`.
"""

import json
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path


def convert(folder, target):
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    config = ModelBase.load_hparams(folder, False)
    model_class = get_model_class(get_model_architecture(config, ModelType.TEXT))
    model = model_class(folder, gguf.LlamaFileType.ALL_F32, target, sentence_transformers_dense_modules=True)
    model.set_vocab = lambda: None  # The tiny models have no tokenizer.
    model.write()


@contextmanager
def some_tokenizer(folder):
    """For nomic the converter reads the tokenizer's type, and for Gemma 3 its size, even if it writes no vocabulary."""
    path, config = folder / "tokenizer.json", json.loads((folder / "config.json").read_text())
    if is_needed := config["model_type"] in ("nomic_bert", "gemma3_text") and not path.exists():
        model = {"type": "WordPiece", "vocab": list(range(config["vocab_size"]))}
        path.write_text(json.dumps({"model": model, "added_tokens": []}))
    try:
        yield
    finally:
        if is_needed:
            path.unlink()


def main(source, *folders):
    sys.path[:1] = [source, f"{source}/gguf-py"]
    for folder in map(Path, folders):
        (folder / "converted").mkdir(exist_ok=True)
        try:
            with some_tokenizer(folder):
                convert(folder, folder / "converted" / "model.gguf")
        except Exception:
            (folder / "converted" / "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
