"""Reads and checks a `network_structure`. As in Inferflow, a field with another name is a comment."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenmill.errors import ModelError
from tokenmill.spec.files import unusable
from tokenmill.spec.inferflow.names import role_of

# Each type's network, and the family whose tensor names need no mapping.
TYPES = {
    **dict.fromkeys(("transformer.decoder_only", "transformer.decoder_only.sparse_moe"), ("decoder", "llama")),
    **dict.fromkeys(("transformer.llama", "llama", "transformer", "general"), ("decoder", "llama")),
    **dict.fromkeys(("transformer.bloom", "bloom"), ("decoder", "bloom")),
    **dict.fromkeys(("transformer.encoder_only", "bert"), ("encoder", "bert")),
    "transformer.encoder_decoder": ("encoder_decoder", "bart"),
}
POSITIONS = {"rope": "rotary", "alibi": "alibi", "empty": "none", "": "none"} | {
    "sinusoidal": "sinusoidal",
    "sinusoidal2": "sinusoidal_even",
}
ACTIVATIONS = {"silu": "silu", "glu_silu": "silu", "gelu": "gelu_tanh", "relu": "relu"}
NORMS = {"std": "layer", "rms": "rms"}
NORM_BASES = ("attn_pre_norm_base", "ffn_pre_norm_base", "output_norm_base")

# A field's value must be of its default's type.
_DEFAULTS: dict[str, Any] = {
    "type": "",
    "normalization_function": "std",
    "activation_function": "silu",
    "position_embedding": "rope",
    "tensor_name_prefix": "",
    "tensor_name_mapping": {},
    "tensor_name_pre_mapping": {},
    "rope_theta": 10000.0,
    "moe_layer_end": -1,
    **dict.fromkeys(("qk_column_order", "qkv_format", "rope_dim", "pos_embedding_offset"), 0),
    **dict.fromkeys(("expert_count", "using_expert_count", "moe_top_k", "moe_layer_start"), 0),
    **dict.fromkeys(("embedding_linear_scale", *NORM_BASES), 0.0),
    **dict.fromkeys(("partial_rotary_factor", "attn_out_scale", "ffn_out_scale", "out_scale"), 1.0),
    **dict.fromkeys(("is_parallel_attn", "mlp_attn_share_input", "has_embedding_linear_norm"), False),
    **dict.fromkeys(("normalize_lm_head", "has_shared_expert"), False),
    **dict.fromkeys(("is_attn_post_as_residual", "use_self_attn_pre_norm"), True),
    **dict.fromkeys(("linear_norm_before_sinusoidal", "moe_norm_top_k_prob"), True),
}
_PRESETS = {
    "llama": {"normalization_function": "rms"},
    "bloom": {"activation_function": "gelu", "position_embedding": "alibi"},
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "type": (*TYPES,),
    "normalization_function": (*NORMS,),
    "activation_function": (*ACTIVATIONS,),
    "position_embedding": (*POSITIONS,),
    "qk_column_order": (0, 1, 2),
    "qkv_format": (0, 1),
    "use_self_attn_pre_norm": (True,),
}
_KINDS = {str: "a string", dict: "an object", bool: "true or false", int: "a whole number", float: "a number"}
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)


def without_comments(text: str) -> str:
    """Empties the lines that start with #, which Inferflow allows in JSON. Line numbers in errors stay right."""
    return _COMMENT.sub("", text)


def is_specification(text: str) -> bool:
    """No TOML document begins with a brace."""
    return without_comments(text).lstrip().startswith("{")


def read_structure(path: Path, text: str) -> dict[str, Any]:
    """With every field, given or not."""
    try:
        document = json.loads(without_comments(text))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"The spec {path} is not valid JSON: {error}.") from error
    given = document.get("network_structure") if isinstance(document, dict) else None
    if not isinstance(given, dict):
        raise unusable(path, ["network_structure must be an object"])
    given |= {key: given[key].lower() for key in _CHOICES if isinstance(given.get(key), str)}
    structure = _DEFAULTS | _PRESETS.get(str(given.get("type")).removeprefix("transformer."), {}) | given
    if faults := list(_field_faults(structure)) or list(_conflicts(structure)):
        raise unusable(path, [f"network_structure.{fault}" for fault in faults])
    return structure


def _field_faults(structure: Mapping[str, Any]) -> Iterator[str]:
    for key, default in _DEFAULTS.items():
        value, kind = structure[key], type(default)
        if key in _CHOICES and value not in _CHOICES[key]:
            yield f"{key} = {value!r:.80} is not supported (it must be one of {json.dumps(_CHOICES[key])[1:-1]})"
        elif type(value) is not kind and (kind, type(value)) != (float, int):
            yield f"{key} = {value!r:.80} is not supported (it must be {_KINDS[kind]})"
        elif kind is dict and not all(isinstance(name, str) for name in value.values()):
            yield f"{key} must map names to names"


def _conflicts(structure: Mapping[str, Any]) -> Iterator[str]:
    if len(bases := {structure[key] for key in NORM_BASES}) > 1 or not bases <= {0, 1}:
        yield f"{', '.join(NORM_BASES)} must be all 0 or all 1"
    if structure["using_expert_count"] not in (0, structure["expert_count"]):
        yield "using_expert_count must equal expert_count: without some of its experts it is another model"
    for name in structure["tensor_name_mapping"].values():
        if not role_of(name, structure):
            yield f"tensor_name_mapping has {name!r:.80}, which is no standard name like dec.output_norm.weight"
