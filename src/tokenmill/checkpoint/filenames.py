"""Picks the files that make up a model. It works on names alone, so it serves a folder and a hub listing alike."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tokenmill.checkpoint.files import file_inside, read_json
from tokenmill.checkpoint.gguf import model_stem, split_files
from tokenmill.errors import ModelError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX_SUFFIX = "index.json"
PROCESSOR_SETTINGS = ("preprocessor_config.json", "processor_config.json")  # The second overrules the first.
SENTENCE_MODULES = "modules.json"
SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")

# Both are in order of preference.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
# These words in a GGUF file's name say nothing of which model it is.
_TYPE_WORDS = re.compile(r"(?<![a-z0-9])(mmproj|model|ud|b?fp?(16|32)|mxfp4\w*|[it]?q\d\w*)(?![a-z0-9])|[\W_]")

TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def weights_file(names: Collection[str]) -> str | None:
    """Picks the file that holds the weights, or the index that lists their files."""
    for name in _WEIGHTS:
        if name in names:
            return name
    others = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return others[0] if len(others) == 1 and not re.search(r"-\d+-of-\d+", others[0]) else None


def read_weight_map(index: Path) -> dict[str, Path]:
    """Reads from an index which file holds each tensor."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map. Download it again.")
    return {tensor: file_inside(index.parent, shard, index) for tensor, shard in weight_map.items()}


def vocabulary_files(names: Collection[str]) -> list[str]:
    """Picks the files of the best form of the vocabulary. The list is empty if there is no tokenizer."""
    forms = [
        ["tokenizer.json"],
        ["vocab.json", "merges.txt"],
        *([name, "vocab.json"] for name in SENTENCEPIECE_FILES),
        *([name] for name in SENTENCEPIECE_FILES),
        ["vocab.txt"],
    ]
    return next((form for form in forms if all(name in names for name in form)), [])


def tokenizer_files(names: Collection[str]) -> list[str]:
    return [name for name in TOKENIZER_SETTINGS if name in names] + vocabulary_files(names)


def sentence_files(names: Collection[str]) -> list[str]:
    """Picks what sentence-transformers adds to a model, which is its list of modules and their files."""
    if SENTENCE_MODULES not in names:
        return []
    configs = sorted(name for name in names if re.fullmatch(r"[^/]*(Pooling|Dense)/config\.json", name))
    forms = (dense_weights(name.partition("/")[0]) for name in configs if name.endswith(f"Dense/{CONFIG}"))
    weights = (next((name for name in each if name in names), None) for each in forms)
    return [SENTENCE_MODULES, *(name for name in SENTENCE_SETTINGS if name in names), *configs, *filter(None, weights)]


def dense_weights(folder: str) -> list[str]:
    """Gives the names that the weights of a Dense module may have, in order of preference."""
    return [f"{folder}/{name}" for name in _WEIGHTS if not name.endswith(INDEX_SUFFIX)]


def gguf_models(names: Collection[str], quantisation: str | None = None) -> dict[str, list[str]]:
    """Lists the files of each GGUF model by its stem. Vision projectors, which often lie beside one, are left out."""
    models = {
        model_stem(PurePosixPath(name).name): name
        for name in sorted(names)
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower()
    }
    if quantisation:
        # Q6_K must not find Q6_K_L, nor F16 find BF16.
        word = re.compile(rf"(?<![a-z0-9]){re.escape(quantisation)}(?!\w)", re.IGNORECASE)
        whole = {stem: name for stem, name in models.items() if quantisation in (stem, name)}
        models = whole or {stem: name for stem, name in models.items() if word.search(stem)}
    return {stem: [str(path) for path in split_files(Path(name))] for stem, name in models.items()}


def mmproj_file(names: Collection[str], model: str, *, is_one_model: bool = False) -> str | None:
    """Picks the vision tower for a GGUF model. One with 16 bits is preferred, and then one with 8.

    A tower of another model could load and give wrong answers. So it must bear the model's name, unless all the GGUF
    files are one model's, which is taken for granted with `is_one_model`.
    """
    towers = [name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower()]
    own = [name for name in towers if _bare_name(name) == _bare_name(model)]
    if not own and is_one_model:
        own = towers
    elif not own and all(_bare_name(files[0]) == _bare_name(model) for files in gguf_models(names).values()):
        own = [name for name in towers if _bare_name(name) in _bare_name(model)]
    return min(own, key=lambda name: ("f16" not in name.lower(), "q8" not in name.lower(), name), default=None)


def _bare_name(file_name: str) -> str:
    return _TYPE_WORDS.sub("", model_stem(PurePosixPath(file_name).name).lower())
