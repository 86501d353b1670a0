"""Opens the files that an Inferflow model specification names. Its `network_structure` is not read here."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.checkpoint import filenames
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import parse_json, read_json, read_text
from tokenmill.checkpoint.folder import architecture_of, file_names, read_weights, sentence_files, with_tensors
from tokenmill.checkpoint.gguf import open_gguf
from tokenmill.checkpoint.llama2c import open_llama2c
from tokenmill.errors import ModelError
from tokenmill.spec.inferflow import without_comments
from tokenmill.types.tensor import StoredTensor

_FORMATS = ("safetensors", "pickle", "gguf", "llama2.c")
_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_TEXT_FIELDS = ("config_file", "model_file_format", "tokenizer_file", "generation_config", *_TOKENS)
_UNSUPPORTED_FIELDS = ("token_remap_file", "output_vocab_size")


def read_specification(path: Path) -> dict[str, Any]:
    """Reads the whole document, and checks the fields that name files."""
    specification = parse_json(without_comments(read_text(path)), path)
    faults = [f"{key} must be a string" for key in _TEXT_FIELDS if not isinstance(specification.get(key, ""), str)]
    for key in ("model_files", "tokenizer_files"):
        names = specification.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            faults.append(f"{key} must be a list of file names")
    if not specification.get("model_files"):
        faults.append("model_files must name at least one file")
    stored = str(specification.get("model_file_format", "")).lower()
    if stored not in _FORMATS:
        faults.append(f"model_file_format is {stored!r}, but must be one of {', '.join(_FORMATS)}")
    elif stored in ("safetensors", "pickle") and not specification.get("config_file"):
        faults.append("config_file must name the model's config.json")
    faults += [f"{key} is not supported" for key in _UNSUPPORTED_FIELDS if specification.get(key)]
    if faults:
        raise ModelError(f"{path} is not a usable Inferflow model specification: {'; '.join(faults)}.")
    return specification


def open_specification(path: Path, *, weights: bool, model_dir: Path | None) -> Checkpoint:
    specification = read_specification(path)
    folder = (model_dir or path.parent).expanduser().absolute()

    def located(*names: str) -> list[Path]:
        return [folder / name.replace("\\", "/") for name in names if name]

    model_files = located(*specification["model_files"]) or [folder]
    tokenizer_files = located(*specification.get("tokenizer_files") or [specification.get("tokenizer_file", "")])
    match specification["model_file_format"].lower():
        case "gguf":
            checkpoint = open_gguf(model_files[0])
        case "llama2.c":
            checkpoint = open_llama2c(model_files[0], *tokenizer_files[:1])
        case _:
            config = read_json(*located(specification["config_file"]))
            checkpoint = Checkpoint(folder.name, "hf", architecture_of(config), config, {})
            checkpoint = with_tensors(checkpoint, lambda: _tensors(model_files), required=weights)
            checkpoint = replace(
                checkpoint,
                tokenizer_files=_by_usual_names(folder, tokenizer_files),
                sentence_files=sentence_files(folder),
            )
    generation_config = located(specification.get("generation_config", ""))
    return replace(
        checkpoint,
        specification=path if "network_structure" in specification else None,
        generation_config=read_json(*generation_config) if generation_config else {},
        named_tokens={name: specification[name] for name in _TOKENS if specification.get(name)},
    )


def _tensors(files: list[Path]) -> dict[str, StoredTensor]:
    if files[0].name.endswith(filenames.INDEX_SUFFIX):
        files = files[:1]
    return {name: tensor for file in files for name, tensor in read_weights(file).items()}


def _by_usual_names(folder: Path, named: list[Path]) -> dict[str, Path]:
    """Collects the named files, and any merges, settings or chat template beside them, which Inferflow ignores."""
    folder = named[0].parent if named else folder
    beside = file_names(folder)
    if not named:
        return {name: folder / name for name in filenames.tokenizer_files(beside)}
    vocabulary = _usual_name(named[0])
    usable = {name for name in beside if name in filenames.TOKENIZER_SETTINGS} | {vocabulary}
    if vocabulary == "vocab.json":
        usable |= beside & {"merges.txt", *filenames.SENTENCEPIECE_FILES}
        if not filenames.vocabulary_files(usable):
            raise ModelError(f"{named[0]} needs the model's merges.txt or SentencePiece file beside it. Download that.")
    files = {name: folder / name for name in filenames.tokenizer_files(usable)}
    return files | dict(zip((vocabulary, "special_tokens_map.json"), named, strict=False))


def _usual_name(vocabulary: Path) -> str:
    if vocabulary.suffix != ".json":
        return "vocab.txt" if vocabulary.suffix == ".txt" else "tokenizer.model"
    is_whole = vocabulary.name == "tokenizer.json" or isinstance(read_json(vocabulary).get("model"), dict)
    return "tokenizer.json" if is_whole else "vocab.json"
