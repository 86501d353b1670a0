"""Holds `tokenmill plan` to a real run: Yi-34B's shape in Q3H, on a GPU that is capped at 24 GB.

python benchmarks/capped_34b.py

The weights are random, and all tensors are read from the same 1 GB of a temporary file. As many users as the plan
promises fill their whole contexts at once. The exit status is 1 if the run does not bear the plan out.
"""

import argparse
import json
import math
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import tokenizers

from tokenmill.cli.plan import parse_size
from tokenmill.config.gpus import find_gpus
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.llm.plan import plan
from tokenmill.types.request import Request
from tokenmill.types.sampling import SamplingParams

YI_34B = {
    "model_type": "llama", "vocab_size": 64000, "hidden_size": 7168, "intermediate_size": 20480,
    "num_hidden_layers": 60, "num_attention_heads": 56, "num_key_value_heads": 8, "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5, "rope_theta": 5e6, "tie_word_embeddings": False,
}  # fmt: skip
TINY = YI_34B | {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "max_position_embeddings": 16,
}  # fmt: skip


def tensor_shapes(config):
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width], "mlp.down_proj": [width, inner]}
    layer |= {f"self_attn.{kind}_proj": [kv_width if kind in "kv" else width, width] for kind in "qkvo"}
    layer |= {f"mlp.{kind}_proj": [inner, width] for kind in ("gate", "up")}
    shapes = {"model.embed_tokens": [vocabulary, width], "lm_head": [vocabulary, width], "model.norm": [width]}
    layers = range(config["num_hidden_layers"])
    return shapes | {f"model.layers.{index}.{name}": shape for index in layers for name, shape in layer.items()}


def write_model(folder, config):
    """Every tensor starts at the same byte."""
    sizes = {name: (shape, 2 * math.prod(shape)) for name, shape in tensor_shapes(config).items()}
    table = {
        f"{name}.weight": {"dtype": "F16", "shape": shape, "data_offsets": [0, size]}
        for name, (shape, size) in sizes.items()
    }
    header, largest = json.dumps(table).encode(), max(size for _, size in sizes.values())
    values = np.random.default_rng(0).standard_normal(largest // 2, np.float32) * config["hidden_size"] ** -0.5
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.write(values.astype(np.float16).data)
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def fill_contexts(model, users):
    """The answers are long enough for the last prompt to be in before the first answer ends."""
    info, outputs, random = model.info, SimpleQueue(), np.random.default_rng(0)
    answer_tokens = info.max_context // 8
    params = SamplingParams(max_tokens=answer_tokens, ignore_eos=True)
    for _ in range(users):
        prompt = random.integers(info.vocab_size, size=info.max_context - answer_tokens).tolist()
        model.submit(Request(prompt, params, outputs.put))
    for _ in range(users * answer_tokens):
        if error := outputs.get().error:
            raise error


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", type=parse_size, default="24GB", help="the cap")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, to try this script with TRITON_INTERPRET=1")
    arguments = parser.parse_args()
    gpu = find_gpus()[0]
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), TINY if arguments.tiny else YI_34B)
        model = ModelSettings(
            source=folder,
            weights="Q3H",
            kv_cache="Q8",
            device_memory_gib=arguments.memory / 2**30,
            max_concurrent=2 if arguments.tiny else ModelSettings.max_concurrent,
        )
        settings = Settings(models=(model,), devices=str(gpu.index))
        (planned,) = plan(settings).models
        users = planned.kv_cache_tokens // planned.request_tokens
        with closing(ModelHost(settings)) as host:
            (served,) = host.models.values()
            fill_contexts(served, users)
            taken_bytes = gpu.free_bytes - find_gpus()[0].free_bytes  # PyTorch keeps what it needed at its peak
            info, preemptions = served.info, served.snapshot().preemptions_total

    checks = [
        ("Weights, bytes", planned.weight_bytes, info.weight_bytes, info.weight_bytes == planned.weight_bytes),
        (
            "KV cache, tokens",
            planned.kv_cache_tokens,
            info.kv_cache_tokens,
            info.kv_cache_tokens >= users * info.max_context > 0,
        ),
        (f"Preemptions with {users} full contexts", 0, preemptions, not preemptions),
    ]
    if not gpu.is_interpreted:
        checks.append(
            ("Taken from the card, bytes", arguments.memory, taken_bytes, 0 < taken_bytes <= arguments.memory)
        )
    print(f"{gpu.name}, {info.parameters:,} parameters\n\n| | Plan | Run | Holds |\n|---|---|---|---|")
    for name, promised, found, holds in checks:
        print(f"| {name} | {promised:,} | {found:,} | {'yes' if holds else 'NO'} |")
    sys.exit(not all(holds for *_, holds in checks))


if __name__ == "__main__":
    main()
