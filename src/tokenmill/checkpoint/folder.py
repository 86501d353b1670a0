"""Opens a Hugging Face model's folder, which holds config.json, a tokenizer, and weights in one file or several."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from tokenmill.checkpoint import filenames
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import FileOpener, ModelFile, ReadableFile, damaged, read_json
from tokenmill.checkpoint.safetensors import read_safetensors
from tokenmill.errors import MissingFileError, ModelError
from tokenmill.types.tensor import StoredTensor


def file_names(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir()}
    except OSError as error:
        raise ModelError(f"Cannot read the folder {folder}: {error}. Check its name and permissions.") from None


def sentence_files(folder: Path) -> dict[str, Path]:
    patterns = ("*.json", "*/config.json", "*Dense/*")
    names = {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}
    return {name: folder / name for name in filenames.sentence_files(names)}


def open_folder(
    folder: Path, *, weights: bool, weights_file: str | None = None, open_file: FileOpener = ModelFile
) -> Checkpoint:
    names = file_names(folder)
    if filenames.CONFIG not in names:
        raise ModelError(f"{folder} has no {filenames.CONFIG}. Name the folder that holds the model, or a GGUF file.")
    config = read_json(folder / filenames.CONFIG)
    checkpoint = Checkpoint(
        name=folder.absolute().name if folder.name not in ("", "..") else folder.resolve().name,
        convention="hf",
        architecture=architecture_of(config),
        config=config,
        tensors={},
        path=folder,
        generation_config=read_json(folder / filenames.GENERATION_CONFIG)
        if filenames.GENERATION_CONFIG in names
        else {},
        tokenizer_files={name: folder / name for name in filenames.tokenizer_files(names)},
        sentence_files=sentence_files(folder),
    )

    def read_tensors() -> Mapping[str, StoredTensor]:
        if name := weights_file or filenames.weights_file(names):
            return read_weights(folder / name, open_file)
        raise MissingFileError(
            f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin, "
            "or their shards with the index file that lists them."
        )

    return with_tensors(checkpoint, read_tensors, required=weights)


def architecture_of(config: Mapping[str, object]) -> str:
    """Gives the model type, else the model's class (MiniCPM names only that), else an empty string."""
    match config:
        case {"model_type": str(name)} if name:
            return name
        case {"architectures": [str(name), *_]}:
            return name
    return ""


def with_tensors(
    checkpoint: Checkpoint, read: Callable[[], Mapping[str, StoredTensor]], *, required: bool
) -> Checkpoint:
    """Unless they are `required`, weights may be missing. Those that are there must be sound in any case."""
    try:
        return replace(checkpoint, tensors=read())
    except MissingFileError as error:
        if required:
            raise
        return replace(checkpoint, missing_weights=str(error))


def read_weights(path: Path, open_file: FileOpener = ModelFile) -> Mapping[str, StoredTensor]:
    """Describes the tensors of one file, or of all the shards that an index lists."""
    if not path.name.endswith(filenames.INDEX_SUFFIX):
        return _read_shard(open_file(path))
    weight_map = filenames.read_weight_map(path)
    shards = {shard: _read_shard(open_file(shard)) for shard in sorted(set(weight_map.values()))}
    for name, shard in weight_map.items():
        if name not in shards[shard]:
            raise damaged(shard, f"it lacks tensor {name!r}, which {path.name} places there")
    return {name: shards[shard][name] for name, shard in weight_map.items()}


def _read_shard(file: ReadableFile) -> Mapping[str, StoredTensor]:
    path = file.path
    if not isinstance(file, ModelFile) or path.suffix == ".safetensors" or file.read(8, 1) == b"{":
        tensors = read_safetensors(file)
    else:
        from tokenmill.checkpoint.pytorch import read_pytorch  # zipfile is slow to import.

        tensors = read_pytorch(file)
    if not tensors:
        raise ModelError(f"{path} holds no tensors at its top level. Save the model's own state dict in it.")
    return tensors
