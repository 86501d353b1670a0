"""A SentencePiece model: a protocol buffer with the pieces, the trainer's settings and the normaliser's."""

import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenmill.checkpoint.files import read_bytes
from tokenmill.errors import ModelError
from tokenmill.text.vocabulary import algorithms
from tokenmill.text.vocabulary.algorithms import SpaceRules, TokenType

# These are field numbers of sentencepiece_model.proto, with a line for each message.
_PIECES, _TRAINER, _NORMALISER = 1, 2, 3
_SPELLING, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX = 3, 24
_CHARACTER_MAP, _ADD_PREFIX, _COLLAPSE = 2, 3, 4

_UNIGRAM, _BPE = 1, 2
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # The keys are wire types.
_TIKTOKEN_START = b"IQ== 0"  # GLM-4 keeps such a list under SentencePiece's file name.


def read_sentencepiece(
    path: Path, settings: Mapping[str, Any], ids: dict[str, int], declared: Collection[str]
) -> Tokenizer:
    """`ids`, if not empty, numbers the pieces instead of their order in the file, as M2M100's vocab.json does.

    `declared` are the spellings that the settings make added tokens of.
    """
    data = read_bytes(path)
    if data.startswith(_TIKTOKEN_START):
        raise ModelError(f"{path} is a tiktoken vocabulary, which is not supported. Use a GGUF file of the model.")
    model = list(_fields(data))
    pieces = [dict(_fields(value)) for number, value in model if number == _PIECES]
    trainer, normaliser = (dict(_fields(dict(model).get(number, b""))) for number in (_TRAINER, _NORMALISER))
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    if not pieces:
        raise ValueError("it holds no pieces")
    if algorithm not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX) or (ids and algorithm != _BPE):
        raise ModelError(f"{path} is a kind of SentencePiece model that is not supported. Use a tokenizer.json.")

    tokens = [piece[_SPELLING].decode() for piece in pieces]
    scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
    types = [piece.get(_TYPE, TokenType.NORMAL) for piece in pieces]
    rules = SpaceRules(
        add_prefix=bool(normaliser.get(_ADD_PREFIX, True)) and settings.get("add_prefix_space") is not False,
        prefix_after_control=settings.get("legacy") is not False,
        collapse=bool(normaliser.get(_COLLAPSE, True)),
        character_map=normaliser.get(_CHARACTER_MAP, b""),
    )
    if algorithm == _BPE:
        tokenizer = algorithms.scored_bpe(tokens, scores, types, rules, ids)
    else:
        tokenizer = algorithms.unigram(tokens, scores, types, rules)
    own = {token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.USER_DEFINED}
    algorithms.add_typed_tokens(tokenizer, tokens, types, inline=own.difference(declared))
    return tokenizer


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yields each field's number, with its integer or its bytes."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = key >> 3, key & 7
        if wire_type == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        if wire_type == _LENGTH_PREFIXED:
            size, position = _varint(message, position)
        elif wire_type in _FIXED_BYTES:
            size = _FIXED_BYTES[wire_type]
        else:
            raise ValueError("it is not a SentencePiece model")
        if position + size > len(message):
            raise ValueError("it ends in the middle of a field")
        yield number, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it ends in the middle of a number")
