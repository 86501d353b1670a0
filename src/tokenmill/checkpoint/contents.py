"""Every file format is read into a Checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenmill.types.tensor import Quantization, StoredTensor


@dataclass(frozen=True)
class Checkpoint:
    name: str  # The model is served under this name by default.
    convention: Literal["hf", "gguf"]  # The keys and tensors are named by this convention.
    architecture: str  # This is config.json's model_type, or GGUF's general.architecture.
    # This is config.json as it is, or GGUF's metadata with its full keys.
    config: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, StoredTensor] = field(repr=False)
    # These are the tensors as their files have them, before the parts of a quantised matrix are joined.
    file_tensors: Mapping[str, StoredTensor] = field(default_factory=dict, repr=False, kw_only=True)
    # This is the model's folder or GGUF file. What it needs for images is looked for there, once it is needed.
    path: Path | None = field(default=None, repr=False, compare=False, kw_only=True)
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    # The keys of these two are the files' usual names in a model's folder.
    tokenizer_files: Mapping[str, Path] = field(default_factory=dict)
    sentence_files: Mapping[str, Path] = field(default_factory=dict)  # These are sentence-transformers' files.
    # This is Inferflow's file, if that named the model's files and describes the network too.
    specification: Path | None = None
    # These tokens, such as eos_token, overrule every file.
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    quantization: Quantization | None = None  # GGUF files have none, since each of their tensors names its own type.
    unsupported_quantization: str | None = None  # This says why the quantised weights cannot be read. See support.py.
    # A checkpoint that was opened without its weights may have one of these two.
    weights_on_hub: bool = False  # The weights are yet to be downloaded.
    missing_weights: str | None = None  # This says why they can be had neither here nor from the hub.

    @property
    def has_weights(self) -> bool:
        return not self.weights_on_hub and self.missing_weights is None
