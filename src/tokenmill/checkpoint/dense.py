"""Reads sentence-transformers' Dense modules, which are linear layers that follow the pooling."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint import filenames
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import damaged, read_json
from tokenmill.checkpoint.folder import read_weights
from tokenmill.errors import ModelError
from tokenmill.quant import STORED_TYPES, dequantize
from tokenmill.types.tensor import StoredTensor

_TANH, _IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
_ONLY = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding", "use_residual": False}
_GGUF_TENSORS = ("dense_2.weight", "dense_3.weight")


@dataclass(frozen=True, eq=False)
class Dense:
    matrix: NDArray[np.float32]  # [outputs, inputs]
    bias: NDArray[np.float32] | None = None
    has_tanh: bool = False


def read_dense(checkpoint: Checkpoint, folder: str) -> Dense:
    files, config_name = checkpoint.sentence_files, f"{folder}/{filenames.CONFIG}"
    weights = next((files[name] for name in filenames.dense_weights(folder) if name in files), None)
    if config_name not in files or weights is None:
        raise ModelError(f"{checkpoint.name} lacks files of {folder}, which its modules.json names. Download it again.")
    config = read_json(files[config_name])
    activation = config.get("activation_function", _TANH)
    refused = [key for key, value in _ONLY.items() if config.get(key) not in (None, value)]
    if refused := refused if activation in (_TANH, _IDENTITY) else ["activation_function"]:
        raise ModelError(
            f"{files[config_name]} has {refused[0]} = {config[refused[0]]!r:.80}, which is not supported. "
            "A Dense module must be a linear layer on the pooled vector, with Tanh or Identity as its activation."
        )
    outputs = config.get("out_features")
    shapes = {"linear.weight": (outputs, config.get("in_features"))}
    tensors = read_weights(weights)
    if _shapes(tensors) != shapes | ({"linear.bias": (outputs,)} if config.get("bias", True) else {}):
        raise damaged(weights, f"its tensors are not those that {config_name} describes")
    bias = _values(tensors["linear.bias"], weights) if "linear.bias" in tensors else None
    return Dense(_values(tensors["linear.weight"], weights), bias, has_tanh=activation == _TANH)


def read_gguf_dense(checkpoint: Checkpoint) -> tuple[Dense, ...]:
    """The converter keeps only EmbeddingGemma's, which have neither a bias nor an activation."""
    tensors = (checkpoint.tensors[name] for name in _GGUF_TENSORS if name in checkpoint.tensors)
    return tuple(Dense(_values(tensor, Path(checkpoint.name))) for tensor in tensors)


def _shapes(tensors: Mapping[str, StoredTensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _values(tensor: StoredTensor, path: Path) -> NDArray[np.float32]:
    if tensor.dtype not in STORED_TYPES or len(tensor.shape) > 2 or 0 in tensor.shape:
        raise damaged(path, f"a Dense module has a tensor of {tensor.dtype} with the shape {list(tensor.shape)}")
    rows = tensor.shape[0] if len(tensor.shape) == 2 else 1
    return dequantize(tensor.read_rows(0, rows), tensor.dtype).reshape(tensor.shape)
