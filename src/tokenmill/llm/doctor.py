"""Runs a tiny random model on a device, through the whole engine, and compares it with the reference backend."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models

from tokenmill.llm.api import LLM

_VOCABULARY, _WIDTH, _KV_WIDTH = 96, 256, 128
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": _VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
# On a GPU the first is too long for a CUDA graph, and the steps that follow replay one.
_PROMPTS = [[*range(3, 43)], [50, 60, 70]]
_ANSWER_TOKENS = 4


@dataclass(frozen=True)
class Trial:
    weights: str
    kv_cache: str
    tolerance: float  # It is in nats. A kernel that is wrong is off by about 1.


# What a sound device is off by comes from rounding the activations, to 8 bits on a CPU and to 16 on a GPU.
TRIALS = (Trial("F32", "F32", 0.001), Trial("BF16", "F16", 0.1), Trial("Q8", "F16", 0.1), Trial("Q4", "Q8", 0.1))


def write_tiny_model(folder: Path) -> None:
    random = np.random.default_rng(0)
    heights = {"self_attn.k_proj": _KV_WIDTH, "self_attn.v_proj": _KV_WIDTH}
    heights |= dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), _WIDTH)
    heights |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), _WIDTH)
    heights = {f"model.layers.0.{name}": rows for name, rows in heights.items()}
    heights |= dict.fromkeys(("model.embed_tokens", "lm_head"), _VOCABULARY)
    # Every weight type can hold two levels, so it does not matter that the backends round in different ways.
    tensors = {name: random.choice([-1, 1], (rows, _WIDTH)) * _WIDTH**-0.5 for name, rows in heights.items()}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}"] = random.uniform(0.5, 1.5, _WIDTH)

    table, content = {}, b""
    for name, values in tensors.items():
        offsets = len(content), len(content) + 4 * values.size
        table[f"{name}.weight"] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
        content += values.astype("<f4").tobytes()
    header = json.dumps(table).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + content)
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    tokenizer = Tokenizer(models.BPE({chr(0x100 + token): token for token in range(_VOCABULARY)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))


def largest_error(folder: Path, device: str, trial: Trial) -> float:
    """Gives how far a greedy token's log-probability is from the reference's, or from that of the reference's best.

    The reference continues the device's own tokens, so a near tie that goes the other way does not count.
    """
    with _load(folder, device, trial) as model:
        answers = model.generate(_PROMPTS, max_tokens=_ANSWER_TOKENS, temperature=0, ignore_eos=True)
    texts = [prompt + answer.token_ids for prompt, answer in zip(_PROMPTS, answers, strict=True)]
    with _load(folder, "reference", trial) as reference:
        starts = [text[:end] for text in texts for end in range(-_ANSWER_TOKENS, 0)]
        steps = reference.generate(starts, max_tokens=1, temperature=0, ignore_eos=True, return_logits=True)
    logits = np.concatenate([np.asarray(step.logits, np.float64) for step in steps])
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    expected = logprobs[np.arange(len(steps)), np.concatenate([answer.token_ids for answer in answers])]
    found = np.concatenate([answer.logprobs for answer in answers])
    return float(np.maximum(np.abs(found - expected), logprobs.max(1) - expected).max())


def _load(folder: Path, device: str, trial: Trial) -> LLM:
    return LLM(
        folder,
        devices=device,
        weights=trial.weights,
        kv_cache=trial.kv_cache,
        kv_cache_tokens=128,
        max_concurrent=len(_PROMPTS),
        draft="none",
    )
