"""Finds a checkpoint's family and fills in its blocks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.errors import ModelError, TensorsNeededError
from tokenmill.spec.files import Rules, known_architectures, read_rules, read_spec_text
from tokenmill.spec.kinds import MAX_SIZE
from tokenmill.spec.schema import Blocks, ModelSpec, TensorNames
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
    if problems := problems or _contradictions(Blocks(**found)):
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
    return ModelSpec(file.stem, Blocks(**found), TensorNames(roles=roles, **lists))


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


def _contradictions(blocks: Blocks) -> list[str]:
    heads, head_dim, rotary = blocks.heads, blocks.head_dim, blocks.positions == "rotary"
    factor_counts = {len(blocks.rope_short_factors), len(blocks.rope_long_factors)}
    checks = {
        f"{heads} heads cannot share {blocks.kv_heads} KV heads evenly": heads % blocks.kv_heads,
        f"{heads} heads of size {head_dim} are not usable": heads * head_dim > MAX_SIZE,
        f"{blocks.rope_dim} rotary dimensions do not suit heads of {head_dim}": rotary
        and (blocks.rope_dim % 2 or blocks.rope_dim > head_dim),
        f"longrope needs {blocks.rope_dim // 2} short and as many long factors": blocks.rope_rule == "longrope"
        and not blocks.rope_stored_factors
        and factor_counts != {blocks.rope_dim // 2},
        f"{blocks.rope_rule} needs a base and an original context above 1": blocks.rope_rule in ("yarn", "longrope")
        and min(blocks.rope_theta, blocks.rope_original_context) <= 1,
        f"{blocks.experts_per_token} of {blocks.experts} experts cannot be chosen": blocks.experts
        and not 0 < blocks.experts_per_token <= blocks.experts,
        f"its layers have more than {MAX_EXPERTS} experts": blocks.experts * blocks.layers > MAX_EXPERTS,
        "experts must be gated, with no bias, output scale or fused gate": blocks.experts
        and (
            not blocks.gated or blocks.feed_forward_bias or blocks.fused_gate or blocks.feed_forward_output_scale != 1
        ),
        "parallel branches need their norms before them, and no encoder": blocks.branches != "serial"
        and (blocks.norm_placement != "before" or blocks.network == "encoder_decoder"),
        "an output scale cannot precede a norm around a branch": blocks.norm_placement == "around"
        and {blocks.attention_output_scale, blocks.feed_forward_output_scale} != {1},
        "only an encoder has a choice of head": blocks.head != "none" and blocks.network != "encoder",
        f"the start token {blocks.start_token} is not in the vocabulary": blocks.start_token >= blocks.vocab_size,
        f"sinusoidal positions do not suit a width of {blocks.width}": blocks.positions.startswith("sinusoidal")
        and (blocks.width % 2 or blocks.width < 4),
        f"{blocks.relative_buckets} buckets cannot cover a distance of {blocks.relative_max_distance}": not (
            2 <= blocks.relative_buckets // 2 < blocks.relative_max_distance <= MAX_RELATIVE_DISTANCE
        ),
    }
    return [problem for problem, found in checks.items() if found]
