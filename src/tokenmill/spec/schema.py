"""Everything the forward function needs to know about one model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NewType

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Network = Literal["decoder", "encoder", "encoder_decoder"]
# Of an encoder-only network. It gives hidden states for every token; or, for the batch's output rows, the logits of
# the vocabulary or of the labels. A classifier expects each sequence's first row.
Head = Literal["none", "masked_lm", "classifier"]

Count = NewType("Count", int)  # may be 0, unlike the other numbers
Layers = frozenset[int]

# Formulas for the blocks that follow from others unless a spec says otherwise.
DERIVED = {
    "embedding_width": "width",
    "encoder_layers": "layers",
    "kv_heads": "heads",
    "head_dim": "width // heads",
    "attention_scale": "head_dim ** -0.5",
    "inner_width": "4 * width",
    "encoder_inner_width": "inner_width",
    "expert_width": "inner_width",
    "rope_dim": "head_dim",
    "rope_original_context": "trained_context",
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The `[blocks]` of a spec file. docs/reference/spec-files.md describes each."""

    network: Network = "decoder"
    vocab_size: int
    width: int
    layers: int
    encoder_layers: int
    trained_context: int
    start_token: Count = Count(0)  # the first input of an encoder-decoder model's decoder

    embedding_width: int  # if it is not the width, a projection follows the embedding and another precedes the head
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    token_types: Count = Count(0)

    norm: Literal["rms", "layer"]
    norm_epsilon: float
    norm_bias: bool = False
    norm_gain_base: Count = Count(0)  # added to every stored gain
    norm_placement: Literal["before", "after", "around"] = "before"  # a branch; "after" follows the residual sum
    output_norm: bool = True
    branches: Literal["serial", "parallel", "parallel_one_norm"] = "serial"  # attention and feed-forward
    attention_output_scale: float = 1.0
    feed_forward_output_scale: float = 1.0

    heads: int
    kv_heads: int
    head_dim: int
    # One tensor for query, key and value: all rows of each in turn, or in turn for each KV head.
    fused_attention: Literal["no", "stacked", "grouped"] = "no"
    attention_bias: bool = False
    attention_output_bias: bool = False
    attention_scale: float
    attention_soft_cap: float | None = None
    query_key_norm: bool = False
    window: int | None = None
    unwindowed_layers: Layers = frozenset()

    inner_width: int
    encoder_inner_width: int
    activation: Activation
    gated: bool  # down(activation(gate x) × up x), as opposed to down(activation(up x))
    fused_gate: bool = False  # one tensor holds the gate's rows, then up's
    feed_forward_bias: bool = False

    experts: Count = Count(0)
    experts_per_token: Count = Count(0)
    expert_width: int
    renormalize_experts: bool = True
    stacked_experts: bool = False  # one tensor of three axes per role and layer
    shared_expert_width: Count = Count(0)
    dense_layers: Layers = frozenset()

    positions: Literal["rotary", "learned", "sinusoidal", "sinusoidal_even", "alibi", "relative", "none"]
    position_offset: Count = Count(0)
    relative_buckets: int = 32
    relative_max_distance: int = 128
    unrotated_layers: Layers = frozenset()
    rope_pairs: Literal["halves", "adjacent"] = "halves"  # dimension i turns with i + half, or with its neighbour
    rope_dim: int
    rope_theta: float = 10000.0
    rope_window_theta: float | None = None  # layers with a window use this base, and no rule
    rope_rule: Literal["default", "linear", "llama3", "yarn", "longrope"] = "default"
    rope_factor: float | None = None  # None: trained context / original context
    rope_original_context: int
    rope_magnitude: float | None = None  # None: what the rule implies
    rope_low_frequency_factor: float = 1.0
    rope_high_frequency_factor: float = 4.0
    rope_beta_fast: float = 32.0
    rope_beta_slow: float = 1.0
    rope_short_factors: tuple[float, ...] = ()
    rope_long_factors: tuple[float, ...] = ()
    rope_stored_factors: bool = False  # tensors hold a divisor per frequency

    head: Head = "none"
    labels: int = 1
    tied_head: bool  # the output head is the token embedding
    head_bias: bool = False
    normalize_head: bool = False  # each row to length 1
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None


_BRANCH_ROLES = ("query", "key", "value", "attention_output", "attention_norm")
_FEED_FORWARD_ROLES = ("gate", "up", "down")
ROLES = (
    *("token_embedding", "position_embedding", "token_type_embedding", "embedding_norm", "project_in", "project_out"),
    *("relative_positions", "rope_factors", "rope_short_factors", "rope_long_factors"),
    *_BRANCH_ROLES,
    *("query_key_value", "query_norm", "key_norm", "attention_output_norm"),
    *(f"cross_{role}" for role in _BRANCH_ROLES),
    *("feed_forward_norm", "feed_forward_output_norm", "gate_up", "router"),
    *(f"{kind}{role}" for kind in ("", "expert_", "shared_") for role in _FEED_FORWARD_ROLES),
    *("output_norm", "head_transform", "head_norm", "head", "pooler", "classifier"),
)


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    # A role has its possible names, less ".weight" or ".bias"; "role.weight" and "role.bias" have whole names.
    # "encoder_role" comes first in an encoder. A name may hold {layer}, {expert} and {stack}.
    roles: Mapping[str, tuple[str, ...]]
    prefixes: tuple[str, ...] = ("",)  # any of these may stand before a name
    transposed: tuple[str, ...] = ()  # roles stored as [inputs, outputs]
    ignored: tuple[str, ...] = ()  # patterns of stored tensors that have no effect on the result


@dataclass(frozen=True)
class ModelSpec:
    family: str
    config: ModelConfig
    tensors: TensorNames

    @property
    def kv_heads(self) -> int:
        return self.config.kv_heads

    @property
    def head_dim(self) -> int:
        return self.config.head_dim

    @property
    def inner_width(self) -> int:
        """Of the widest activation that one token has inside a feed-forward branch."""
        config = self.config
        return max(config.inner_width, config.encoder_inner_width, config.experts_per_token * config.expert_width)
