"""Finds a checkpoint's family and fills in its blocks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.errors import ModelError, TensorsNeededError
from tokenmill.spec.files import Rules, known_architectures, read_rules, read_spec_text
from tokenmill.spec.kinds import MAX_SIZE
from tokenmill.spec.schema import ModelConfig, ModelSpec, TensorNames
from tokenmill.spec.values import BlockValues
from tokenmill.types.tensor import StoredTensor

MAX_EXPERTS = 2**16  # in all layers together
MAX_RELATIVE_DISTANCE = 2**16


def resolve_spec(
    convention: str,
    architecture: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, StoredTensor],
    spec_file: Path | None = None,
) -> ModelSpec:
    """`spec_file` is a user's own spec, in our form or Inferflow's."""
    file, rules = _find_rules(convention, architecture, config, tensors, spec_file)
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
    return ModelSpec(file.stem, ModelConfig(**found), TensorNames(roles=roles, **lists))


def _find_rules(
    convention: str,
    architecture: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, StoredTensor],
    spec_file: Path | None,
) -> tuple[Path, Rules]:
    known = known_architectures(convention)
    # Where a family goes by its class, that counts first: MiniCPM with "model_type": "llama" would load, and be wrong.
    classes = config.get("architectures")
    class_name = str(classes[0]) if isinstance(classes, list) and classes else ""
    family = known.get(class_name) or known.get(architecture)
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
        raise ModelError(
            f"The architecture {architecture!r:.80} is not supported. "
            f"Describe it in a file for --spec, or choose one of: {', '.join(sorted(known, key=str.lower))}."
        )
    return family, read_rules(family, convention)


def _contradictions(model: ModelConfig) -> list[str]:
    heads, head_dim, rotary = model.heads, model.head_dim, model.positions == "rotary"
    factor_counts = {len(model.rope_short_factors), len(model.rope_long_factors)}
    checks = {
        f"{heads} heads cannot share {model.kv_heads} KV heads evenly": heads % model.kv_heads,
        f"{heads} heads of size {head_dim} are not usable": heads * head_dim > MAX_SIZE,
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
        "experts must be gated, with no bias, output scale or fused gate": model.experts
        and (not model.gated or model.feed_forward_bias or model.fused_gate or model.feed_forward_output_scale != 1),
        "parallel branches need their norms before them, and no encoder": model.branches != "serial"
        and (model.norm_placement != "before" or model.network == "encoder_decoder"),
        "an output scale cannot precede a norm around a branch": model.norm_placement == "around"
        and {model.attention_output_scale, model.feed_forward_output_scale} != {1},
        "only an encoder has a choice of head": model.head != "none" and model.network != "encoder",
        f"the start token {model.start_token} is not in the vocabulary": model.start_token >= model.vocab_size,
        f"sinusoidal positions do not suit a width of {model.width}": model.positions.startswith("sinusoidal")
        and (model.width % 2 or model.width < 4),
        f"{model.relative_buckets} buckets cannot cover a distance of {model.relative_max_distance}": not (
            2 <= model.relative_buckets // 2 < model.relative_max_distance <= MAX_RELATIVE_DISTANCE
        ),
    }
    return [problem for problem, found in checks.items() if found]
