"""A vocabulary in GGUF metadata."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenmill.errors import ModelError
from tokenmill.text.vocabulary import Vocabulary, algorithms
from tokenmill.text.vocabulary.algorithms import SPACE, SpaceRules, TokenType
from tokenmill.text.vocabulary.publishers import CHATGLM_SPELLINGS
from tokenmill.text.vocabulary.splitters import splitter_named

_PREFIX = "tokenizer.ggml."
_ID_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # The format spells it so.
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_DEFAULT_IDS = {
    "llama": {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "gpt2": {},
    "gemma4": {"eos_token_id": 1, "bos_token_id": 2, "unknown_token_id": 3},
    "bert": {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102},
    "t5": {"eos_token_id": 1, "unknown_token_id": 2},
}
# Converters keep only one of the generation config's end tokens, so the others are known by their spelling.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")


def read_gguf_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    kind = fields.get("model")
    if "tokens" not in fields:
        raise ModelError("The GGUF file holds no vocabulary. Convert the model again, with its tokenizer.")
    if kind not in _DEFAULT_IDS:
        raise ModelError(
            f"The tokenizer {kind!r} (tokenizer.ggml.model) is not supported. "
            f"Use the model's safetensors folder, or a GGUF file with one of: {', '.join(_DEFAULT_IDS)}."
        )
    fields = _DEFAULT_IDS[kind] | fields
    tokens = list(fields["tokens"])
    types = list(fields.get("token_type") or [TokenType.NORMAL] * len(tokens))
    if kind == "bert":
        tokens = [_word_piece(token, token_type) for token, token_type in zip(tokens, types, strict=True)]
    architecture, inline = metadata.get("general.architecture"), set()
    if kind == "llama":
        if architecture == "chatglm":
            typed = zip(tokens, types, strict=True)
            tokens = [CHATGLM_SPELLINGS.get(token, token) if of == TokenType.CONTROL else token for token, of in typed]
        for token_id in _user_defined_ids(types, fields.get("scores") or ()):
            types[token_id] = TokenType.USER_DEFINED
            inline.add(tokens[token_id])
        fields = {"add_space_prefix": not _is_trained_without_prefix(architecture, tokens)} | fields
    if kind == "gemma4":  # The converter files the markers of calls and reasoning as text, for llama.cpp's own parser.
        types = [TokenType.CONTROL if each == TokenType.USER_DEFINED else each for each in types]
    named_ids = {name: fields[key] for name, key in _ID_KEYS.items() if 0 <= fields.get(key, -1) < len(tokens)}
    named = {name: tokens[token_id] for name, token_id in named_ids.items()}

    backend, adds_bos = _backend(fields, tokens, types, named)
    for name in ("bos_token", "eos_token"):
        if name in named_ids:
            types[named_ids[name]] = TokenType.CONTROL
    algorithms.add_typed_tokens(backend, tokens, types, inline)
    if kind == "llama" and architecture == "phi3":
        _absorb_following_space(backend)
    last = "sep_token" if kind == "bert" else "eos_token" if fields.get("add_eos_token", kind == "t5") else None
    first = "bos_token" if fields.get("add_bos_token", adds_bos) else None
    algorithms.frame(
        backend, [named.get(first or "")], [named.get(last or "")], like_bert=architecture == "modern-bert"
    )

    end_ids = {fields[key] for key in ("eot_token_id", "eom_token_id") if 0 <= fields.get(key, -1) < len(tokens)}
    added = backend.get_added_tokens_decoder()
    end_ids |= {token_id for token_id, token in added.items() if token.content in _TURN_ENDS}
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(backend, named, end_ids, template if isinstance(template, str) else None)


def _backend(
    fields: Mapping[str, Any], tokens: list[str], types: list[int], named: Mapping[str, str]
) -> tuple[Tokenizer, bool]:
    """Also tells whether texts begin with BOS if the file does not say."""
    kind = fields["model"]
    if kind == "gpt2":
        splitter = splitter_named(fields.get("pre") or "default")
        backend = algorithms.byte_level_bpe(
            algorithms.ids_by_spelling(tokens),
            algorithms.split_merges(fields["merges"]),
            splitter.pre_tokenizer(),
            whole_words_first=splitter.whole_words_first,
        )
        return backend, splitter.adds_bos
    if kind == "gemma4":
        merges = algorithms.split_merges(fields["merges"])
        return algorithms.merged_bpe(tokens, merges, named["unk_token"], SpaceRules(add_prefix=False)), True
    if kind == "bert":
        lowercase = fields.get("normalizer.lowercase", True)
        accents = fields.get("normalizer.strip_accents")
        return algorithms.word_piece(tokens, named["unk_token"], lowercase=lowercase, strip_accents=accents), True
    rules = SpaceRules(
        add_prefix=fields.get("add_space_prefix", True),
        collapse=fields.get("remove_extra_whitespaces", False),
        character_map=bytes(byte & 0xFF for byte in fields.get("precompiled_charsmap", ())),
    )
    build = algorithms.unigram if kind == "t5" else algorithms.scored_bpe
    return build(tokens, fields.get("scores") or [0.0] * len(tokens), types, rules), kind == "llama"


def _user_defined_ids(types: list[int], scores: Sequence[float]) -> list[int]:
    """The converter files SentencePiece's user-defined pieces as normal ones, although no merge leads to them.

    Their place gives them away: they have no score, and SentencePiece numbers them before the bytes.
    """
    first_byte = types.index(TokenType.BYTE) if TokenType.BYTE in types else 0
    return [i for i, score in enumerate(scores[:first_byte]) if types[i] == TokenType.NORMAL and score == 0]


def _is_trained_without_prefix(architecture: object, tokens: list[str]) -> bool:
    """Baichuan 2 and Yi say so only in their SentencePiece files, where the converter does not look."""
    is_yi = len(tokens) == 64000 and tokens[1:3] == ["<|startoftext|>", "<|endoftext|>"]
    return is_yi or (architecture == "baichuan" and len(tokens) == 125696)


def _absorb_following_space(backend: Tokenizer) -> None:
    """Phi-3's turn markers swallow the white space after them, which GGUF has no way to say."""
    added = backend.get_added_tokens_decoder().values()
    markers = [token.content for token in added if token.content not in ("<unk>", "<s>", "<|endoftext|>")]
    backend.add_tokens([AddedToken(marker, special=True, normalized=False, rstrip=True) for marker in markers])


def _word_piece(token: str, token_type: int) -> str:
    """GGUF marks the start of a word, where WordPiece marks its continuation."""
    if token.startswith(SPACE) and token != SPACE:
        return token[1:]
    is_reserved = token_type != TokenType.NORMAL or (token.startswith("[") and token.endswith("]"))
    return token if is_reserved else "##" + token
