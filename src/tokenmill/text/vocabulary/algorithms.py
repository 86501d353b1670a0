"""The tokenising algorithms, set up from a bare list of tokens."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokenmill.text.controls import is_control

SPACE = "▁"  # SentencePiece spells a space so.


class TokenType(IntEnum):
    """The numbers are SentencePiece's, and GGUF uses them too."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    BYTE = 6


@dataclass(frozen=True)
class SpaceRules:
    """Says how a SentencePiece model prepares text."""

    add_prefix: bool = True
    prefix_after_control: bool = True  # If so, the text after a control token gets the prefix as well.
    collapse: bool = False  # If so, runs of spaces become one, and those at the ends are dropped.
    character_map: bytes = b""  # This is SentencePiece's compiled normalisation table.


def ids_by_spelling(tokens: Sequence[str]) -> dict[str, int]:
    """A spelling that occurs again keeps its first id; the library has no way to give it two."""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) == len(tokens):
        return ids
    ids = {}
    for token_id, token in enumerate(tokens):
        ids[token if token not in ids else f"[duplicate {token_id}]"] = token_id
    return ids


def split_merges(lines: Iterable[str]) -> list[tuple[str, str]]:
    return [(left, right) for left, _, right in (line.partition(" ") for line in lines)]


def byte_level_bpe(
    ids: dict[str, int],
    merges: list[tuple[str, str]],
    splitter: pre_tokenizers.PreTokenizer,
    *,
    whole_words_first: bool = False,
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=whole_words_first))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def scored_bpe(
    tokens: Sequence[str],
    scores: Sequence[float],
    types: Sequence[int],
    rules: SpaceRules,
    ids: dict[str, int] | None = None,
) -> Tokenizer:
    """SentencePiece's BPE stores no merges. It joins the neighbours whose union has the highest score."""
    ids = ids or ids_by_spelling(tokens)
    score_of = {
        token: score
        for token, score, kind in zip(tokens, scores, types, strict=True)
        if kind == TokenType.NORMAL and token in ids
    }
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(score_of, key=lambda token: -score_of[token])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in score_of and token[cut:] in score_of
    ]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    return _with_spaces(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True), rules)


def merged_bpe(tokens: Sequence[str], merges: list[tuple[str, str]], unknown: str, rules: SpaceRules) -> Tokenizer:
    """Sets up SentencePiece's BPE from a list of merges instead of scores, which is how Gemma 4's files store it."""
    model = models.BPE(ids_by_spelling(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    return _with_spaces(model, rules)


def unigram(tokens: Sequence[str], scores: Sequence[float], types: Sequence[int], rules: SpaceRules) -> Tokenizer:
    unknown = types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else None
    return _with_spaces(models.Unigram(list(zip(tokens, scores, strict=True)), unknown, "<0x00>" in tokens), rules)


def word_piece(tokens: Sequence[str], unknown: str, *, lowercase: bool, strip_accents: bool | None) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(ids_by_spelling(tokens), unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def add_typed_tokens(
    tokenizer: Tokenizer, tokens: Sequence[str], types: Sequence[int], inline: Collection[str] = ()
) -> None:
    """Control and user-defined tokens are found in a text before it is split.

    The text after such a token starts anew, with the prefix space if there is one. That is how transformers treats
    added tokens. SentencePiece finds its own user-defined pieces within a text, and these are given as `inline`.
    """
    whole = (TokenType.UNKNOWN.value, TokenType.CONTROL.value, TokenType.USER_DEFINED.value)
    inline = {piece for piece in inline if not is_control(AddedToken(piece))}
    if inline and tokenizer.normalizer.normalize_str("a") == f"{SPACE}a":
        tokens = _keep_inline(tokenizer, tokens, inline)
    else:
        inline = ()

    def stands_for_spaces(token: str) -> bool:
        """Such a token, as in Gemma's vocabulary, appears only once the text's spaces are respelled."""
        normalizer = tokenizer.normalizer
        return SPACE in token and normalizer is not None and normalizer.normalize_str(token) == token

    tokenizer.add_tokens(
        [
            AddedToken(token, special=True, normalized=False)
            if kind != TokenType.USER_DEFINED
            else AddedToken(token, normalized=token in inline or stands_for_spaces(token))
            for token, kind in zip(tokens, types, strict=True)
            if kind in whole and token
        ]
    )


def _keep_inline(tokenizer: Tokenizer, tokens: Sequence[str], inline: Collection[str]) -> list[str]:
    """Prepares for pieces that are found after the prefix was added. Blanks out those that need not be looked for.

    A single character comes out whole anyway, since no merge holds it. The library normalises a longer piece before it
    looks for it, so the prefix must spare it. The price is that a text of just that one piece gets no prefix either.
    """
    if longer := "|".join(re.escape(piece) for piece in inline if len(piece) > 1):
        *steps, respell = tokenizer.normalizer
        spare = normalizers.Replace(Regex(rf"\A{SPACE}(?=(?:{longer})\z)"), "")
        tokenizer.normalizer = normalizers.Sequence([*steps, spare, respell])
    return ["" if len(token) == 1 and token in inline else token for token in tokens]


def frame(
    tokenizer: Tokenizer, before: Sequence[str | None], after: Sequence[str | None], *, like_bert: bool = False
) -> None:
    """Has every text begin and end with the tokens of these spellings, where the model has them."""
    ids = [[tokenizer.token_to_id(spelling) for spelling in side if spelling] for side in (before, after)]
    # A template refers to a token by a name in which some characters have a meaning, so ids serve as the names.
    opening, closing = ([f"#{token_id}" for token_id in side if token_id is not None] for side in ids)
    known = [(name, int(name[1:])) for name in {*opening, *closing}]
    template = [*opening, "$A", *closing]
    # BERT tells the second text of a pair by its token type, and the others by a doubled separator.
    is_bert = like_bert or isinstance(tokenizer.model, models.WordPiece)
    second = [f"{name}:1" for name in ("$B", *closing)] if is_bert else [*closing, "$B", *closing]
    tokenizer.post_processor = processors.TemplateProcessing(template, template + second, known)


def _with_spaces(model: models.Model, rules: SpaceRules) -> Tokenizer:
    tokenizer = Tokenizer(model)
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(rules.character_map)] if rules.character_map else []
    if rules.collapse:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if rules.add_prefix and rules.prefix_after_control:
        steps.append(normalizers.Prepend(SPACE))
    elif rules.add_prefix:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*undo, decoders.Strip(" ", left=int(rules.add_prefix))])
    return tokenizer
