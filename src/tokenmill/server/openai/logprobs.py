"""Log-probabilities, in the shape of the chat route and in the older one of /v1/completions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenmill.text import Tokenizer
from tokenmill.types.request import Alternatives, Output, PromptScores

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _Scored(NamedTuple):
    token: int
    logprob: float | None  # None: the prompt's first token, which nothing predicts
    alternatives: Alternatives


def chat_logprobs(tokenizer: Tokenizer, outputs: Sequence[Output]) -> list[dict[str, Any]]:
    """The token that ends an answer is no part of it."""

    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        spelling = tokenizer.spelling(token)
        return {"token": token_text(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}

    scored = list(_generated(outputs))
    if scored and outputs[-1].finish_reason == "stop" and scored[-1].token in tokenizer.end_ids:
        scored.pop()
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in alternatives]}
        for token, logprob, alternatives in scored
    ]


class CompletionLogprobs:
    """Of one choice, piece by piece. An offset counts characters from the start of the choice's text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._offset = 0

    def of(self, outputs: Sequence[Output], echoed_ids: Sequence[int], echoed_text: str) -> dict[str, list[Any]]:
        scored: list[_Scored] = []
        offsets: list[int] = []
        if echoed_ids and (scores := outputs[0].prompt_logprobs):
            scored, offsets = _of_prompt(echoed_ids, scores), self._offsets_in(echoed_text, echoed_ids)
            self._offset = len(echoed_text)
        for each in _generated(outputs):
            scored.append(each)
            offsets.append(self._offset)
            self._offset += _characters_begun(self._tokenizer.pieces[each.token])
        return {
            "tokens": [self._text(each.token) for each in scored],
            "token_logprobs": [_finite(each.logprob) for each in scored],
            "top_logprobs": list(map(self._top, scored)),
            "text_offset": offsets,
        }

    def _top(self, scored: _Scored) -> dict[str, float | None] | None:
        """The likeliest tokens and the actual one. Where two have the same text, the likelier stands."""
        if scored.logprob is None:
            return None
        top: dict[str, float | None] = {}
        for token, logprob in (*scored.alternatives, (scored.token, scored.logprob)):
            top.setdefault(self._text(token), _finite(logprob))
        return top

    def _offsets_in(self, text: str, ids: Sequence[int]) -> list[int]:
        """The text lacks what the tokenizer added: BOS, say, or the space that marks the first word."""
        raw, position, offset, offsets = text.encode(), 0, 0, []
        for token in ids:
            offsets.append(offset)
            spelling = self._tokenizer.spelling(token)
            found = next(
                each for each in (spelling, spelling.removeprefix(b" "), b"") if raw.startswith(each, position)
            )
            position, offset = position + len(found), offset + _characters_begun(found)
        return offsets

    def _text(self, token: int) -> str:
        return token_text(self._tokenizer.spelling(token))


def token_text(spelling: bytes) -> str:
    """A token that holds part of a character is written as OpenAI does."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _generated(outputs: Sequence[Output]) -> Iterator[_Scored]:
    for output in outputs:
        for position, token in enumerate(output.token_ids):
            yield _Scored(
                token, output.logprobs[position], output.top_logprobs[position] if output.top_logprobs else ()
            )


def _of_prompt(ids: Sequence[int], scores: PromptScores) -> list[_Scored]:
    alternatives = scores.top_logprobs or [()] * len(scores.logprobs)
    return [_Scored(ids[0], None, ()), *map(_Scored, ids[1:], scores.logprobs, alternatives)]


def _characters_begun(piece: bytes) -> int:
    return len(piece.translate(None, _CONTINUATION_BYTES))


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)
