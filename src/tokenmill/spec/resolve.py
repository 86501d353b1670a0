"""Finds a checkpoint's family and fills in its blocks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.errors import ModelError, TensorsNeededError
from tokenmill.spec.files import TOWERS, Rules, known_architectures, read_rules, read_spec_text
from tokenmill.spec.kinds import MAX_SIZE
from tokenmill.spec.layers import cache_layer
from tokenmill.spec.schema import ModelConfig, ModelSpec, TensorNames
from tokenmill.spec.values import BlockValues
from tokenmill.types.tensor import StoredTensor

MAX_EXPERTS = 2**16  # in all layers together
MAX_RELATIVE_DISTANCE = 2**16
MAX_CONVOLUTION_TAPS = 16


def resolve_spec(
    convention: str,
    architecture: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, StoredTensor],
    spec_file: Path | None = None,
    purpose: str | None = None,
) -> ModelSpec:
    """`spec_file` is a user's own spec, in our form or Inferflow's.

    `purpose` tells an embedder or a reranker from the generator whose config it shares.
    """
    file, rules = _find_rules(convention, architecture, config, tensors, spec_file, purpose)
    return _resolve(file, rules, convention, architecture, config, tensors, spec_file)


def resolve_tower(
    convention: str, architecture: str, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> ModelSpec:
    """`architecture` is the whole model's type in config.json, or an mmproj file's projector type."""
    known = known_architectures(convention, TOWERS)
    if not (file := known.get(architecture)):
        raise ModelError(f"The vision tower {architecture!r:.80} is not supported. Those that are: {', '.join(known)}.")
    return _resolve(file, read_rules(file, convention), convention, architecture, config, tensors, None)


def _resolve(
    file: Path,
    rules: Rules,
    convention: str,
    architecture: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, StoredTensor],
    spec_file: Path | None,
) -> ModelSpec:
    values = BlockValues(rules.blocks, architecture, config, tensors)
    found = values.all()
    problems = values.problems + [
        f"{values.spelled(key)} = {setting!r:.80} is not supported (only {value!r} is)"
        for key, value in rules.only.items()
        if (setting := values.setting(key)) not in (None, value)
    ]
    if problems := problems or _contradictions(ModelConfig(**found)):
        remedy = (
            f"Check the model's config and the [blocks] and [{convention}.blocks] that {file} gives."
            if file == spec_file
            else "Check that its files are the publisher's own, or choose another model."
        )
        # A user's spec may take a size from a tensor, which the families' own files do only as a second choice.
        kind = TensorsNeededError if file == spec_file and values.missed_tensors else ModelError
        raise kind(f"This {architecture} model cannot be run as configured: {'; '.join(problems)}. {remedy}")
    roles = {role: (names,) if isinstance(names, str) else tuple(names) for role, names in rules.roles.items()}
    lists = {key: tuple(value) for key, value in rules.name_lists.items()}
    model = ModelConfig(**found)
    lists["ignored"] = _for_extra_layers(lists.get("ignored", ()), model)
    return ModelSpec(file.stem, model, TensorNames(roles=roles, **lists))


def _for_extra_layers(patterns: tuple[str, ...], model: ModelConfig) -> tuple[str, ...]:
    extra_layers = range(model.layers, model.layers + model.extra_layers)
    filled = (pattern.replace("{extra_layer}", str(layer)) for pattern in patterns for layer in extra_layers)
    return tuple(dict.fromkeys([*patterns, *filled]))


def _find_rules(
    convention: str,
    architecture: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, StoredTensor],
    spec_file: Path | None,
    purpose: str | None,
) -> tuple[Path, Rules]:
    known = known_architectures(convention)
    # Where a family goes by its class, that counts first: MiniCPM with "model_type": "llama" would load, and be wrong.
    classes = config.get("architectures")
    class_name = str(classes[0]) if isinstance(classes, list) and classes else ""
    family = known.get(class_name) or known.get(f"{architecture}:{purpose}") or known.get(architecture)
    if spec_file:
        from tokenmill.spec import inferflow

        text = read_spec_text(spec_file)
        if spec_file.suffix.lower() != ".json" and not inferflow.is_specification(text):
            return spec_file, read_rules(spec_file, convention)
        structure = inferflow.read_structure(spec_file, text)
        # A family's own file knows what Inferflow's form cannot say, and what some of its predefined specs get wrong.
        if not family:
            return spec_file, inferflow.translate(spec_file, structure, convention, tensors.keys())
    if not family and convention == "hf" and architecture in ("", class_name):
        found = f", and the class {architecture!r:.80} is not that of a known family" if architecture else ""
        raise ModelError(
            f"The model's config names no model_type{found}. "
            "Use the publisher's own config.json, or describe the network in a file for --spec."
        )
    if not family:
        choices = sorted((name for name in known if ":" not in name), key=str.lower)
        raise ModelError(
            f"The architecture {architecture!r:.80} is not supported. "
            f"Describe it in a file for --spec, or choose one of: {', '.join(choices)}."
        )
    return family, read_rules(family, convention)


def _contradictions(model: ModelConfig) -> list[str]:
    heads, rotary = model.heads, model.positions == "rotary"
    head_dim = model.unwindowed_head_dim if model.rope_window_theta else min(model.head_dim, model.unwindowed_head_dim)
    group_size = model.experts // model.expert_groups
    is_hybrid = model.recurrent_layers or model.layers_without_mixer or model.layers_without_feed_forward
    factor_counts = {len(model.rope_short_factors), len(model.rope_long_factors)}
    checks = {
        f"{heads} heads cannot share {model.kv_heads} KV heads evenly": heads % model.kv_heads,
        f"{heads} heads cannot share {model.unwindowed_kv_heads} KV heads evenly": heads % model.unwindowed_kv_heads,
        **{
            f"{heads} heads of size {size} are not usable": heads * size > MAX_SIZE
            for size in (model.head_dim, model.unwindowed_head_dim)
        },
        f"{model.rope_window_dim} rotary dimensions do not suit a window's heads": rotary
        and model.rope_window_theta
        and (model.rope_window_dim % 2 or model.rope_window_dim > model.head_dim),
        f"{model.rope_dim} rotary dimensions do not suit heads of {head_dim}": rotary
        and (model.rope_dim % 2 or model.rope_dim > head_dim),
        f"longrope needs {model.rope_dim // 2} short and as many long factors": model.rope_rule == "longrope"
        and not model.rope_stored_factors
        and factor_counts != {model.rope_dim // 2},
        f"{model.rope_rule} needs a base and an original context above 1": model.rope_rule in ("yarn", "longrope")
        and min(model.rope_theta, model.rope_original_context) <= 1,
        f"{model.experts_per_token} of {model.experts} experts cannot be chosen": model.experts
        and not 0 < model.experts_per_token <= model.experts,
        f"its layers have more than {MAX_EXPERTS} experts": model.experts * model.layers > MAX_EXPERTS,
        f"{model.expert_groups_per_token} of {model.expert_groups} groups of experts cannot be chosen": model.experts
        and model.expert_groups > 1
        and (
            model.experts % model.expert_groups
            or model.expert_groups_per_token > model.expert_groups
            or group_size < max(2, model.experts_per_token / model.expert_groups_per_token)
        ),
        "experts have expert_bias, and not feed_forward_bias": model.experts and model.feed_forward_bias,
        "experts beside a dense MLP need norms around the branch": model.experts_beside_dense
        and model.norm_placement != "around",
        "clamped_swiglu needs a gate": model.activation == "clamped_swiglu" and not model.gated,
        "only a plain decoder can have recurrent layers, half layers or shared caches": (
            is_hybrid or model.shared_kv_layers
        )
        and (model.network != "decoder" or model.branches != "serial"),
        "latent attention needs a decoder, heads that are partly rotated, and no window, bias or shared cache": (
            model.latent_dim
        )
        and (
            not (model.network == "decoder" and rotary and model.rope_dim < model.head_dim)
            or any((model.window, model.attention_bias, model.shared_kv_layers))
        ),
        "no layer has a mixer": len(model.layers_without_mixer) >= model.layers,
        "a layer has neither a mixer nor a feed-forward part": model.layers_without_mixer
        & model.layers_without_feed_forward,
        "a layer is to share a cache that no earlier layer has": any(
            cache_layer(model, layer) is None for layer in range(model.layers)
        ),
        f"{model.recurrent_heads} recurrent heads cannot share {model.recurrent_key_heads} key heads evenly": (
            model.recurrent_heads % model.recurrent_key_heads
        ),
        "its recurrent state is too large": model.recurrent_heads * model.recurrent_key_dim * model.recurrent_value_dim
        > MAX_SIZE,
        f"a convolution has more than {MAX_CONVOLUTION_TAPS} taps": model.convolution_taps > MAX_CONVOLUTION_TAPS,
        "Mamba-2's groups must be a multiple of 32 wide": model.recurrent_mixer == "mamba2"
        and model.recurrent_key_heads > 1
        and model.recurrent_heads // model.recurrent_key_heads * model.recurrent_value_dim % 32,
        "layer scales need norms around the branches": model.layer_scales and model.norm_placement != "around",
        "parallel branches need their norms before them, and no encoder": model.branches != "serial"
        and (model.norm_placement != "before" or model.network == "encoder_decoder"),
        "an output scale cannot precede a norm around a branch": model.norm_placement == "around"
        and {model.attention_output_scale, model.feed_forward_output_scale} != {1},
        "a causal encoder must stand alone, and have no relative positions": model.causal_encoder
        and (model.network != "encoder" or model.positions == "relative" or model.relative_bias),
        f"the head {model.head} does not suit this encoder's attention": model.head != "none"
        and (model.head in ("last_token_classifier", "next_token")) != model.causal_encoder,
        "an image needs a mean and a deviation for each of three colours": (
            {len(model.image_mean), len(model.image_deviation)} != {3}
        ),
        f"images of {model.image_size} pixels cannot be cut into whole tokens": model.image_fit in ("square", "tiles")
        and (model.image_size < model.patch_size or model.image_size // model.patch_size % model.merge_size),
        f"heads of {model.head_dim} cannot turn by two axes": model.patch_rope != "none" and model.head_dim % 4,
        "clipped projections need a gate, and norms around the branches": model.clipped_projections
        and not (model.gated and model.norm_placement == "around"),
        "only an encoder has a choice of head": model.head != "none" and model.network != "encoder",
        f"the start token {model.start_token} is not in the vocabulary": model.start_token >= model.vocab_size,
        f"sinusoidal positions do not suit a width of {model.width}": model.positions.startswith("sinusoidal")
        and (model.width % 2 or model.width < 4),
        f"{model.relative_buckets} buckets cannot cover a distance of {model.relative_max_distance}": not (
            2 <= model.relative_buckets // 2 < model.relative_max_distance <= MAX_RELATIVE_DISTANCE
        ),
    }
    return [problem for problem, found in checks.items() if found]
