"""The blocks that a `network_structure` means. As in Inferflow, which tensors exist decides much of it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tokenmill.errors import TensorsNeededError
from tokenmill.spec.files import Rules, family_rules
from tokenmill.spec.inferflow.names import find_roles
from tokenmill.spec.inferflow.structure import ACTIVATIONS, NORM_BASES, NORMS, POSITIONS, TYPES

Structure = Mapping[str, Any]
Roles = dict[str, list[str]]

# Inferflow reads the sizes from these keys. The rest it ignores, which gives wrong answers where they are set.
_FROM_CONFIG = {
    "width": {"key": ["d_model", "n_embed", "n_embd", "hidden_size"]},
    "layers": {"key": ["decoder_layers", "num_decoder_layers", "n_layer", "num_hidden_layers", "num_layers"]},
    "encoder_layers": {"key": "encoder_layers"},
    "heads": {"key": ["decoder_attention_heads", "num_attention_heads", "num_heads", "n_head"]},
    "kv_heads": {
        "formula": "1 if config('multi_query') and not config('new_decoder_architecture') else "
        "config('num_key_value_heads') or config('num_kv_heads') or config('multi_query_group_num')"
    },
    "head_dim": {"key": ["head_dim", "kv_channels"]},
    "trained_context": {"key": ["max_position_embeddings", "seq_length", "model_max_length"], "default": 2048},
    "norm_epsilon": {
        "key": ["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "layernorm_epsilon"],
        "default": 1e-5,
    },
    "start_token": {"key": ["decoder_start_token_id", "eos_token_id"]},
    "window": {"formula": "config('sliding_window') if config('use_sliding_window', True) else None"},
    "unwindowed_layers": {"formula": "config('layer_types') and config('layer_types')[layer] == 'full_attention'"},
    "attention_soft_cap": {"key": "attn_logit_softcapping"},
    "logit_soft_cap": {"key": "final_logit_softcapping"},
}
# Blocks that Inferflow takes from a matrix: its role, and what to do to its number of rows.
_SIZES = {
    "vocab_size": ("token_embedding", ""),
    "embedding_width": ("project_out", ""),
    "token_types": ("token_type_embedding", ""),
    "trained_context": ("position_embedding", " - position_offset"),
    "encoder_inner_width": ("encoder_up", ""),
    "expert_width": ("expert_up", ""),
    "shared_expert_width": ("shared_up", ""),
}
_DERIVED_TENSORS = ["*.inv_freq", "*.position_ids", "*.embed_positions.weights"]


def translate(path: Path, structure: Structure, convention: str, tensors: Collection[str]) -> Rules:
    if not tensors:
        raise TensorsNeededError(
            f"The spec {path} leaves the structure to the model's tensors, so a config alone is not enough. "
            "Download the weights first."
        )
    network, family = TYPES[structure["type"]]
    base, built_in = family_rules("base", convention), family_rules(family, convention)
    roles = find_roles(structure, built_in, tensors)
    _settle_feed_forward(roles, fused=structure["activation_function"] == "glu_silu")
    blocks = {**base.blocks, **(_FROM_CONFIG if convention == "hf" else {}), "network": network}
    if network != "encoder_decoder":
        blocks["start_token"] = 0
    blocks |= _layers(structure, roles) | _ends(structure, roles) | _feed_forward(structure, roles, tensors)
    blocks |= _positions(structure, roles, blocks["rope_theta"])
    blocks |= {block: _rows(roles, tensors, *of) for block, of in _SIZES.items() if f"{of[0]}.weight" in roles}
    ignored = [*_DERIVED_TENSORS, *built_in.name_lists.get("ignored", ())]
    return Rules(blocks, base.only if network != "encoder" else {}, roles, {"ignored": ignored})


def _rows(roles: Roles, tensors: Collection[str], role: str, arithmetic: str = "") -> dict[str, str]:
    pattern = roles[f"{role}.weight"][0].replace("{expert}", "0")
    names = (pattern.replace("{layer}", str(layer)) for layer in range(len(tensors)))
    return {"formula": f"rows({next((name for name in names if name in tensors), pattern)!r}){arithmetic}"}


def _settle_feed_forward(roles: Roles, fused: bool) -> None:
    """Inferflow's w1 is the gate only where there is a w3."""
    for stack in ("", "encoder_"):
        if f"{stack}up.weight" not in roles:
            for suffix in ("weight", "bias"):
                if names := roles.pop(f"{stack}gate.{suffix}", None):
                    roles[f"{stack}{'gate_up' if fused else 'up'}.{suffix}"] = names


def _layers(structure: Structure, roles: Roles) -> dict[str, Any]:
    mapped = structure["tensor_name_mapping"].values()
    norms_follow = any(".feed_forward.post_norm." in name for name in mapped) or structure["type"] == "bert"
    parallel = "parallel" if structure["mlp_attn_share_input"] else "serial"
    layout = "stacked" if structure["qkv_format"] else "grouped"
    return {
        "norm": NORMS[structure["normalization_function"]],
        "norm_bias": "attention_norm.bias" in roles,
        "norm_gain_base": int(structure[NORM_BASES[0]]),
        "norm_placement": "after" if norms_follow else "before",
        "branches": "parallel_one_norm" if structure["is_parallel_attn"] else parallel,
        "attention_output_scale": structure["attn_out_scale"],
        "feed_forward_output_scale": structure["ffn_out_scale"],
        "fused_attention": layout if "query_key_value.weight" in roles else "no",
        "attention_bias": "query.bias" in roles or "query_key_value.bias" in roles,
        "attention_output_bias": "attention_output.bias" in roles,
        "query_key_norm": "query_norm.weight" in roles,
        "activation": ACTIVATIONS[structure["activation_function"]],
        "gated": any(f"{role}.weight" in roles for role in ("gate", "gate_up", "expert_gate")),
        "fused_gate": structure["activation_function"] == "glu_silu",
        "feed_forward_bias": "down.bias" in roles,
    }


def _ends(structure: Structure, roles: Roles) -> dict[str, Any]:
    sinusoidal = structure["position_embedding"].startswith("sinusoidal")
    scaled = structure["has_embedding_linear_norm"] or (sinusoidal and structure["linear_norm_before_sinusoidal"])
    return {
        "embedding_scale": (structure["embedding_linear_scale"] or {"formula": "width ** 0.5"}) if scaled else 1,
        "embedding_norm": "embedding_norm.weight" in roles,
        "output_norm": "output_norm.weight" in roles,
        "head": "masked_lm" if "head_transform.weight" in roles else "none",
        "tied_head": "head.weight" not in roles,
        "head_bias": "head.bias" in roles,
        "normalize_head": structure["normalize_lm_head"],
        "logit_scale": structure["out_scale"],  # Inferflow applies it before the last norm, which undoes it
    }


def _feed_forward(structure: Structure, roles: Roles, tensors: Collection[str]) -> dict[str, Any]:
    start, end = structure["moe_layer_start"], structure["moe_layer_end"]
    widening = next((role for role in ("up", "gate_up", "expert_up") if f"{role}.weight" in roles), None)
    return {
        "inner_width": widening and _rows(roles, tensors, widening, " // 2" * (widening == "gate_up")),
        "experts": structure["expert_count"],
        "experts_per_token": structure["moe_top_k"],
        "renormalize_experts": structure["moe_norm_top_k_prob"],
        "dense_layers": {"formula": f"layer < {start} or layer >= {end if end >= 0 else 'layers'}"},
    }


def _positions(structure: Structure, roles: Roles, theta_rule: Mapping[str, Any]) -> dict[str, Any]:
    kind = POSITIONS[structure["position_embedding"]]
    share = f"config('partial_rotary_factor', {structure['partial_rotary_factor']})"
    return {
        "positions": "learned" if kind == "none" and "position_embedding.weight" in roles else kind,
        "position_offset": structure["pos_embedding_offset"],
        "rope_pairs": "halves" if structure["qk_column_order"] == 2 else "adjacent",
        "rope_theta": {**theta_rule, "default": structure["rope_theta"]},
        # Inferflow uses rope_dim for the frequencies, but then turns the whole head.
        "rope_dim": structure["rope_dim"]
        or {"formula": f"int(head_dim * config('rope_parameters.partial_rotary_factor', {share}))"},
    }
