"""Reads from a model's sentence-transformers files how its token vectors become one embedding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenmill.checkpoint import filenames
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.dense import Dense, read_dense, read_gguf_dense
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
_GGUF_RANKING = 4
# Some models' files do not hold the prompts that their publishers prescribe, and no GGUF file does.
_PUBLISHED_PROMPTS = {
    "nomic-embed-text": {"query": "search_query: ", "document": "search_document: "},
    "embeddinggemma": {"query": "task: search result | query: ", "document": "title: none | text: "},
    "qwen3-embedding": {
        "query": "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"
    },
}


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """The defaults are what sentence-transformers assumes for a model without its files."""

    pooling: tuple[str, ...] = ("mean",)
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    max_tokens: int | None = None
    lowercase: bool = False
    prompt: str = ""  # It goes before every text for which no other is chosen.
    prompts: Mapping[str, str] = field(default_factory=dict)  # These can be chosen by name.
    pools_prompt: bool = True  # A model that leaves its prompt out of the pooling can only be used without one.


def read_purpose(checkpoint: Checkpoint) -> Literal["embed", "rerank"] | None:
    """Says what a model was made for, as far as anything but its network shows that."""
    pooling_type = _gguf_pooling_type(checkpoint)
    if pooling_type in _GGUF_MODES or any("Pooling/" in name for name in checkpoint.sentence_files):
        return "embed"
    if pooling_type == _GGUF_RANKING or _is_named(checkpoint, "qwen3-reranker"):
        return "rerank"
    return "embed" if _is_named(checkpoint, "qwen3-embedding") else None


def read_pipeline(checkpoint: Checkpoint, width: int, *, is_causal: bool) -> Pipeline:
    """`width` is that of the tokens' vectors. If the model `is_causal`, only its last token has seen the whole text."""
    published = next((each for name, each in _PUBLISHED_PROMPTS.items() if _is_named(checkpoint, name)), {})
    usual_mode = "lasttoken" if is_causal else "mean"
    if checkpoint.convention == "gguf":  # This is how llama.cpp serves it.
        mode, dense = _GGUF_MODES.get(_gguf_pooling_type(checkpoint), usual_mode), read_gguf_dense(checkpoint)
        pipeline = Pipeline(pooling=(mode,), dense=dense, normalize=True, prompts=_prompts({}, published))
    elif filenames.SENTENCE_MODULES in checkpoint.sentence_files:
        pipeline = _read_modules(checkpoint, published)
    else:
        pipeline = Pipeline(pooling=(usual_mode,), prompts=_prompts({}, published))
    width *= len(pipeline.pooling)
    for layer in pipeline.dense:
        if layer.matrix.shape[1:] != (width,):
            raise ModelError(
                f"{checkpoint.name} has a Dense module of the shape {list(layer.matrix.shape)}, which cannot take "
                f"{width} values. Check that its files belong together."
            )
        width = len(layer.matrix)
    return pipeline


def _gguf_pooling_type(checkpoint: Checkpoint) -> int:
    given = checkpoint.config.get(f"{checkpoint.architecture}.pooling_type")
    return given if isinstance(given, int) else 0


def _is_named(checkpoint: Checkpoint, part: str) -> bool:
    names = (checkpoint.name, *map(checkpoint.config.get, ("_name_or_path", "general.name")))
    return any(part in str(name).lower().replace("_", "-").replace(" ", "-") for name in names)


def _read_modules(checkpoint: Checkpoint, published: Mapping[str, str]) -> Pipeline:
    files = checkpoint.sentence_files
    folders = _module_folders(files[filenames.SENTENCE_MODULES], checkpoint.name)
    pooling_name = f"{folders['Pooling'][0]}/{filenames.CONFIG}"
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
        dense=tuple(read_dense(checkpoint, folder) for folder in folders.get("Dense", ())),
        normalize="Normalize" in folders,
        max_tokens=max_tokens,
        lowercase=bool(text.get("do_lower_case")),
        prompt=prompt,
        prompts=_prompts(general, published),
        pools_prompt=pooling.get("include_prompt") is not False,
    )


def _module_folders(path: Path, model_name: str) -> dict[str, list[str]]:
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
    expected = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]
    if kinds not in (expected, [*expected, "Normalize"]):
        raise ModelError(
            f"{model_name} is made of the sentence-transformers modules {', '.join(kinds) or '(none)'}. "
            "Only Transformer, then Pooling, then any Dense, then optionally Normalize are supported."
        )
    folders: dict[str, list[str]] = {}
    for kind, module in zip(kinds, modules, strict=True):
        folders.setdefault(kind, []).append(str(module.get("path")))
    return folders


def _pooling_modes(config: dict[str, Any], path: Path) -> tuple[str, ...]:
    given = config.get("pooling_mode") or [mode for mode, switch in _MODE_SWITCHES.items() if config.get(switch)]
    modes = tuple(map(str, given if isinstance(given, list) else [given]))
    if not modes or not _MODE_SWITCHES.keys() >= set(modes):
        found = ", ".join(modes) or "no mode"
        raise ModelError(f"{path} asks for pooling by {found}. The supported modes are {', '.join(_MODE_SWITCHES)}.")
    return modes


def _prompts(config: dict[str, Any], published: Mapping[str, str]) -> dict[str, str]:
    """There is always one for `query` and one for `document`, which may be empty."""
    given = config.get("prompts")
    own = {name: str(text or "") for name, text in given.items()} if isinstance(given, dict) else {}
    prompts, default = own if any(own.values()) else dict(published), _default_prompt(config)
    for_documents = [prompts[name] for name in ("document", "passage", "corpus") if name in prompts] or [default]
    return {"query": default} | prompts | {"document": next(filter(None, for_documents), "")}


def _default_prompt(config: dict[str, Any]) -> str:
    prompts, name = config.get("prompts"), config.get("default_prompt_name")
    return str(prompts.get(name) or "") if isinstance(prompts, dict) and isinstance(name, str) else ""
