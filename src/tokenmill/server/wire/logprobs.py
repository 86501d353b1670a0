"""Log-probabilities, in the shape of the chat route and in the older one of /v1/completions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from typing_extensions import TypedDict

from tokenmill.llm.events import Event
from tokenmill.text import Tokenizer
from tokenmill.types.request import Alternatives, PromptScores

_IMPOSSIBLE = -9999.0  # OpenAI writes this for minus infinity, which JSON lacks.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class _Scored(NamedTuple):
    token: int
    logprob: float | None  # It is None for the prompt's first token, which nothing predicts.
    alternatives: Alternatives


def chat_logprobs(tokenizer: Tokenizer, event: Event) -> list[ScoredToken]:
    """The token that ends an answer is no part of it, and is left out."""

    def entry(token: int, logprob: float) -> Alternative:
        spelling = tokenizer.spelling(token)
        return {"token": token_text(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}

    scored = list(_generated(event))
    if event.finish_reason in ("stop", "tool_calls") and event.token_ids[-1] in tokenizer.end_ids:
        scored.pop()
    return [
        {**entry(token, logprob), "top_logprobs": [entry(*each) for each in alternatives]}
        for token, logprob, alternatives in scored
    ]


class CompletionScorer:
    """Lists the log-probabilities of one choice, piece by piece. An offset counts characters from its text's start."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._offset = 0

    def score(self, event: Event, echoed_ids: Sequence[int], echoed_text: str) -> CompletionLogprobs:
        scored: list[_Scored] = []
        offsets: list[int] = []
        if echoed_ids and event.prompt_logprobs:
            scored = _of_prompt(echoed_ids, event.prompt_logprobs)
            offsets = self._offsets_in(echoed_text, echoed_ids)
            self._offset = len(echoed_text)
        for each in map(_Scored._make, _generated(event)):
            scored.append(each)
            offsets.append(self._offset)
            self._offset += _characters_begun(self._tokenizer.pieces[each.token])
        return {
            "tokens": [self._text(each.token) for each in scored],
            "token_logprobs": [None if each.logprob is None else _finite(each.logprob) for each in scored],
            "top_logprobs": list(map(self._top, scored)),
            "text_offset": offsets,
        }

    def _top(self, scored: _Scored) -> dict[str, float] | None:
        """Lists the likeliest tokens and the actual one. Where two have the same text, the likelier stands."""
        if scored.logprob is None:
            return None
        top: dict[str, float] = {}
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


def _generated(event: Event) -> Iterator[tuple[int, float, Alternatives]]:
    alternatives = event.top_logprobs or [()] * len(event.token_ids)
    return zip(event.token_ids, event.logprobs, alternatives, strict=True)


def _of_prompt(ids: Sequence[int], scores: PromptScores) -> list[_Scored]:
    alternatives = scores.top_logprobs or [()] * len(scores.logprobs)
    return [_Scored(ids[0], None, ()), *map(_Scored, ids[1:], scores.logprobs, alternatives)]


def _characters_begun(piece: bytes) -> int:
    return len(piece.translate(None, _CONTINUATION_BYTES))


def _finite(logprob: float) -> float:
    return max(logprob, _IMPOSSIBLE)
