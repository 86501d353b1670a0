"""Writes a model of `support.families` as GGUF, under the gguf package's names and by llama.cpp's conventions."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

from support.gguf_files import finish

_ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "phi": "phi2",
    "gpt_neox": "gptneox",
}
# The writer's method for each key of config.json.
_SETTINGS = {
    "add_embedding_length": ("hidden_size", "d_model"),
    "add_feed_forward_length": ("intermediate_size", "d_ff"),
    "add_head_count": ("num_attention_heads", "n_head", "num_heads"),
    "add_head_count_kv": ("num_key_value_heads", "num_kv_heads"),
    "add_key_length": ("head_dim", "d_kv"),
    "add_context_length": ("max_position_embeddings",),
    "add_layer_norm_rms_eps": ("rms_norm_eps",),
    "add_layer_norm_eps": ("layer_norm_eps", "layer_norm_epsilon"),
    "add_sliding_window": ("sliding_window",),
    "add_attn_logit_softcapping": ("attn_logit_softcapping",),
    "add_final_logit_softcapping": ("final_logit_softcapping",),
    "add_parallel_residual": ("use_parallel_residual",),
    "add_expert_count": ("num_local_experts", "num_experts"),
    "add_expert_used_count": ("num_experts_per_tok",),
    "add_expert_feed_forward_length": ("moe_intermediate_size",),
    "add_decoder_block_count": ("num_decoder_layers",),
    "add_relative_attn_buckets_count": ("relative_attention_num_buckets",),
    "add_token_type_count": ("type_vocab_size",),
    "add_rope_freq_base": ("rope_theta",),
    "add_rope_freq_base_swa": ("rope_local_base_freq",),
    "add_rope_scaling_factor": ("factor",),
    "add_rope_scaling_orig_ctx_len": ("original_max_position_embeddings",),
}


def write_family_gguf(folder, path):
    config = {"max_position_embeddings": 64} | json.loads((folder / "config.json").read_text())
    config |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    layers = config.get("num_hidden_layers") or config.get("n_layer") or config["num_layers"]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    for method, keys in _SETTINGS.items():
        if found := [config[key] for key in keys if config.get(key) is not None]:
            getattr(writer, method)(found[0])
    if config.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(config["rope_type"]))
    if share := config.get("partial_rotary_factor"):
        writer.add_rope_dimension_count(int(share * config["hidden_size"] // config["num_attention_heads"]))
    for kind in ("short", "long") if config.get("rope_type") == "longrope" else ():
        writer.add_tensor(f"rope_factors_{kind}.weight", np.array(config[f"{kind}_factor"], np.float32))

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, layers)
    for name, tensor in _with_experts_stacked(load_file(folder / "model.safetensors")).items():
        if not name.startswith("pooler."):
            name = names.get_name(
                name.removeprefix("transformer." * (architecture == "bloom")), try_suffixes=(".weight", ".bias")
            )
            writer.add_tensor(name, np.ascontiguousarray(_rearranged(name, tensor, architecture, config)))
    finish(writer)
    return path


def _with_experts_stacked(tensors):
    stacks = {}
    for name in sorted(name for name in tensors if ".experts." in name):
        as_meta_names_it = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
        stacks.setdefault(re.sub(r"experts\.\d", "experts", as_meta_names_it), []).append(tensors.pop(name))
    return tensors | {name: np.stack(stack) for name, stack in stacks.items()}


def _rearranged(name, tensor, architecture, config):
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        return tensor + 1
    heads = config.get("num_attention_heads") or config.get("n_head")
    if architecture in ("llama", "smollm3") and (".attn_q." in name or ".attn_k." in name):
        halves = tensor.reshape(heads if ".attn_q." in name else config["num_key_value_heads"], 2, -1, tensor.shape[-1])
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    if architecture in ("falcon", "bloom", "gptneox") and ".attn_qkv." in name:
        groups = config.get("num_kv_heads", heads)
        grouped = tensor.reshape(groups, heads // groups + 2, -1)
        return np.concatenate([part.ravel() for part in np.split(grouped, [-2, -1], axis=1)]).reshape(tensor.shape)
    return tensor
