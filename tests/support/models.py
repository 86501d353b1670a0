"""The models that tests run."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from tokenmill.cache import CacheManager
from tokenmill.checkpoint import open_checkpoint
from tokenmill.config.settings import ModelSettings
from tokenmill.runner.blueprint import make_blueprint
from tokenmill.runner.budget import pool_sizes
from tokenmill.runner.loading import Allowance, load_shard
from tokenmill.runner.scoring import score

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def write_tiny_llama(folder, *, seed=0, offline=False, **overrides):
    """A random two-layer Llama with SmolLM2's tokenizer and chat template. No weight has a neutral value.

    An `offline` one needs no download: its tokens are the characters from "!" on.
    """
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 49152,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000.0,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | overrides
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    random = np.random.default_rng(seed)

    def matrix(rows, columns):
        return random.standard_normal((rows, columns), np.float32) * np.float32(1.5 / columns**0.5)

    def gain():
        return random.uniform(0.5, 1.5, width).astype(np.float32)

    tensors = {"model.embed_tokens.weight": matrix(config["vocab_size"], width), "model.norm.weight": gain()}
    for layer in range(config["num_hidden_layers"]):
        weights = {
            "input_layernorm": gain(),
            "self_attn.q_proj": matrix(width, width),
            "self_attn.k_proj": matrix(kv_width, width),
            "self_attn.v_proj": matrix(kv_width, width),
            "self_attn.o_proj": matrix(width, width),
            "post_attention_layernorm": gain(),
            "mlp.gate_proj": matrix(inner, width),
            "mlp.up_proj": matrix(inner, width),
            "mlp.down_proj": matrix(width, inner),
        }
        tensors |= {f"model.layers.{layer}.{name}.weight": weight for name, weight in weights.items()}

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    if offline:
        tokenizer = Tokenizer(BPE({chr(ord("!") + token): token for token in range(config["vocab_size"])}, []))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder
    tokenizer_files = open_checkpoint(SMOL, weights=False).tokenizer_files
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_files[name], folder / name)
    return folder


def write_tiny_coder(folder, **overrides):
    """A tiny Llama in whose vocabulary three of the special tokens are those for filling in the middle."""
    write_tiny_llama(folder, **overrides)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text(encoding="utf-8")
        for old, new in (
            ("issue_start", "fim_prefix"),
            ("issue_comment", "fim_suffix"),
            ("issue_closed", "fim_middle"),
        ):
            text = text.replace(f"<{old}>", f"<{new}>")
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def write_windowed_llama(folder, **overrides):
    """Of its three layers, the middle one attends to everything and the others to 24 tokens. Gives its settings."""
    write_tiny_llama(folder, vocab_size=500, num_hidden_layers=3, **overrides)
    spec = folder / "windowed.toml"
    spec.write_text('version = 1\nextends = "llama"\n[blocks]\nwindow = 24\nunwindowed_layers = [1]\n')
    return {"source": folder, "spec": spec}


def edit_tensors(folder, edit):
    """Calls `edit` on the dict of a folder's tensors, and saves the result."""
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def logits_of(source, token_ids, *, devices="cpu", weights="F32", kv_cache="F32"):
    """The logits that predict each token but the first."""
    model = ModelSettings(source=str(source), weights=weights, kv_cache=kv_cache)
    blueprint = make_blueprint(model, devices)
    pools = pool_sizes(blueprint, len(token_ids), users=1)
    runner, cache = (
        load_shard(blueprint, 0, pools, Allowance(threads=2)).runner,
        CacheManager(blueprint.graph.cache_groups, pools),
    )
    return np.concatenate([chunk.logits for chunk in score(runner, cache, token_ids, keep_logits=True)])
