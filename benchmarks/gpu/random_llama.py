"""Llamas of a given config, with random weights and a made-up vocabulary."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
TINY = dict(zip(_SIZES, (128, 128, 256, 1, 4, 2), strict=True))  # what Triton's interpreter can run


def read_shape(name):
    return json.loads((Path(__file__).parent / "shapes" / name / "config.json").read_text())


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
    """In BF16, written once and kept."""
    folder = root / "-".join(str(shape[size]) for size in _SIZES)
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    shards, files = _shards(shape), {}
    for number, shard in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        save_file({name: _random(size, device) for name, size in shard.items()}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    _describe(folder, shape)
    return folder


def write_overlapping_model(folder, shape):
    """Every tensor starts at the same byte, so the file is as small as the largest. transformers would refuse it."""
    sizes = {name: size for shard in _shards(shape) for name, size in shard.items()}
    table = {
        name: {"dtype": "F16", "shape": size, "data_offsets": [0, 2 * math.prod(size)]} for name, size in sizes.items()
    }
    header = json.dumps(table).encode()
    torch.manual_seed(0)
    values = torch.randn(max(map(math.prod, sizes.values()))) * shape["hidden_size"] ** -0.5
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.write(values.half().numpy().data)
    _describe(folder, shape)


def _shards(shape):
    """The tensors' sizes by their names: those outside the layers, then each layer's."""
    table = shape["vocab_size"], shape["hidden_size"]
    ends = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:], "lm_head.weight": table}
    return [ends] + [
        {f"model.layers.{layer}.{name}.weight": size for name, size in layer_shapes(shape).items()}
        for layer in range(shape["num_hidden_layers"])
    ]


def _describe(folder, shape):
    tokenizer = Tokenizer(models.BPE({f"t{token}": token for token in range(shape["vocab_size"])}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(shape))  # last, as the sign that all is there


def _random(size, device):
    values = torch.ones(size) if len(size) == 1 else torch.randn(size, device=device) * 0.02
    return values.bfloat16().cpu()
