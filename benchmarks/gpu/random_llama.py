"""A Llama of a given shape with random BF16 weights and a made-up vocabulary, written once and kept."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = dict(zip(LLAMA_3_8B, (128, 128, 256, 1, 4, 2), strict=True))
_SETTINGS = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
_SETTINGS |= {"max_position_embeddings": 8192, "rope_theta": 500000.0, "rms_norm_eps": 1e-5, "eos_token_id": 0}


def layer_shapes(shape):
    width, inner = shape["hidden_size"], shape["intermediate_size"]
    kv_width = width // shape["num_attention_heads"] * shape["num_key_value_heads"]
    return {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }


def write_model(root, shape, device):
    folder = root / "-".join(map(str, shape.values()))
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    table = shape["vocab_size"], shape["hidden_size"]
    shards = [{"model.embed_tokens": table, "model.norm": table[1:], "lm_head": table}]
    for layer in range(shape["num_hidden_layers"]):
        shards.append({f"model.layers.{layer}.{name}": size for name, size in layer_shapes(shape).items()})
    torch.manual_seed(0)
    files = {}
    for number, shard in enumerate(shards):
        tensors = {f"{name}.weight": _random(size, device) for name, size in shard.items()}
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    tokenizer = Tokenizer(models.BPE({f"t{token}": token for token in range(shape["vocab_size"])}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(_SETTINGS | shape))  # last, as the sign that all is there
    return folder


def _random(size, device):
    values = torch.ones(size) if len(size) == 1 else torch.randn(size, device=device) * 0.02
    return values.bfloat16().cpu()
