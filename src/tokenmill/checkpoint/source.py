"""Finds the model that the user named, and chooses the reader for its format."""

import os
import re
from dataclasses import replace
from pathlib import Path

from tokenmill.checkpoint import filenames, gguf
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import ModelFile
from tokenmill.checkpoint.folder import file_names, open_folder
from tokenmill.checkpoint.hub import HubModel
from tokenmill.checkpoint.inferflow import open_specification
from tokenmill.checkpoint.llama2c import is_llama2c, open_llama2c
from tokenmill.checkpoint.quantized import join_quantized_tensors
from tokenmill.errors import ModelError

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", filenames.INDEX_SUFFIX)


def open_checkpoint(source: str, *, weights: bool = True, model_dir: Path | None = None) -> Checkpoint:
    """Opens a folder, a file, OWNER/NAME on Hugging Face, or OWNER/NAME:TYPE for one of its GGUF files.

    With `weights=False` no weights are downloaded, and a folder need not hold any. The tensors are still described
    wherever their headers can be read. `model_dir` is where the files named by an Inferflow specification lie, if not
    beside it.
    """
    checkpoint = _open_source(source, weights, model_dir)
    return join_quantized_tensors(replace(checkpoint, file_tensors=checkpoint.tensors))


def hub_model(source: str) -> HubModel | None:
    """Gives the model on Hugging Face that a source stands for, or None if it is a path or no name at all."""
    name = _HUB_NAME.fullmatch(source)
    if not name or os.path.exists(source):  # noqa: PTH110 - Path.exists raises for overlong and unreadable names
        return None
    return HubModel(repository=name[1], quantisation=name[2])


def _open_source(source: str, weights: bool, model_dir: Path | None) -> Checkpoint:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if source and os.path.exists(path):  # noqa: PTH110 - Path.exists raises for overlong and unreadable names
        return _open_path(path, weights, model_dir)
    if model := hub_model(source):
        found = model.cached() or (None if _is_meant_as_path(source) else model.fetch(weights=weights))
        if found:
            return replace(found, name=source)
    raise ModelError(
        f"There is no file or folder {source!r}. Check the path, or name a model on Hugging Face as OWNER/NAME, "
        "such as HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def _is_meant_as_path(source: str) -> bool:
    """`models/lama` has the form of a hub name too, but must not fetch a stranger's model."""
    if ":" in source:
        return False
    return source.endswith((".gguf", ".json", *_WEIGHT_SUFFIXES)) or os.path.isdir(Path(source).parent)  # noqa: PTH112


def _open_path(path: Path, weights: bool, model_dir: Path | None) -> Checkpoint:
    if path.is_dir():
        return _open_directory(path, weights)
    file = ModelFile(path)
    if path.suffix.lower() == ".gguf" or file.starts_with(gguf.MAGIC):
        return gguf.open_gguf(path)
    if path.name == filenames.CONFIG:
        return open_folder(path.parent, weights=weights)
    if path.suffix == ".json" and not path.name.endswith(filenames.INDEX_SUFFIX):
        return open_specification(path, weights=weights, model_dir=model_dir)
    if is_llama2c(file):
        return open_llama2c(path)
    if path.name.endswith(_WEIGHT_SUFFIXES):
        return open_folder(path.parent, weights=weights, weights_file=path.name)
    raise ModelError(f"{path} is not a model file. Name a GGUF file or the folder that holds {filenames.CONFIG}.")


def _open_directory(folder: Path, weights: bool) -> Checkpoint:
    names = file_names(folder)
    models = filenames.gguf_models(names) if filenames.weights_file(names) is None else {}
    if len(models) > 1:
        raise ModelError(f"{folder} holds several GGUF models: {', '.join(models)}. Name the file of one.")
    if models:
        return gguf.open_gguf(folder / next(iter(models.values()))[0])
    return open_folder(folder, weights=weights)
