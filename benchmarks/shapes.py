"""Writes a GGUF file with a few layers of a popular model's shape, for timing. It needs the `gguf` package.

    python benchmarks/shapes.py qwen3-30b-a3b qwen3-30b-a3b.gguf --layers 4

All layers of a model cost the same, so a few of them show how engines compare, on a machine that could not hold the
rest. The weights are random, in the types that Q4_K_M would give them, and the vocabulary is cut in proportion.
"""

import argparse
from collections.abc import Iterator
from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# These are the published models' own numbers, under the keys that a GGUF file gives them.
SHAPES: dict[str, tuple[str, dict[str, int]]] = {
    "llama-3.1-8b": (
        "llama",
        {"block_count": 32, "vocab_size": 128_256, "embedding_length": 4096, "feed_forward_length": 14_336}
        | {"attention.head_count": 32, "attention.head_count_kv": 8, "attention.key_length": 128},
    ),
    "qwen3-30b-a3b": (
        "qwen3moe",
        {"block_count": 48, "vocab_size": 151_936, "embedding_length": 2048, "feed_forward_length": 6144}
        | {"attention.head_count": 32, "attention.head_count_kv": 4, "attention.key_length": 128}
        | {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768},
    ),
    "qwen3.5-4b": (
        "qwen35",
        {"block_count": 32, "vocab_size": 248_320, "embedding_length": 2560, "feed_forward_length": 9216}
        | {"attention.head_count": 16, "attention.head_count_kv": 4, "attention.key_length": 256}
        | {"rope.dimension_count": 64, "full_attention_interval": 4, "ssm.conv_kernel": 4, "ssm.state_size": 128}
        | {"ssm.inner_size": 4096, "ssm.time_step_rank": 32, "ssm.group_count": 16},
    ),
}
MIN_VOCABULARY = 32_000  # race.py draws its prompts from below this.
# Q4_K_M gives these the wider Q6_K in about half of the layers.
_SOMETIMES_WIDER = ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")
# These stay F32, and get values around this mean. A recurrence with them neither forgets at once nor grows.
_FLOAT_MEANS = {"norm": 1.0, "ffn_gate_inp": 0.0, "ssm_conv1d": 0.0, "ssm_dt.bias": -3.0, "ssm_a": -1.0}

Tensors = Iterator[tuple[str, tuple[int, ...]]]


def attention_tensors(architecture: str, facts: dict[str, int]) -> Tensors:
    width, head_dim = facts["embedding_length"], facts["attention.key_length"]
    queries, keys = (head_dim * facts[f"attention.{count}"] for count in ("head_count", "head_count_kv"))
    yield "attn_q", (2 * queries if architecture == "qwen35" else queries, width)  # Qwen3.5's also has a gate.
    yield from {"attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, queries)}.items()
    if architecture.startswith("qwen"):
        yield from {"attn_q_norm": (head_dim,), "attn_k_norm": (head_dim,)}.items()


def delta_net_tensors(facts: dict[str, int]) -> Tensors:
    width, values, heads = facts["embedding_length"], facts["ssm.inner_size"], facts["ssm.time_step_rank"]
    channels = values + 2 * facts["ssm.group_count"] * facts["ssm.state_size"]
    yield from {"attn_qkv": (channels, width), "attn_gate": (values, width), "ssm_out": (width, values)}.items()
    yield from {
        "ssm_alpha": (heads, width),
        "ssm_beta": (heads, width),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
    }.items()
    yield from {"ssm_conv1d": (channels, facts["ssm.conv_kernel"]), "ssm_norm": (facts["ssm.state_size"],)}.items()


def layer_tensors(architecture: str, facts: dict[str, int], layer: int) -> Tensors:
    width, is_recurrent = facts["embedding_length"], (layer + 1) % facts.get("full_attention_interval", 1) > 0
    yield "attn_norm", (width,)
    yield from delta_net_tensors(facts) if is_recurrent else attention_tensors(architecture, facts)
    yield "post_attention_norm" if architecture == "qwen35" else "ffn_norm", (width,)
    if experts := facts.get("expert_count"):
        inner = facts["expert_feed_forward_length"]
        yield from {"ffn_gate_inp": (experts, width), "ffn_down_exps": (experts, width, inner)}.items()
        yield from dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, inner, width)).items()
    else:
        inner = facts["feed_forward_length"]
        yield from {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}.items()


def random_blocks(random: np.random.Generator, kind: Type, shape: tuple[int, ...], spread: float) -> np.ndarray:
    """The `gguf` package cannot quantise to K types, so this draws blocks and scales them by a decoded sample."""
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (prod(shape) // columns, size), np.uint8)
    if kind == Type.Q4_K:  # Each offset equals its scale, so that a factor of 7.5 for the offsets centres the codes.
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 17
        factors, unit = blocks[:, :4].view(np.float16), np.array([1, 7.5])
    else:
        factors, unit = blocks[:, -2:].view(np.float16), np.array([1.0])
    factors[:64] = unit
    factors[:] = unit * spread / gguf.dequantize(blocks[:64], kind).std()
    return blocks.reshape(*shape[:-1], -1)


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """A SentencePiece vocabulary of bytes and numbers. A number is text by itself, so a stream holds no token back."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"▁{number}": kinds.NORMAL for number in range(size - len(tokens))}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * size)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)


def write_model(shape_name: str, path: Path, layers: int) -> None:
    architecture, whole = SHAPES[shape_name]
    vocabulary = max(MIN_VOCABULARY, whole["vocab_size"] * layers // whole["block_count"] // 256 * 256)
    facts = whole | {"block_count": layers, "vocab_size": vocabulary, "context_length": 65_536}
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    for key, value in (facts | {"attention.value_length": facts["attention.key_length"]}).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_rope_freq_base(500_000)
    writer.add_layer_norm_rms_eps(1e-6)
    if architecture == "qwen35":
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    add_vocabulary(writer, vocabulary)

    def add(name: str, shape: tuple[int, ...], is_wider: bool = False, spread: float | None = None) -> None:
        full_name, spread = name if name.endswith((".bias", "ssm_a")) else f"{name}.weight", spread or shape[-1] ** -0.5
        if means := [mean for ending, mean in _FLOAT_MEANS.items() if name.endswith(ending)]:
            writer.add_tensor(full_name, random.normal(means[0], spread, shape).astype(np.float32))
        else:
            kind = Type.Q6_K if is_wider else Type.Q4_K
            writer.add_tensor(full_name, random_blocks(random, kind, shape, spread), raw_dtype=kind)

    table = (vocabulary, facts["embedding_length"])
    add("token_embd", table, spread=4)  # With weaker embeddings all tokens would drift to the same few experts.
    for layer in range(layers):
        for name, shape in layer_tensors(architecture, facts, layer):
            add(f"blk.{layer}.{name}", shape, is_wider=name in _SOMETIMES_WIDER and layer % 2 == 1)
    add("output_norm", table[1:])
    add("output", table, is_wider=True)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=4, help="default: %(default)s")
    arguments = parser.parse_args()
    write_model(arguments.shape, arguments.out, arguments.layers)


if __name__ == "__main__":
    main()
