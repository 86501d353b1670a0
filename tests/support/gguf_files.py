"""GGUF files for tests, written with the gguf package."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 of real checkpoints
import numpy as np
from safetensors.numpy import load_file

from support.blocks import random_blocks


def write_gguf(hf_folder, path, dtype="Q8_0", head_dtype=None, **writer_options):
    """A Llama folder with SmolLM2's kind of tokenizer as GGUF. Vectors stay F32.

    `head_dtype` is for the output head, or for the embeddings if they are tied. Q6_K needs rows that divide by 256.
    """
    folder = Path(hf_folder)
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    _add_sizes(writer, config)
    _add_tokenizer(writer, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = load_file(folder / "model.safetensors")
    head = "lm_head.weight" if "lm_head.weight" in tensors else "model.embed_tokens.weight"
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in tensors.items():
        values = tensor.astype(np.float32)
        if heads := rotated_heads.get(name.split(".")[-2]):
            # Hugging Face rotates dimension j with j + half, and llama.cpp rotates neighbours.
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        stored = "F32" if values.ndim == 1 else (head_dtype or dtype) if name == head else dtype
        kind = gguf.GGMLQuantizationType[stored]
        data = _quantize_q6_k(values) if stored == "Q6_K" else _quantize(values, kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=kind)
    finish(writer)
    return Path(path)


def _quantize(values, kind):
    """The gguf package cannot write the types that have a codebook, so those get small random values."""
    if not kind.name.startswith("IQ"):
        return gguf.quantize(values, kind)
    return random_blocks(np.random.default_rng(0), kind.name, *values.shape, spread=0.001)[0]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_sizes(writer, config):
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer, folder, config):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    types = [gguf.TokenType.NORMAL] * len(ids)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(types)
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template"):
        writer.add_chat_template(template)


def _quantize_q6_k(values):
    """Plain rounding; the gguf package reads this type but cannot write it."""
    assert values.shape[-1] % 256 == 0, "Q6_K needs rows that divide by 256"
    groups = values.reshape(-1, 16, 16)
    steps = np.abs(groups).max(axis=2) / 31
    scale = (steps.max(axis=1, keepdims=True) / 127).astype(np.float16)
    group_scales = np.clip(np.round(steps / scale), 1, 127).astype(np.int8)
    codes = np.round(groups / (scale.astype(np.float32) * group_scales)[:, :, None])
    codes = (np.clip(codes, -32, 31) + 32).astype(np.uint8)
    nibbles = (codes & 15).reshape(-1, 2, 2, 64)
    low = nibbles[:, :, 0] | nibbles[:, :, 1] << 4
    high = np.bitwise_or.reduce((codes >> 4).reshape(-1, 2, 4, 32) << np.uint8([[0], [2], [4], [6]]), axis=2)
    fields = [low.reshape(-1, 128), high.reshape(-1, 64), group_scales.view(np.uint8), scale.view(np.uint8)]
    return np.hstack(fields).reshape(len(values), -1)
