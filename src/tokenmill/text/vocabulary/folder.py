"""A vocabulary in the files of a Hugging Face folder, with the settings and the chat template beside it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from tokenmill.checkpoint import Checkpoint
from tokenmill.checkpoint.filenames import SENTENCEPIECE_FILES
from tokenmill.checkpoint.files import read_json, read_text
from tokenmill.errors import ModelError
from tokenmill.text.vocabulary import Vocabulary, algorithms
from tokenmill.text.vocabulary.publishers import CHATGLM_SPELLINGS, appended_tokens
from tokenmill.text.vocabulary.sentencepiece import read_sentencepiece

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_ROBERTA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# In these families the tokenizer puts two tokens around a text without any file saying so.
_FRAMES = {
    **dict.fromkeys(("roberta", "bart", "xlm-roberta"), ("bos_token", "eos_token")),
    **dict.fromkeys(("t5", "mt5", "m2m_100"), (None, "eos_token")),
}
# These were trained on text without spaces at its ends, which their older tokenizer.json files fail to drop.
_TRIMMING = ("t5", "mt5", "xlm-roberta")
# These number their tokens as fairseq does, which is not the order of their SentencePiece file.
_RENUMBERED = ("xlm-roberta", "camembert", "m2m_100")


def read_folder_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    files, architecture = checkpoint.tokenizer_files, checkpoint.architecture

    def optional_json(name: str) -> dict[str, Any]:
        return read_json(files[name]) if name in files else {}

    settings = optional_json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # That key has replaced the two files below.
        settings |= optional_json("special_tokens_map.json")
        added = optional_json("added_tokens.json")
        settings["added_tokens_decoder"] = {token_id: {"content": token} for token, token_id in added.items()}

    backend, defaults = _read_backend(files, settings)
    if any(name in files for name in SENTENCEPIECE_FILES):
        _append_tokens(backend, settings, checkpoint)
    named = {name: token for name, token in defaults.items() if backend.token_to_id(token) is not None}
    named |= {
        name: _spelling(token) for name, token in settings.items() if name.endswith("_token") and _spelling(token)
    }
    named = {name: token for name, token in named.items() if settings.get(name, token) is not None}
    _add_tokens(backend, settings, named)
    if "tokenizer.json" not in files or _overrules_frame(settings):
        before, after = _frame(files, settings, architecture)
        algorithms.frame(backend, [named.get(before or "")], [named.get(after or "")])
    elif architecture in _TRIMMING and isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), backend.pre_tokenizer])
    return Vocabulary(backend, named, chat_template=_chat_template(files, settings), settings=settings)


def _read_backend(files: Mapping[str, Path], settings: Mapping[str, Any]) -> tuple[Tokenizer, Mapping[str, str]]:
    """Also gives the named tokens that such a vocabulary has if the settings name none."""
    if "tokenizer.json" in files:
        backend = Tokenizer.from_str(read_text(files["tokenizer.json"]))
        backend.no_truncation()  # Some files ask for truncation and padding, which would silently change a prompt.
        backend.no_padding()
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        usual = [*_GPT2_TOKENS.items(), *_ROBERTA_TOKENS.items(), *_BERT_TOKENS.items()]
        is_described = any(name in settings for name in ("bos_token", "eos_token"))
        return backend, {name: token for name, token in usual if token in added and not is_described}
    if "merges.txt" in files:
        lines = [line for line in _lines(files["merges.txt"]) if line and not line.startswith("#version")]
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
        ids = read_json(files["vocab.json"])
        backend = algorithms.byte_level_bpe(ids, algorithms.split_merges(lines), splitter)
        return backend, _ROBERTA_TOKENS if ids.get("<s>") == 0 else _GPT2_TOKENS
    if "vocab.txt" in files:
        backend = algorithms.word_piece(
            _lines(files["vocab.txt"]),
            _spelling(settings.get("unk_token")) or "[UNK]",
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
        )
        return backend, _BERT_TOKENS
    for name in SENTENCEPIECE_FILES:
        if name in files:
            ids = read_json(files["vocab.json"]) if "vocab.json" in files else {}
            return read_sentencepiece(files[name], settings, ids, _declared(settings)), _ROBERTA_TOKENS
    raise ModelError(
        "The model has no tokenizer. Put its tokenizer.json beside its config.json; "
        "tokenizer.model, vocab.json with merges.txt, and vocab.txt are read too."
    )


def _lines(path: Path) -> list[str]:
    """`splitlines` would also cut at characters that tokens hold."""
    return [line.rstrip(" \t") for line in re.split(r"\r\n?|\n", read_text(path).rstrip("\r\n"))]


def _spelling(token: object) -> str:
    """Settings give a token as a string, or as an object with flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""


def _listed(settings: Mapping[str, Any]) -> list[str]:
    listed = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    return list(map(_spelling, listed.values() if isinstance(listed, dict) else listed))


def _declared(settings: Mapping[str, Any]) -> set[str]:
    named = (token for name, token in settings.items() if name.endswith("_token"))
    return {*map(_spelling, (*named, *settings["added_tokens_decoder"].values())), *_listed(settings)}


def _append_tokens(backend: Tokenizer, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Adds the tokens that the publisher's class appends to a SentencePiece file, before those of the settings."""
    if checkpoint.architecture in _RENUMBERED and "vocab.json" not in checkpoint.tokenizer_files:
        raise ModelError(
            f"The SentencePiece file of {checkpoint.name} does not give the ids that the model uses. "
            "Use the model's tokenizer.json or, for M2M100, put its vocab.json beside that file."
        )
    spellings = appended_tokens(checkpoint, settings)
    backend.add_tokens([AddedToken(spelling, special=True, normalized=False) for spelling in spellings])
    if checkpoint.architecture == "chatglm":  # Later revisions list some of them, in the older spelling.
        described = settings["added_tokens_decoder"].items()
        settings["added_tokens_decoder"] = {
            i: each for i, each in described if each["content"] not in CHATGLM_SPELLINGS
        }


def _overrules_frame(settings: Mapping[str, Any]) -> bool:
    """Llama's class adds BOS as its settings say. Some publishers rely on that, against their tokenizer.json."""
    return "add_bos_token" in settings and settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")


def _add_tokens(backend: Tokenizer, settings: Mapping[str, Any], named: Mapping[str, str]) -> None:
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    described = sorted((int(token_id), token) for token_id, token in settings["added_tokens_decoder"].items())
    tokens = {
        token["content"]: AddedToken(token["content"], **{flag: token[flag] for flag in _TOKEN_FLAGS if flag in token})
        for _, token in described
        if token["content"] not in present
    }
    for spelling in [*named.values(), *_listed(settings)]:
        token = tokens.get(spelling) or present.get(spelling)
        if token is None:
            tokens[spelling] = AddedToken(spelling, special=True, normalized=False)
        elif not token.special:
            token.special = True
            tokens[spelling] = token
    backend.add_tokens(list(tokens.values()))
    for token_id, token in described:
        if token["content"] not in present and backend.token_to_id(token["content"]) != token_id:
            raise ModelError(
                f"The tokenizer's settings give {token['content']!r} the id {token_id}, which does not fit its "
                "vocabulary. Use the model's tokenizer.json."
            )


def _frame(files: Mapping[str, Path], settings: Mapping[str, Any], architecture: str) -> tuple[str | None, str | None]:
    if "vocab.txt" in files:
        return "cls_token", "sep_token"
    if architecture in _FRAMES:
        return _FRAMES[architecture]
    adds_bos = settings.get("add_bos_token", "merges.txt" not in files or architecture == "opt")
    return "bos_token" if adds_bos else None, "eos_token" if settings.get("add_eos_token") else None


def _chat_template(files: Mapping[str, Path], settings: Mapping[str, Any]) -> str | None:
    if "chat_template.jinja" in files:
        return read_text(files["chat_template.jinja"])
    template = settings.get("chat_template")
    if template is None and "chat_template.json" in files:
        template = read_json(files["chat_template.json"]).get("chat_template")
    if isinstance(template, list):  # There are several, each for its own purpose.
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None
