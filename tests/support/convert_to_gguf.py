"""Runs llama.cpp's own converter on tiny models. It is a script, because the converter needs its own `gguf` package.

    python convert_to_gguf.py LLAMA_CPP_SOURCE FOLDER...

Each folder gets a `converted/model.gguf`, or a `converted/error.txt`. One with an image processor also gets
`converted/mmproj-model.gguf`.
"""

import json
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path


def convert(folder, target):
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    # The converter expects a config as its publisher wrote it, and transformers would bring it up to date.
    ModelBase.load_hparams = staticmethod(lambda *_, **__: json.loads((folder / "config.json").read_text()))
    converter = get_model_class(get_model_architecture(ModelBase.load_hparams(), ModelType.TEXT))
    model = converter(folder, gguf.LlamaFileType.ALL_F32, target, sentence_transformers_dense_modules=True)
    # The tiny models have no tokenizer. Of what goes with one, only BERT's number of token types matters here.
    inner = getattr(model, "impl", model)
    inner.set_vocab = lambda: inner.gguf_writer.add_token_type_count(inner.hparams.get("type_vocab_size", 0))
    model.write()
    if (folder / "preprocessor_config.json").exists():
        converter = get_model_class(get_model_architecture(ModelBase.load_hparams(), ModelType.MMPROJ), mmproj=True)
        converter(folder, gguf.LlamaFileType.ALL_F32, target.with_name("mmproj-model.gguf")).write()


@contextmanager
def some_tokenizer(folder):
    """For nomic the converter reads the tokenizer's type, and for Gemma its size, even if it writes no vocabulary."""
    path, config = folder / "tokenizer.json", json.loads((folder / "config.json").read_text())
    if is_needed := config["model_type"] in ("nomic_bert", "gemma3_text", "gemma4_text") and not path.exists():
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
