"""The bytes that each token adds to a text."""

import re
from collections.abc import Collection

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2 spells a printable byte as itself, and the others, in order, with the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Pieces(dict[int, bytes]):
    """Maps a token id to its bytes, on first use. A token may hold part of a character, which no `str` can express."""

    def __init__(self, backend: tokenizers.Tokenizer, size: int, silent_ids: Collection[int]) -> None:
        self._backend = backend
        self._size = size
        self._silent_ids = silent_ids
        self._added_ids = frozenset(backend.get_added_tokens_decoder())
        self._is_byte_level = self._decode("a", "ĠÅ¾") == "a ž"
        self._has_byte_tokens = self._decode("<0x41>") == "A"

    def __missing__(self, token_id: int) -> bytes:
        if not 0 <= token_id < self._size:  # Embeddings are often padded beyond the vocabulary.
            return b""
        piece = self[token_id] = self._piece(token_id)
        return piece

    def opening(self, token_id: int) -> bytes:
        """Gives the piece at the very start of a text, where some tokenizers drop the space that marks a word."""
        piece = self[token_id]
        if piece.startswith(b" ") and not self._decode(self._backend.id_to_token(token_id)).startswith(
            " " * (len(piece) - len(piece.lstrip(b" ")))
        ):
            return piece[1:]
        return piece

    def _piece(self, token_id: int) -> bytes:
        spelling: str | None = self._backend.id_to_token(token_id)
        if spelling is None or token_id in self._silent_ids:
            return b""
        if self._is_byte_level:
            if token_id in self._added_ids or not all(character in _BYTE_OF for character in spelling):
                return spelling.encode()
            return bytes(_BYTE_OF[character] for character in spelling)
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        return self._decode("a", spelling).removeprefix("a").encode()

    def _decode(self, *spellings: str | None) -> str:
        words = [spelling for spelling in spellings if spelling is not None]
        decoder = self._backend.decoder
        return " ".join(words) if decoder is None else str(decoder.decode(words))
