"""Control tokens, and encoding text in which their spellings have no effect."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import tokenizers
from tokenizers import AddedToken, Regex, pre_tokenizers

from tokenmill.text.windows import encode_all

# Some vocabularies, such as DeepSeek's, do not mark the tokens that open a turn as special.
_CONTROL_SHAPE = re.compile(r"<[|｜].+[|｜]>")


def is_control(token: AddedToken) -> bool:
    return bool(token.special or _CONTROL_SHAPE.fullmatch(token.content))


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of the strings, and with `split` keeps it."""
    ordered = sorted(strings)
    return re.compile(f"({_prefix_tree(ordered) if ordered else '(?!)'})")


def _prefix_tree(ordered: list[str]) -> str:
    """A flat alternation would try each of a thousand control strings at every '<' of a message."""
    prefix = os.path.commonprefix(ordered)  # noqa: RUF071 - these are no paths
    rests = [string[len(prefix) :] for string in ordered if string != prefix]
    if not rests:
        return re.escape(prefix)
    branches = "|".join(_prefix_tree(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(prefix)}(?:{branches}){'?' if ordered[0] == prefix else ''}"


class LiteralEncoder:
    """Encodes with a twin of the tokenizer that knows its control tokens only by secret aliases.

    A text with some real control tokens is therefore still encoded in one piece, which matters to tokenizers that
    treat the start of a text, or the spaces beside a control token, specially. The twin shares the vocabulary's memory.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._twin = tokenizers.Tokenizer(backend.model)
        for part in ("normalizer", "pre_tokenizer"):
            if (value := getattr(backend, part)) is not None:
                setattr(self._twin, part, value)
        added = backend.get_added_tokens_decoder()
        secret = os.urandom(16).hex()
        self._aliases = {token.content: f"<{secret}{id_}>" for id_, token in added.items() if is_control(token)}
        copies = {
            id_: _respelled(token, self._aliases.get(token.content, token.content)) for id_, token in added.items()
        }
        self._twin.add_tokens(list(copies.values()))
        self._real_ids = {self._twin.token_to_id(copy.content): id_ for id_, copy in copies.items()}
        self._split_reachable({token.content: id_ for id_, token in added.items() if is_control(token)})

    def encode(self, parts: Sequence[str]) -> list[int]:
        """`parts` alternates between text and the spelling of a control token, and begins with text."""
        text = "".join(self._aliases[part] if index % 2 else part for index, part in enumerate(parts))
        (ids,) = encode_all(self._twin, [text])
        return [self._real_ids.get(token_id, token_id) for token_id in ids]

    def _split_reachable(self, controls: Mapping[str, int]) -> None:
        """A Unigram vocabulary lists `</s>` as a piece like any other, so such spellings are cut in two beforehand."""
        in_vocabulary = [spelling for spelling in controls if self._twin.model.token_to_id(spelling) is not None]
        encodings = self._twin.encode_batch_fast(in_vocabulary, add_special_tokens=False)
        cuts = [
            f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})"
            for spelling, encoding in zip(in_vocabulary, encodings, strict=True)
            if controls[spelling] in encoding.ids
        ]
        if cuts:
            steps = [self._twin.pre_tokenizer, pre_tokenizers.Split(Regex("|".join(cuts)), "merged_with_previous")]
            self._twin.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])


def _respelled(token: AddedToken, spelling: str) -> AddedToken:
    return AddedToken(
        spelling, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
    )
