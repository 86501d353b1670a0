"""Everything the forward function needs to know about one model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NewType

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "clamped_swiglu"]
# A mixer is the part of a layer that lets tokens see each other. Each has a file in model/mixers/.
RecurrentMixer = Literal["delta_net", "mamba2", "short_convolution"]
Network = Literal["decoder", "encoder", "encoder_decoder"]
# Of an encoder-only network. It gives hidden states for every token; or, for the batch's output rows, the logits of
# the vocabulary or of the labels. A classifier expects each sequence's first row, and the last two heads its last.
Head = Literal["none", "masked_lm", "classifier", "normed_classifier", "last_token_classifier", "next_token"]

Count = NewType("Count", int)  # may be 0, unlike the other numbers
Layers = frozenset[int]

# Formulas for the blocks that follow from others unless a spec says otherwise.
DERIVED = {
    "embedding_width": "width",
    "encoder_layers": "layers",
    "kv_heads": "heads",
    "head_dim": "width // heads",
    "unwindowed_kv_heads": "kv_heads",
    "unwindowed_head_dim": "head_dim",
    "latent_value_dim": "head_dim",
    "attention_scale": "head_dim ** -0.5",
    "inner_width": "4 * width",
    "encoder_inner_width": "inner_width",
    "shared_kv_inner_width": "inner_width",
    "expert_width": "inner_width",
    "recurrent_key_heads": "recurrent_heads",
    "recurrent_value_dim": "recurrent_key_dim",
    "rope_dim": "head_dim",
    "rope_window_dim": "rope_dim",
    "rope_original_context": "trained_context",
    "head_activation": "activation",
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The `[blocks]` of a spec file. docs/reference/spec-files.md describes each."""

    network: Network = "decoder"
    causal_encoder: bool = False  # The encoder's tokens see only earlier ones, as in the decoder that it was made from.
    vocab_size: int
    width: int
    layers: int
    extra_layers: Count = Count(0)  # The checkpoint has these after its layers, to predict further tokens.
    encoder_layers: int
    trained_context: int
    start_token: Count = Count(0)  # the first input of an encoder-decoder model's decoder

    embedding_width: int  # if it is not the width, a projection follows the embedding and another precedes the head
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    token_types: Count = Count(0)
    layer_embedding_width: Count = Count(0)  # Each layer ends with a branch that an embedding of its own gates.

    norm: Literal["rms", "layer"]
    norm_epsilon: float
    norm_bias: bool = False
    norm_gain_base: Count = Count(0)  # added to every stored gain
    norm_placement: Literal["before", "after", "around"] = "before"  # a branch; "after" follows the residual sum
    first_mixer_norm: bool = True  # ModernBERT has none, since its embedding has just been normalised.
    output_norm: bool = True
    branches: Literal["serial", "parallel", "parallel_one_norm"] = "serial"  # attention and feed-forward
    attention_output_scale: float = 1.0
    feed_forward_output_scale: float = 1.0
    layer_scales: bool = False  # A stored number multiplies each layer's result.
    layers_without_mixer: Layers = frozenset()
    layers_without_feed_forward: Layers = frozenset()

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
    unwindowed_kv_heads: int
    unwindowed_head_dim: int
    unwindowed_keys_are_values: bool = False  # Those layers have no value projection.
    value_norm: bool = False  # It has no gain.
    attention_gate: bool = False  # The query's tensor also has a gate for each head's result, after that head's rows.
    attention_sinks: bool = False
    # The last so many layers attend to the cache of the latest earlier layer that has the same window.
    shared_kv_layers: Count = Count(0)
    query_growth: float | None = None  # Queries grow by this times ln(1 + position // rope_original_context).

    latent_dim: Count = Count(0)  # With this, attention is latent. Each head's last rope_dim columns are rotated.
    query_latent_dim: Count = Count(0)
    latent_value_dim: int

    recurrent_mixer: RecurrentMixer = "delta_net"
    recurrent_layers: Layers = frozenset()  # These have that mixer in place of attention.
    recurrent_heads: int = 1
    recurrent_key_heads: int
    recurrent_key_dim: int = 128
    recurrent_value_dim: int
    recurrent_head_order: Literal["grouped", "tiled"] = "grouped"  # Heads 0, 1, 2, 3 use keys 0, 0, 1, 1 or 0, 1, 0, 1.
    stored_decay: Literal["logarithm", "negative"] = "logarithm"
    convolution_taps: int = 4
    convolution_bias: bool = False

    inner_width: int
    encoder_inner_width: int
    shared_kv_inner_width: int
    activation: Activation
    gated: bool  # down(activation(gate x) × up x), as opposed to down(activation(up x))
    fused_gate: bool = False  # one tensor holds the gate's rows, then up's
    feed_forward_bias: bool = False

    experts: Count = Count(0)
    experts_per_token: Count = Count(0)
    expert_width: int
    renormalize_experts: bool = True
    router: Literal["softmax", "sigmoid"] = "softmax"
    router_bias: bool = False
    selection_bias: bool = False  # It decides which experts are chosen, but not their weights.
    expert_groups: int = 1
    expert_groups_per_token: int = 1
    expert_scale: float = 1.0
    expert_bias: bool = False
    # A dense MLP runs beside the experts, each with its own norms, and the router has a norm and a scale per expert.
    experts_beside_dense: bool = False
    stacked_experts: bool = False  # one tensor of three axes per role and layer
    fused_expert_rows: Literal["halves", "alternating"] = "halves"  # This matters if one tensor holds gate and up.
    transposed_experts: bool = False  # Stacked matrices are stored as [experts, inputs, outputs].
    shared_expert_width: Count = Count(0)
    shared_expert_gate: bool = False
    dense_layers: Layers = frozenset()

    positions: Literal["rotary", "learned", "sinusoidal", "sinusoidal_even", "alibi", "relative", "none"]
    position_offset: Count = Count(0)
    relative_bias: bool = False  # Relative positions are used as well as those named above.
    relative_buckets: int = 32
    relative_max_distance: int = 128
    unrotated_layers: Layers = frozenset()
    rope_pairs: Literal["halves", "adjacent"] = "halves"  # dimension i turns with i + half, or with its neighbour
    rope_dim: int
    rope_theta: float = 10000.0
    rope_window_theta: float | None = None  # layers with a window use this base, and no rule
    rope_window_dim: int  # This goes with that base.
    rope_rule: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    rope_proportion: float = 1.0  # Under the proportional rule, only this fraction of the pairs turns.
    rope_truncate: bool = True  # YaRN's blend begins and ends at whole pairs.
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
    head_activation: Activation
    head_transform_bias: bool = True
    tied_head: bool  # the output head is the token embedding
    head_bias: bool = False
    normalize_head: bool = False  # each row to length 1
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    # These say how a decoder takes images.
    image_lookahead: Literal["none", "all", "windowed"] = "none"  # In these layers an image's tokens see each other.
    rope_row_pairs: Count = Count(0)  # Pairs 1, 4, 7 and so on turn by an image token's row, and so many do.
    rope_column_pairs: Count = Count(0)  # Pairs 2, 5, 8 and so on turn by its column.
    deepstack_inputs: Count = Count(0)  # Each of the first so many layers is followed by more features of the image.
    image_filler_token: Count | None = None  # This stands for an image's tokens in the per-layer embeddings.

    # The rest describe a vision tower, whose layers the blocks above describe. See spec/towers/.
    image_fit: Literal["square", "tiles", "within_area", "fill_area"] = "square"
    image_size: int = 224  # This is the side of the square or of a tile, in pixels.
    image_longest_edge: int = 224  # An image is scaled to this before it is cut into tiles.
    image_least_pixels: int = 1
    image_most_pixels: int = 2**24
    image_filter: Literal["nearest", "lanczos", "bilinear", "bicubic"] = "bicubic"
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_marker: str = "<image>"  # The chat template writes this for an image.
    image_token: str = "<image>"
    image_text: str = "{tokens}"  # This replaces the marker. With tiles, it stands for the whole image after them.
    tile_text: str = "{tokens}"  # It may also hold {row} and {column}, which count from 1.
    patch_size: int = 16
    patch_frames: int = 1  # The patch embedding is made for so many frames of a video, and an image fills them all.
    patch_order: Literal["planes", "pixels"] = "planes"  # The embedding's columns go colour by colour, or by pixel.
    patch_bias: bool = True
    patch_positions: Literal["grid", "axes"] = "grid"  # A table is stretched over the image, or each axis has one.
    patch_positions_side: int = 1
    patch_rope: Literal["none", "rows_first", "half_heads"] = "none"
    clipped_projections: bool = False  # Stored bounds hold each projection's input and output.
    merge_size: int = 1  # A square of patches with this side becomes one token.
    merge: Literal["concatenate", "average"] = "concatenate"
    merge_scale: float = 1.0
    standardize: bool = False  # A stored bias is subtracted from each merged row, and a stored scale multiplies it.
    projector: Literal["linear", "mlp", "normed", "bare_normed"] = "linear"
    projector_gain_base: Count = Count(0)
    deepstack_layers: Layers = frozenset()  # A projector of its own takes the result of each.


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
    *("attention_sinks", "layer_scale", "expert_gate_up", "shared_gate_up", "shared_expert_gate", "selection_bias"),
    *("dense_output_norm", "experts_norm", "experts_output_norm", "router_norm", "expert_scales"),
    *("layer_embedding", "layer_embedding_projection", "layer_embedding_norm"),
    *("layer_embedding_gate", "layer_embedding_output", "layer_embedding_output_norm"),
    *("latent", "latent_norm", "latent_key_value", "latent_key", "latent_value", "query_latent", "query_latent_norm"),
    *("recurrent_input", "recurrent_query_key_value", "recurrent_gate", "recurrent_norm", "recurrent_output"),
    *("convolution", "time_step", "update_rate", "update_rate_time_step", "decay", "skip"),
    *("mtp_embedding_norm", "mtp_hidden_norm", "mtp_input", "mtp_output_norm"),
    *("output_norm", "head_transform", "head_norm", "head", "pooler", "classifier"),
    *("patch_embedding", "second_frame_embedding", "merged_bias", "merged_scale"),
    *(f"{kind}_{role}" for kind in ("projector", "deepstack") for role in ("norm", "up", "output")),
)


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    # A role has its possible names, less ".weight" or ".bias"; "role.weight" and "role.bias" have whole names.
    # "encoder_role" comes first in an encoder. A name may hold {layer}, {expert} and {stack}.
    roles: Mapping[str, tuple[str, ...]]
    prefixes: tuple[str, ...] = ("",)  # any of these may stand before a name
    # If there are any, the MTP layer's names have these prefixes instead, and it counts as layer 0 in them.
    mtp_prefixes: tuple[str, ...] = ()
    transposed: tuple[str, ...] = ()  # roles stored as [inputs, outputs]
    ignored: tuple[str, ...] = ()  # These patterns match tensors without effect, and may hold {extra_layer}.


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
        dense = max(config.inner_width, config.encoder_inner_width, config.shared_kv_inner_width)
        return max(dense, config.experts_per_token * config.expert_width)

    @property
    def extra_row_floats(self) -> int:
        """Estimates what a token takes in the buffers between ops, beyond what it takes in a plain transformer."""
        config = self.config
        latent_heads = config.heads * (config.latent_dim + config.rope_dim) if config.latent_dim else 0
        recurrent_heads = config.recurrent_heads * config.recurrent_value_dim if config.recurrent_layers else 0
        return 5 * (latent_heads + recurrent_heads) + 3 * config.layers * config.layer_embedding_width
