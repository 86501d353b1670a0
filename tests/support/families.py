"""A tiny random model of each family, saved by transformers, and the logits that transformers gives for it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np
from safetensors.numpy import load_file, save_file

from support import graphs
from tokenmill.cache import CacheManager
from tokenmill.checkpoint.sentence_transformers import read_purpose
from tokenmill.model.forward import record_forward
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.weights import Encoding
from tokenmill.runner.steps import SamplingMetadata, prepare_cache, scoring, to_batch
from tokenmill.scheduler import Scheduler, Sequence
from tokenmill.spec import resolve_spec

VOCABULARY = 99
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, 40)
SOURCE = np.random.default_rng(1).integers(3, VOCABULARY, 45)
TOKEN_TYPES = (np.arange(len(TOKENS)) >= 17).astype(int)
_PREFILLED = 34


@dataclass(frozen=True)
class Case:
    """`rearrange(config, tensors)` turns the saved model into one of a family that transformers lacks."""

    model_class: str
    config: dict
    rearrange: Callable | None = None
    prepare: Callable | None = None  # changes the model before it runs, and gives more arguments for it
    saved: dict = field(default_factory=dict)  # changes to config.json; None removes a key


def _renamed(tensors, *pairs):
    for old, new in pairs:
        for name in list(tensors):
            tensors[re.sub(old, new, name)] = tensors.pop(name)


def _fuse_attention(config, tensors, name):
    for query in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(query.replace("q_proj", part)) for part in ("q_proj", "k_proj", "v_proj")]
        tensors[query.replace("q_proj", name)] = np.concatenate(parts)


def _as_chatglm(config, tensors):
    _fuse_attention(config, tensors, "query_key_value")
    _renamed(
        tensors,
        ("model.layers", "transformer.encoder.layers"),
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        (r"model\.norm", "transformer.encoder.final_layernorm"),
        ("lm_head", "transformer.output_layer"),
        ("self_attn", "self_attention"),
        ("o_proj", "dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
    )
    config.clear()
    config |= {"model_type": "chatglm", "padded_vocab_size": VOCABULARY, "hidden_size": 96, "ffn_hidden_size": 80}
    config |= {"num_layers": 2, "num_attention_heads": 6, "kv_channels": 16, "seq_length": 64, "add_qkv_bias": True}
    config["architectures"] = ["ChatGLMModel"]
    config |= {"multi_query_attention": True, "multi_query_group_num": 2, "layernorm_epsilon": 0.01}


def _as_baichuan(config, tensors):
    _fuse_attention(config, tensors, "W_pack")
    config["model_type"] = "baichuan"


def _as_baichuan2(config, tensors):
    _as_baichuan(config, tensors)
    tensors["lm_head.weight"] *= np.linspace(0.5, 3, config["vocab_size"], dtype=np.float32)[:, None]


def _with_unit_head(model):
    model.lm_head.weight /= model.lm_head.weight.norm(dim=1, keepdim=True)


def _with_alibi(model):
    import torch
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    model.model.rotary_emb.inv_freq.zero_()
    slopes = build_alibi_tensor(torch.ones(1, len(TOKENS)), model.config.num_attention_heads, torch.float32)
    return {"attention_mask": (slopes + torch.full((len(TOKENS),) * 2, -1e30).triu(1))[None]}


def _with_half_open_shared_expert(model):
    model.model.layers[1].mlp.shared_expert_gate.weight.zero_()


def _as_deepseek(config, tensors):
    del tensors["model.layers.1.mlp.shared_expert_gate.weight"]
    tensors["model.layers.1.mlp.shared_expert.down_proj.weight"] /= 2
    _renamed(tensors, ("shared_expert", "shared_experts"))
    config |= {"model_type": "deepseek", "n_routed_experts": 4, "n_shared_experts": 2, "first_k_dense_replace": 1}


def _with_prediction_layer(config, tensors):
    tensors |= {name.replace(".1.", ".2.", 1): each for name, each in tensors.items() if ".layers.1." in name}
    config["num_nextn_predict_layers"] = 1


def _as_yi(config, tensors):
    _renamed(tensors, ("input_layernorm", "ln1"), ("post_attention_layernorm", "ln2"))
    config["model_type"] = "Yi"


def _as_tensorflow_export(config, tensors):
    _renamed(tensors, ("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))


def _with_own_head(model):
    import torch

    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 8)


def _with_experts_that_reach_their_limit(model):
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj *= 5


def _mxfp4_experts(layer, role):
    """Gives the same random codes and scales whenever it is asked."""
    random, (rows, columns) = np.random.default_rng(layer), {"gate_up": (128, 96), "down": (96, 64)}[role]
    shape = (4, rows, columns // 32)
    return random.integers(0, 256, (*shape, 16), np.uint8), random.integers(121, 124, shape, np.uint8)


def _with_mxfp4_values(model):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for layer, role in product(range(2), ("gate_up", "down")):
        values = convert_moe_packed_tensors(*map(torch.tensor, _mxfp4_experts(layer, role)), dtype=torch.float32)
        getattr(model.model.layers[layer].mlp.experts, f"{role}_proj").copy_(values)


def _as_mxfp4(config, tensors):
    for layer, role in product(range(2), ("gate_up", "down")):
        del tensors[name := f"model.layers.{layer}.mlp.experts.{role}_proj"]
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = _mxfp4_experts(layer, role)
    config["quantization_config"] = {"quant_method": "mxfp4"}


def _rope(rule="default", **parameters):
    return {"rope_parameters": {"rope_type": rule, "rope_theta": 500.0, **parameters}}


# fmt: off
_SIZES = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
_PLAIN = _SIZES | {"intermediate_size": 80, "max_position_embeddings": 64}
_LLAMA = _PLAIN | {"num_key_value_heads": 2, "rms_norm_eps": 0.01} | _rope()
_UNGROUPED = _LLAMA | {"num_key_value_heads": 6}
_WIDE_HEADS = _LLAMA | {"head_dim": 32}
# GGUF has no key for the attention scale, so only one case has a scale that does not follow from the head's size.
_GEMMA2 = _WIDE_HEADS | {"sliding_window": 9, "query_pre_attn_scalar": 32}
_GEMMA3 = _GEMMA2 | {"num_hidden_layers": 6, "rope_parameters": {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3e3},
    "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
}}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 3.0, "original_max_position_embeddings": 32}
_LONGROPE = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2.0, 3.0, 4.0, 6.0, 9.0]}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_FALCON = _SIZES | _rope() | {"layer_norm_epsilon": 0.01}
_OPT = _SIZES | {"ffn_dim": 80, "max_position_embeddings": 64}
_BERT = _PLAIN | {"layer_norm_eps": 0.01}
_MODERNBERT = _PLAIN | {"num_hidden_layers": 4, "norm_eps": 0.01, "local_attention": 12, "rope_parameters": {
    "full_attention": {"rope_type": "default", "rope_theta": 3e3},
    "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
}, "cls_token_id": 0, "sep_token_id": 2}
_NOMIC_KEYS = {  # The published configs have these, and llama.cpp's converter asks for them.
    "n_embd": 96, "n_layer": 2, "n_head": 6, "n_inner": 80, "n_positions": 8192, "layer_norm_epsilon": 0.01,
    "activation_function": "swiglu", "causal": False, "prenorm": False, "qkv_proj_bias": False, "mlp_fc1_bias": False,
    "mlp_fc2_bias": False, "rotary_emb_base": 500, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}
_BART = {
    "d_model": 96, "encoder_layers": 3, "decoder_layers": 2, "encoder_attention_heads": 6, "decoder_attention_heads": 6,
    "encoder_ffn_dim": 112, "decoder_ffn_dim": 80, "max_position_embeddings": 64,
}
_T5 = {
    "d_model": 64, "d_kv": 16, "d_ff": 80, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 3,
    "relative_attention_num_buckets": 16, "decoder_start_token_id": 0,
}
_QWEN35 = _WIDE_HEADS | _rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1]) | {
    "num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96,
                "patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64}
_GEMMA4 = _WIDE_HEADS | {"sliding_window": 9, "global_head_dim": 64, "num_hidden_layers": 6, "rope_parameters": {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 3e3},
    "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
}, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": VOCABULARY}
_LFM2 = _PLAIN | _rope() | {
    "num_key_value_heads": 2, "norm_eps": 0.01, "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
}
_GRANITE = _LLAMA | {
    "embedding_multiplier": 7.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 3.0,
}
_GRANITE_HYBRID = _GRANITE | {
    "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 6, "mamba_d_state": 32,
    "mamba_chunk_size": 16, "shared_intermediate_size": 64,
}
_NEMOTRON = {
    "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 80,
    "max_position_embeddings": 64, "layer_norm_epsilon": 0.01, "mamba_num_heads": 4, "mamba_head_dim": 32,
    "n_groups": 2, "ssm_state_size": 32, "chunk_size": 16, "use_mamba_kernels": False,
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5,
}
_LATENT = _UNGROUPED | _SIGMOID_EXPERTS | {
    "kv_lora_rank": 64, "q_lora_rank": 48, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24,
}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
_GPT_OSS = _WIDE_HEADS | _rope("yarn", truncate=False, **_YARN) | {
    "sliding_window": 9, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2,
}
_llama = partial(Case, "LlamaForCausalLM")

CASES = {
    "llama": _llama(_LLAMA),
    "llama-biased-tied": _llama(_WIDE_HEADS | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": _llama(_LLAMA | _rope("linear", factor=3.0)),
    "llama3": _llama(_LLAMA | _rope("llama3", **_LLAMA3), saved={
        "rope_parameters": None, "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA3},
    }),
    "aquila": _llama(_LLAMA, saved={"model_type": "aquila"}),
    "xverse": _llama(_UNGROUPED, saved={"model_type": "xverse"}),
    "yi": _llama(_LLAMA, _as_yi, saved={"rope_parameters": None, "rope_theta": 500.0}),
    "internlm": _llama(_UNGROUPED | {"attention_bias": True} | _rope("dynamic", factor=3.0), saved={
        "model_type": "internlm", "attention_bias": None, "rope_parameters": None,
        "rotary": {"base": 500, "type": "dynamic"},
    }),
    "orion": Case("StableLmForCausalLM", _UNGROUPED | _rope(partial_rotary_factor=1.0) | {"layer_norm_eps": 0.01},
                  saved={"model_type": "orion", "partial_rotary_factor": None}),
    "baichuan2-7b": _llama(
        _UNGROUPED | {"vocab_size": 125696, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2},
        _as_baichuan2, _with_unit_head),
    "baichuan-13b": _llama(_UNGROUPED | {"num_hidden_layers": 40}, _as_baichuan, _with_alibi),
    "minicpm": Case("GraniteForCausalLM", _LLAMA | {
        "embedding_multiplier": 12.0, "residual_multiplier": 1.4 / 2**0.5, "logits_scaling": 3.0,
        "attention_multiplier": 0.25, "tie_word_embeddings": True,
    }, saved={"model_type": "minicpm", "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 32}),
    "chatglm": Case("GlmForCausalLM", _LLAMA | _rope(rope_theta=1e4, partial_rotary_factor=0.5) | {"head_dim": 16},
                    _as_chatglm),
    "mistral": Case("MistralForCausalLM", _LLAMA | {"sliding_window": 9}),
    "mixtral": Case("MixtralForCausalLM", _LLAMA | {"num_local_experts": 8, "num_experts_per_tok": 2}),
    "deepseek-moe": Case("Qwen2MoeForCausalLM", _UNGROUPED | _EXPERTS | {
        "shared_expert_intermediate_size": 64, "mlp_only_layers": [0], "qkv_bias": False,
    }, _as_deepseek, _with_half_open_shared_expert, saved={"sliding_window": None}),
    "qwen2": Case("Qwen2ForCausalLM", _LLAMA),
    "qwen2-window": Case("Qwen2ForCausalLM", _LLAMA | _QWEN_WINDOW, saved={"layer_types": None}),
    "qwen2-yarn": Case("Qwen2ForCausalLM", _LLAMA | {"max_position_embeddings": 2048}
                       | _rope("yarn", factor=4.0, original_max_position_embeddings=512)),
    "qwen3": Case("Qwen3ForCausalLM", _WIDE_HEADS),
    "qwen3-moe": Case("Qwen3MoeForCausalLM", _WIDE_HEADS | _EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-sparse": Case("Qwen3MoeForCausalLM", _WIDE_HEADS | _EXPERTS | {
        "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3],
    }),
    "smolvlm": Case("Idefics3ForConditionalGeneration", {
        "text_config": _LLAMA | {"model_type": "llama", "vocab_size": VOCABULARY, "pad_token_id": 1},
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    }),
    "qwen3-vl": Case("Qwen3VLForConditionalGeneration", {
        "text_config": _WIDE_HEADS | _rope(mrope_section=[6, 5, 5]) | {"vocab_size": VOCABULARY},
        "vision_config": _QWEN_VISION,
    }),
    "qwen3.5": Case("Qwen3_5ForConditionalGeneration", {
        "text_config": _QWEN35 | {"vocab_size": VOCABULARY}, "vision_config": _QWEN_VISION,
    }),
    "qwen3.5-moe": Case("Qwen3_5MoeForCausalLM", _QWEN35 | _SHARED_EXPERT),
    "qwen3-next": Case("Qwen3NextForCausalLM", _QWEN35 | _SHARED_EXPERT | _rope(partial_rotary_factor=0.25)),
    "gemma4-small": Case("Gemma4ForCausalLM", _GEMMA4 | {
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32,
    }),
    "gemma4-moe": Case("Gemma4ForCausalLM", _GEMMA4 | {
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
    }, saved={"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1}),
    "gpt-oss": Case("GptOssForCausalLM", _GPT_OSS, prepare=_with_experts_that_reach_their_limit),
    "gpt-oss-mxfp4": Case("GptOssForCausalLM", _GPT_OSS, _as_mxfp4, _with_mxfp4_values),
    "lfm2": Case("Lfm2ForCausalLM", _LFM2 | {"block_multiple_of": 32}),
    "lfm2-moe": Case("Lfm2MoeForCausalLM", _LFM2 | _EXPERTS | {"num_dense_layers": 1}),
    "granite": Case("GraniteForCausalLM", _GRANITE),
    "granite-moe": Case("GraniteMoeForCausalLM", _GRANITE | {"num_local_experts": 4}),
    "granite-hybrid": Case("GraniteMoeHybridForCausalLM", _GRANITE_HYBRID | {"num_local_experts": 0}),
    "granite-hybrid-moe": Case("GraniteMoeHybridForCausalLM", _GRANITE_HYBRID | {"num_local_experts": 4}),
    "nemotron-h": Case("NemotronHForCausalLM", _NEMOTRON | {"hybrid_override_pattern": "M-*M-"}, saved={
        "layers_block_type": None, "hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5,
        "num_experts_per_tok": None, "n_routed_experts": None,
    }),
    "nemotron3": Case("NemotronHForCausalLM", _NEMOTRON | _SIGMOID_EXPERTS | {
        "hybrid_override_pattern": "ME*EM", "moe_shared_expert_intermediate_size": 64,
    }, saved={"num_hidden_layers": 5}),
    "glm4-moe": Case("Glm4MoeForCausalLM", _WIDE_HEADS | _rope(partial_rotary_factor=0.5) | _SIGMOID_EXPERTS | {
        "attention_bias": True, "use_qk_norm": True, "n_group": 4, "topk_group": 2,
    }, _with_prediction_layer),
    "glm4-flash": Case("Glm4MoeLiteForCausalLM", _LATENT, saved={"first_k_dense_replace": 1}),
    "deepseek-v3": Case("DeepseekV3ForCausalLM", _LATENT | _rope("yarn", mscale=1.0, mscale_all_dim=1.0, **_YARN) | {
        "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1,
    }, saved={"scoring_func": "sigmoid"}),
    "moonlight": Case("DeepseekV3ForCausalLM", _LATENT | {
        "q_lora_rank": None, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    }),
    "ministral3": Case("Ministral3ForCausalLM", _WIDE_HEADS
                       | _rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **_YARN)),
    "smollm3": Case("SmolLM3ForCausalLM", _LLAMA | {"num_hidden_layers": 4}),
    "gemma": Case("GemmaForCausalLM", _WIDE_HEADS, saved={"hidden_act": "gelu"}),
    "gemma2": Case("Gemma2ForCausalLM", _GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
                   saved={"layer_types": None}),
    "gemma3": Case("Gemma3ForCausalLM", _GEMMA3 | {"query_pre_attn_scalar": 20}),
    "gemma3-older-config": Case("Gemma3ForCausalLM", _GEMMA3, saved={
        "layer_types": None, "rope_parameters": None, "rope_theta": 3e3, "rope_local_base_freq": 200.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }),
    "phi2": Case("PhiForCausalLM", _PLAIN | _rope(partial_rotary_factor=0.5) | {"layer_norm_eps": 0.01}),
    "phi3": Case("Phi3ForCausalLM", _LLAMA | {"sliding_window": 9}),
    "phi4-longrope": Case("Phi3ForCausalLM", _LLAMA | {"original_max_position_embeddings": 16}
                          | _rope("longrope", partial_rotary_factor=0.75, **_LONGROPE)),
    "falcon-7b": Case("FalconForCausalLM", _FALCON),
    "falcon-40b": Case("FalconForCausalLM", _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-serial": Case("FalconForCausalLM", _FALCON | {"parallel_attn": False, "multi_query": False, "bias": True}),
    "bloom": Case("BloomForCausalLM", {"hidden_size": 96, "n_layer": 2, "n_head": 6, "layer_norm_epsilon": 0.01}),
    "opt": Case("OPTForCausalLM", _OPT),
    "opt-350m": Case("OPTForCausalLM", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "gpt2": Case("GPT2LMHeadModel", {"n_embd": 96, "n_layer": 2, "n_head": 6, "n_positions": 64}),
    "gpt-neox": Case("GPTNeoXForCausalLM", _PLAIN | _rope(partial_rotary_factor=0.25)),
    "gpt-neox-serial": Case("GPTNeoXForCausalLM", _PLAIN | {"use_parallel_residual": False}),
    "t5": Case("T5ForConditionalGeneration", _T5 | {"relative_attention_max_distance": 32}),
    "flan-t5": Case("T5ForConditionalGeneration", _T5 | {"feed_forward_proj": "gated-gelu",
                                                         "tie_word_embeddings": False},
                    prepare=_with_own_head, saved={"tie_word_embeddings": False, "scale_decoder_outputs": None}),
    "bart": Case("BartForConditionalGeneration", _BART),
    "m2m100": Case("M2M100ForConditionalGeneration", _BART),
    "bert": Case("BertModel", _BERT),
    "bert-masked-lm": Case("BertForMaskedLM", _BERT, _as_tensorflow_export),
    "bert-classifier": Case("BertForSequenceClassification", _BERT | {"num_labels": 3}),
    "roberta-masked-lm": Case("RobertaForMaskedLM", _BERT),
    "xlm-roberta": Case("XLMRobertaModel", _BERT),
    "xlm-roberta-classifier": Case("XLMRobertaForSequenceClassification", _BERT | {"num_labels": 1}),
    "mpnet": Case("MPNetModel", _BERT),
    "mpnet-masked-lm": Case("MPNetForMaskedLM", _BERT),
    "modernbert": Case("ModernBertModel", _MODERNBERT | {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
    "modernbert-masked-lm": Case("ModernBertForMaskedLM", _MODERNBERT | {"classifier_activation": "silu"}, saved={
        "layer_types": None, "rope_parameters": None, "global_rope_theta": 3e3, "local_rope_theta": 200.0,
    }),
    "modernbert-classifier": Case("ModernBertForSequenceClassification", _MODERNBERT | {"num_labels": 1}),
    "nomic": Case("NomicBertModel", _BERT | _rope(), lambda config, _: config.update(_NOMIC_KEYS)),
    "embedding-gemma": Case("Gemma3TextModel", _GEMMA3 | {"use_bidirectional_attention": True, "sliding_window": 12}),
    "embedding-gemma-causal": Case("Gemma3TextModel", _GEMMA3),
    "qwen3-embedding": Case("Qwen3Model", _WIDE_HEADS, saved={
        "architectures": ["Qwen3ForCausalLM"], "_name_or_path": "Qwen/Qwen3-Embedding-0.6B",
    }),
    "qwen3-reranker": Case("Qwen3ForCausalLM", _WIDE_HEADS, saved={"_name_or_path": "Qwen/Qwen3-Reranker-0.6B"}),
    "qwen3-reranker-classifier": Case("Qwen3ForSequenceClassification", _WIDE_HEADS | {"num_labels": 1},
                                      saved={"_name_or_path": "Qwen3-Reranker-0.6B-seq-cls"}),
}
# fmt: on


def build(name, folder, config=(), saved=()):
    """Saves the case's model in the folder, and gives what transformers makes of TOKENS. The rest changes the case."""
    import torch
    import transformers

    case = CASES[name]
    case = replace(case, config=case.config | dict(config), saved=case.saved | dict(saved))
    model_class = getattr(transformers, case.model_class)
    settings = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2} | case.config
    config = model_class.config_class(**json.loads(json.dumps(settings)), attn_implementation="eager")
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        _randomize(model)
        arguments = (case.prepare and case.prepare(model)) or {}
        tokens, source, types = (torch.tensor(ids)[None] for ids in (TOKENS, SOURCE, TOKEN_TYPES))
        if config.is_encoder_decoder:
            tokens, arguments = source, {"decoder_input_ids": tokens}
        elif hasattr(config, "type_vocab_size"):
            arguments = {"token_type_ids": types}
        expected = model(tokens, **arguments)[0].numpy()
    model.save_pretrained(folder)

    saved = json.loads((folder / "config.json").read_text()) | case.saved
    saved = {key: value for key, value in saved.items() if value is not None or key not in case.saved}
    if case.rearrange:
        tensors = load_file(folder / "model.safetensors")
        case.rearrange(saved, tensors)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(saved))
    return expected.reshape(-1, expected.shape[-1])


def add_tokenizer(folder):
    """Each token is one letter."""
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.BPE({chr(0x100 + token): token for token in range(VOCABULARY)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))


def _randomize(model):
    """No gain stays 1 and no bias 0, or a spec that left it out would pass."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, 1.0 if "relative" in name else weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias", "e_score_correction_bias")):
            buffer.normal_(1, 0.2)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()


def spec_of(checkpoint, spec_file=None):
    return resolve_spec(
        checkpoint.convention,
        checkpoint.architecture,
        checkpoint.config,
        checkpoint.tensors,
        spec_file,
        read_purpose(checkpoint),
    )


def run(spec, checkpoint, backend=graphs.REFERENCE):
    """Our result for TOKENS in F32. A decoder takes most of them at once, and the rest one by one from its cache."""
    graph = record_forward(spec, TensorFinder(spec.tensors, checkpoint.tensors))
    runner = graphs.load(backend, graph, {w: Encoding("F32") for w in graph.weights() if len(w.shape) == 2}, blocks=8)
    if spec.config.network == "encoder":
        only_row = {"classifier": [0], "normed_classifier": [0], "last_token_classifier": [len(TOKENS) - 1]}
        rows = only_row.get(spec.config.head, range(len(TOKENS)))
        return runner.encode(graphs.encoder_batch([TOKENS], token_types=TOKEN_TYPES, output_rows=rows))
    cache = CacheManager(graph.cache_groups, graphs.pools_for(graph, "F32", 8), has_encoder=bool(graph.encoder))
    scheduler, logits = Scheduler(cache, max_running=1), []
    scheduler.add(sequence := Sequence(TOKENS[:_PREFILLED], SOURCE if graph.encoder else (), is_scored=True))
    for token in [*TOKENS[_PREFILLED:], None]:
        step = scheduler.schedule(prefill_budget=2 * _PREFILLED)
        prepare_cache(runner, cache, step)
        sampling = SamplingMetadata([scoring(0)] * sequence.pending, keep_logits=True)
        logits.append(runner.run(to_batch(cache, step, sampling)).logits)
        scheduler.commit(step)
        if token is not None:
            sequence.append(token)
    return np.concatenate(logits)


def assert_same(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
