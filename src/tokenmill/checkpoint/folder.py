"""A folder in the Hugging Face layout: config.json, weights in one file or in shards, and a tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.checkpoint import layout
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import ModelFile, damaged, read_json
from tokenmill.checkpoint.safetensors import read_safetensors
from tokenmill.errors import ModelError
from tokenmill.types.tensor import StoredTensor


def file_names(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir()}
    except OSError as error:
        raise ModelError(f"Cannot read the folder {folder}: {error}. Check its name and permissions.") from None


def sentence_files(folder: Path) -> dict[str, Path]:
    names = {
        path.relative_to(folder).as_posix() for pattern in ("*.json", "*/config.json") for path in folder.glob(pattern)
    }
    return {name: folder / name for name in layout.sentence_files(names)}


def open_folder(folder: Path, *, weights: bool, weights_file: str | None = None) -> Checkpoint:
    names = file_names(folder)
    if layout.CONFIG not in names:
        raise ModelError(f"{folder} has no {layout.CONFIG}. Name the folder that holds the model, or a GGUF file.")
    config = read_json(folder / layout.CONFIG)
    architecture = config.get("model_type")
    if not isinstance(architecture, str):
        raise ModelError(f'{folder / layout.CONFIG} names no model_type. Add one, such as "model_type": "llama".')
    tensors: Mapping[str, StoredTensor] = {}
    if weights:
        refuse_foreign_quantisation(config, folder)
        weights_file = weights_file or layout.weights_file(names)
        if weights_file is None:
            raise ModelError(
                f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin, "
                "or their shards with the index file that lists them."
            )
        tensors = read_weights(folder / weights_file)
    return Checkpoint(
        name=folder.absolute().name if folder.name not in ("", "..") else folder.resolve().name,
        convention="hf",
        architecture=architecture,
        config=config,
        tensors=tensors,
        generation_config=read_json(folder / layout.GENERATION_CONFIG) if layout.GENERATION_CONFIG in names else {},
        tokenizer_files={name: folder / name for name in layout.tokenizer_files(names)},
        sentence_files=sentence_files(folder),
    )


def refuse_foreign_quantisation(config: Mapping[str, Any], place: object) -> None:
    """GPTQ, AWQ and their like keep packed integers in tensors that look ordinary."""
    if settings := config.get("quantization_config"):
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        raise ModelError(
            f"{place} is quantised with {method or 'an unnamed method'}, which is not supported. "
            "Use the original model with --weights, or a GGUF file."
        )


def read_weights(path: Path) -> Mapping[str, StoredTensor]:
    """The tensors of one file, or of all the shards that an index lists."""
    if not path.name.endswith(layout.INDEX_SUFFIX):
        return _read_shard(path)
    weight_map = layout.read_weight_map(path)
    shards = {shard: _read_shard(shard) for shard in sorted(set(weight_map.values()))}
    for name, shard in weight_map.items():
        if name not in shards[shard]:
            raise damaged(shard, f"it lacks tensor {name!r}, which {path.name} places there")
    return {name: shards[shard][name] for name, shard in weight_map.items()}


def _read_shard(path: Path) -> Mapping[str, StoredTensor]:
    file = ModelFile(path)
    if path.suffix == ".safetensors" or file.read(8, 1) == b"{":
        tensors = read_safetensors(file)
    else:
        from tokenmill.checkpoint.pytorch import read_pytorch  # zipfile is slow to import

        tensors = read_pytorch(file)
    if not tensors:
        raise ModelError(f"{path} holds no tensors at its top level. Save the model's own state dict in it.")
    return tensors
