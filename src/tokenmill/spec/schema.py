"""Everything the forward function needs to know about one model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """The `[blocks]` of a family's file. Every number must be positive."""

    vocab_size: int
    width: int
    layers: int
    trained_context: int
    tied_head: bool  # the output head is the token embedding

    norm: Literal["rms", "layer"]
    norm_epsilon: float
    norm_bias: bool = False

    heads: int
    kv_heads: int | None = None  # None: as many as heads
    head_dim: int | None = None  # None: width / heads
    fused_attention: bool = False  # one tensor holds all query rows, then all key rows, then all value rows
    attention_bias: bool = False
    attention_output_bias: bool = False

    inner_width: int | None = None  # None: 4 × width
    activation: Activation
    gated: bool  # down(activation(gate x) × up x), as opposed to down(activation(up x))
    feed_forward_bias: bool = False

    positions: Literal["rotary", "learned"]
    rope_pairs: Literal["halves", "adjacent"] = "halves"  # dimension i turns with i + half, or with its neighbour
    rope_dim: int | None = None  # None: the whole head
    rope_theta: float = 10000.0
    rope_rule: Literal["default", "linear", "llama3"] = "default"
    rope_factor: float = 1.0
    rope_low_frequency_factor: float = 1.0
    rope_high_frequency_factor: float = 4.0
    rope_original_context: int = 8192
    rope_stored_factors: bool = False  # a tensor holds a divisor per frequency


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    roles: Mapping[str, str]  # role -> name without ".weight" or ".bias"; may hold {layer}
    prefixes: tuple[str, ...] = ("",)  # any of these may stand before a name
    transposed: tuple[str, ...] = ()  # roles stored as [inputs, outputs]
    ignored: tuple[str, ...] = ()  # patterns of stored tensors that have no effect on the result


@dataclass(frozen=True)
class ModelSpec:
    family: str
    blocks: Blocks
    tensors: TensorNames

    @property
    def kv_heads(self) -> int:
        return self.blocks.kv_heads or self.blocks.heads

    @property
    def head_dim(self) -> int:
        return self.blocks.head_dim or self.blocks.width // self.blocks.heads

    @property
    def inner_width(self) -> int:
        return self.blocks.inner_width or 4 * self.blocks.width

    @property
    def rope_dim(self) -> int:
        return self.blocks.rope_dim or self.head_dim
