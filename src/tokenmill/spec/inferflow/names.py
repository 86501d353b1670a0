"""From Inferflow's standard tensor names to our roles."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tokenmill.spec.files import Rules

_ATTENTION = {"wq": "query", "wk": "key", "wv": "value", "wo": "attention_output"}
_ATTENTION |= dict.fromkeys(("pre_norm", "post_norm"), "attention_norm")
_FEED_FORWARD = {"w1": "gate", "w2": "down", "w3": "up"}
_ROLES = {
    "token_embeddings": "token_embedding",
    "pos_embeddings": "position_embedding",
    "token_type_embeddings": "token_type_embedding",
    "input_norm": "embedding_norm",
    "input_transform": "project_in",
    "output_norm": "output_norm",
    "output_transform": "project_out",
    "output_transform.post_norm": "head_norm",
    "output": "head",
    "{i}.self_attn.qkv": "query_key_value",
    "{i}.feed_forward.pre_norm": "feed_forward_norm",
    "{i}.feed_forward.post_norm": "feed_forward_norm",
    "{i}.moe.gate": "router",
    **{f"{{i}}.self_attn.{name}": role for name, role in _ATTENTION.items()},
    **{f"{{i}}.cross_attn.{name}": f"cross_{role}" for name, role in _ATTENTION.items()},
    **{f"{{i}}.feed_forward.{name}": role for name, role in _FEED_FORWARD.items()},
    **{f"{{i}}.moe.expert.{{j}}.{name}": f"expert_{role}" for name, role in _FEED_FORWARD.items()},
    **{f"{{i}}.moe.shared_expert.{name}": f"shared_{role}" for name, role in _FEED_FORWARD.items()},
}
_STANDARD_NAME = re.compile(r"(enc\.|dec\.|)(.+)\.(weight|bias)")
_SUFFIXES = (".weight", ".bias")
_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
# Inferflow's built-in names beyond those of the family that its type starts from.
_MORE_NAMES = {
    "layers.{layer}.self_attn.W_pack": "query_key_value",
    "layers.{layer}.self_attn.out_proj": "attention_output",
}


def role_of(standard_name: str, structure: Mapping[str, Any]) -> str | None:
    """With its suffix, as in `query.bias`."""
    parts = _STANDARD_NAME.fullmatch(standard_name)
    if not parts or not (role := _ROLES.get(parts[2])):
        return None
    if parts[2] == "{i}.self_attn.post_norm" and not structure["is_attn_post_as_residual"]:
        role = "feed_forward_norm"
    if role == "project_out" and structure["type"].endswith(("encoder_only", "bert")):
        role = "head_transform"
    is_source = parts[1] == "enc." and structure["type"].endswith("encoder_decoder")
    return f"{'encoder_' * is_source}{role}.{parts[3]}"


def find_roles(structure: Mapping[str, Any], built_in: Rules, tensors: Collection[str]) -> dict[str, list[str]]:
    """The stored names of each role that the checkpoint has, with {layer} and {expert} for their numbers."""
    renamed = structure["tensor_name_pre_mapping"]
    stored = {_pattern(renamed.get(name, name)): _pattern(name) for name in tensors}
    meanings = _built_in_meanings(built_in, structure["type"].endswith("encoder_decoder"))
    for name, standard_name in structure["tensor_name_mapping"].items():
        meanings[name.replace("{i}", "{layer}").replace("{j}", "{expert}")] = role_of(standard_name, structure) or ""
    prefixes = list(built_in.name_lists.get("prefixes", [""]))
    prefixes += [outer + structure["tensor_name_prefix"] for outer in prefixes]
    roles: dict[str, list[str]] = {}
    for name, pattern in stored.items():
        spellings = (name, *(name.removeprefix(prefix) for prefix in prefixes))
        if role := next((meanings[each] for each in spellings if each in meanings), None):
            roles.setdefault(role, []).append(pattern)
    return roles


def _built_in_meanings(built_in: Rules, two_stacks: bool) -> dict[str, str]:
    meanings = {name + end: role + end for name, role in _MORE_NAMES.items() for end in _SUFFIXES}
    for role, names in built_in.roles.items():
        for name in [names] if isinstance(names, str) else names:
            for suffix in ("",) if "." in role else _SUFFIXES:
                meanings[name.replace("{stack}", "encoder") + suffix] = "encoder_" * two_stacks + role + suffix
                meanings[name.replace("{stack}", "decoder") + suffix] = role + suffix
    return meanings


def _pattern(name: str) -> str:
    return _NUMBER.sub("{expert}", _NUMBER.sub("{layer}", name, count=1), count=1)
