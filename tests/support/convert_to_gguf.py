"""Runs llama.cpp's own converter on tiny models. It is a script, because the converter needs its own `gguf` package.

    python convert_to_gguf.py LLAMA_CPP_SOURCE FOLDER...

Each folder gets a `converted/model.gguf`, or a `converted/error.txt`.
"""

import sys
import traceback
from pathlib import Path


def convert(folder, target):
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    config = ModelBase.load_hparams(folder, False)
    model_class = get_model_class(get_model_architecture(config, ModelType.TEXT))
    model = model_class(folder, gguf.LlamaFileType.ALL_F32, target, sentence_transformers_dense_modules=True)
    model.set_vocab = lambda: None  # The tiny models have no tokenizer.
    model.write()


def main(source, *folders):
    sys.path[:1] = [source, f"{source}/gguf-py"]
    for folder in map(Path, folders):
        (folder / "converted").mkdir(exist_ok=True)
        try:
            convert(folder, folder / "converted" / "model.gguf")
        except Exception:
            (folder / "converted" / "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
