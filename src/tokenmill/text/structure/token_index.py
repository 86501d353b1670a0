"""A model's vocabulary as llguidance walks it: whole, or with one token for each kind that a pattern tells apart."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenmill.ops.batch import mask_words
from tokenmill.text.structure.alphabet import NEVER
from tokenmill.text.tokenizer import Tokenizer

_MAX_MERGED = 16  # Each model keeps this many merged indexes.
_END_KIND, _BARRED_KIND = range(2)


class WholeIndex:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        spellings = [tokenizer.spelling(token) for token in range(vocab_size)]
        end_ids = sorted(token for token in tokenizer.end_ids if token < vocab_size)
        pieces = _Pieces(spellings, [*tokenizer.special_tokens.values(), *end_ids], end_ids[0])
        self.vocabulary = LLTokenizer(TokenizerWrapper(pieces), eos_token=end_ids)

    def id_of(self, token: int) -> int:
        return token

    def fill_mask(self, matcher: LLMatcher, mask: NDArray[np.uint32]) -> None:
        matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)


class MergedIndex:
    """Treats tokens that `stand_ins` spells alike as one. This suits only a grammar that names no special token."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stand_ins: bytes) -> None:
        kinds = {bytes([NEVER, kind]): kind for kind in (_END_KIND, _BARRED_KIND)}
        spellings = (tokenizer.pieces[token].translate(stand_ins) for token in range(vocab_size))
        self._kinds = np.full(32 * mask_words(vocab_size), _BARRED_KIND, np.intp)
        self._kinds[:vocab_size] = [
            kinds.setdefault(text, len(kinds)) if text and NEVER not in text else _BARRED_KIND for text in spellings
        ]
        self._kinds[[token for token in tokenizer.end_ids if token < vocab_size]] = _END_KIND
        self.vocabulary = LLTokenizer(TokenizerWrapper(_Pieces(list(kinds), [_END_KIND], _END_KIND)), slices=[])

    def id_of(self, token: int) -> int:
        return self._kinds.item(token)

    def fill_mask(self, matcher: LLMatcher, mask: NDArray[np.uint32]) -> None:
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        mask.view(np.uint8)[:] = np.packbits(allowed.take(self._kinds), bitorder="little")


TokenIndex = WholeIndex | MergedIndex

_whole: WeakKeyDictionary[Tokenizer, dict[int, WholeIndex]] = WeakKeyDictionary()
# The stalest of a tokenizer's merged indexes comes first.
_merged: WeakKeyDictionary[Tokenizer, dict[tuple[int, bytes], MergedIndex]] = WeakKeyDictionary()
_lock = threading.Lock()


def token_index(tokenizer: Tokenizer, vocab_size: int, stand_ins: bytes | None) -> TokenIndex:
    with _lock:
        if not stand_ins:
            by_size = _whole.setdefault(tokenizer, {})
            if vocab_size not in by_size:
                by_size[vocab_size] = WholeIndex(tokenizer, vocab_size)
            return by_size[vocab_size]
        known, key = _merged.setdefault(tokenizer, {}), (vocab_size, stand_ins)
        index = known.pop(key) if key in known else MergedIndex(tokenizer, vocab_size, stand_ins)
        known[key] = index
        if len(known) > _MAX_MERGED:
            del known[next(iter(known))]
        return index


@dataclass
class _Pieces:
    """Presents a vocabulary to llguidance as the bytes that each token adds to a text, whatever its file's format."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes only text that it forces, and our grammars turn that off."""
        return []
