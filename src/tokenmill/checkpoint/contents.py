"""Every file format is read into a Checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenmill.types.tensor import Quantization, StoredTensor


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the default served name
    convention: Literal["hf", "gguf"]  # whose key and tensor names are used
    architecture: str  # config.json's model_type, or general.architecture
    config: Mapping[str, Any] = field(repr=False)  # config.json as it is, or GGUF metadata with its full keys
    tensors: Mapping[str, StoredTensor] = field(repr=False)
    # These are the tensors as their files have them, before the parts of a quantised matrix are joined.
    file_tensors: Mapping[str, StoredTensor] = field(default_factory=dict, repr=False, kw_only=True)
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_files: Mapping[str, Path] = field(default_factory=dict)  # by their usual names in a model's folder
    sentence_files: Mapping[str, Path] = field(default_factory=dict)  # sentence-transformers', likewise
    specification: Path | None = None  # Inferflow's file, if it named the model's files and describes the network too
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # such as eos_token; they overrule every file
    quantization: Quantization | None = None  # GGUF files have none, since each of their tensors names its own type.
    unsupported_quantization: str | None = None  # why the quantised weights cannot be read; see support.py
    # A checkpoint that was opened without its weights may have one of these two.
    weights_on_hub: bool = False  # they are yet to be downloaded
    missing_weights: str | None = None  # why they can be had neither here nor from the hub

    @property
    def has_weights(self) -> bool:
        return not self.weights_on_hub and self.missing_weights is None
