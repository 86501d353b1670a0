"""Reads from a model's sentence-transformers files how its token vectors become one embedding."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.checkpoint import filenames
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import damaged, parse_json_value, read_json, read_text
from tokenmill.errors import ModelError

# Each mode with its switch in older files, in the order in which several are concatenated.
_MODE_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_MODULES = ("Transformer", "Pooling", "Normalize")


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """The defaults are what sentence-transformers assumes for a model without its files."""

    pooling: tuple[str, ...] = ("mean",)
    normalize: bool = False
    max_tokens: int | None = None
    lowercase: bool = False
    prompt: str = ""  # It goes before every text.


def read_pipeline(checkpoint: Checkpoint) -> Pipeline:
    files = checkpoint.sentence_files
    if checkpoint.convention == "gguf":
        mode = _GGUF_MODES.get(checkpoint.config.get(f"{checkpoint.architecture}.pooling_type", 0), "mean")
        return Pipeline(pooling=(mode,), normalize=True)  # llama.cpp serves such a model in the same way.
    if filenames.SENTENCE_MODULES not in files:
        return Pipeline()
    folders = _module_folders(files[filenames.SENTENCE_MODULES], checkpoint.name)
    pooling_name = f"{folders['Pooling']}/{filenames.CONFIG}"
    if pooling_name not in files:
        raise ModelError(f"{checkpoint.name} lacks {pooling_name}, which its modules.json names. Download it again.")
    pooling = read_json(files[pooling_name])
    text, general = (read_json(files[name]) if name in files else {} for name in filenames.SENTENCE_SETTINGS)
    prompt = _default_prompt(general)
    if prompt and pooling.get("include_prompt") is False:
        raise ModelError(f"{checkpoint.name} pools without its prompt (include_prompt), which is not supported.")
    max_tokens = text.get("max_seq_length")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise damaged(files[filenames.SENTENCE_SETTINGS[0]], "its max_seq_length is not a number of tokens")
    return Pipeline(
        pooling=_pooling_modes(pooling, files[pooling_name]),
        normalize="Normalize" in folders,
        max_tokens=max_tokens,
        lowercase=bool(text.get("do_lower_case")),
        prompt=prompt,
    )


def _module_folders(path: Path, model_name: str) -> dict[str, object]:
    modules = parse_json_value(read_text(path), path)
    if not isinstance(modules, list) or not all(
        isinstance(m, dict) and isinstance(m.get("type"), str) for m in modules
    ):
        raise damaged(path, "it is not a list of modules with their types")
    # Another package's class of the same name may compute anything, so it keeps its full name.
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in (module["type"] for module in modules)
    ]
    if tuple(kinds) not in (_MODULES, _MODULES[:2]):
        raise ModelError(
            f"{model_name} is made of the sentence-transformers modules {', '.join(kinds) or '(none)'}. "
            "Only Transformer, then Pooling, then optionally Normalize are supported."
        )
    return {kind: module.get("path") for kind, module in zip(kinds, modules, strict=True)}


def _pooling_modes(config: dict[str, Any], path: Path) -> tuple[str, ...]:
    given = config.get("pooling_mode") or [mode for mode, switch in _MODE_SWITCHES.items() if config.get(switch)]
    modes = tuple(map(str, given if isinstance(given, list) else [given]))
    if not modes or not _MODE_SWITCHES.keys() >= set(modes):
        found = ", ".join(modes) or "no mode"
        raise ModelError(f"{path} asks for pooling by {found}. The supported modes are {', '.join(_MODE_SWITCHES)}.")
    return modes


def _default_prompt(config: dict[str, Any]) -> str:
    prompts, name = config.get("prompts"), config.get("default_prompt_name")
    return str(prompts.get(name) or "") if isinstance(prompts, dict) and isinstance(name, str) else ""
