"""Inferflow's prompt templates, such as `<s>[INST]{query}[/INST]`.

Only a template can produce a control token. What users write is substituted after parsing, and encoded as plain text.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.types.query import Query

# A request may bring its own template, which must not multiply the work that its text causes.
MAX_TEMPLATE_CHARACTERS = 100_000
MAX_SLOTS = 16


class _Slot(Enum):
    QUERY = auto()
    SYSTEM = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class _Token:
    id: int | None  # A token that the vocabulary lacks has no id. It only ends a run of text.
    spelling: str = ""


_Part = str | _Token | _Slot

_BREAK = _Token(None)
_PLACEHOLDER = re.compile(r"\{([^}]*)\}")
_FIXED: dict[str, tuple[_Part, ...]] = {
    "query": (_Slot.QUERY,),
    "question": (_Slot.QUERY,),
    "_query": (" ", _Slot.QUERY),
    "_question": (" ", _Slot.QUERY),
    "system_prompt": (_Slot.SYSTEM,),
    "res_prefix": (_Slot.ANSWER,),
    "answer": (_Slot.ANSWER,),
    r"\n": ("\n",),
}
_ROLE_TOKENS = ("user_token", "assistant_token")
_LANGUAGE = re.compile(r"__[a-z]{2,3}__|[a-z]{3}_[A-Z][a-z]{3}")  # M2M100 and NLLB spell their languages so.


def encode_query(tokenizer: Tokenizer, decoder_template: str | None, query: Query) -> list[int]:
    """Encodes a decoder's prompt with the first template there is: the query's, the model's or the checkpoint's."""
    if template := query.decoder_input_template or decoder_template:
        parts = _fill(_decoder_parts(tokenizer, template), query.text, query.system_prompt)
        return _encode(tokenizer, [*parts, _BREAK, query.res_prefix])
    if query.text and tokenizer.has_chat_template:
        roles = {"system": query.system_prompt, "user": query.text}
        messages = [{"role": role, "content": content} for role, content in roles.items() if content]
        return tokenizer.encode_chat(messages) + _encode(tokenizer, [query.res_prefix])
    return tokenizer.encode(_paragraphs(query.system_prompt, query.text + query.res_prefix), parse_special=False)


def encode_encoder_input(tokenizer: Tokenizer, encoder_template: str | None, query: Query) -> list[int]:
    """Encodes an encoder's input. Unlike a decoder's template, this one may go on after `{res_prefix}`."""
    template = query.encoder_input_template or encoder_template
    if not template:
        return tokenizer.encode(_paragraphs(query.system_prompt, query.text), parse_special=False)
    return _encode(tokenizer, _fill(_parse(tokenizer, template), query.text, query.system_prompt, query.res_prefix))


def encode_masked_input(tokenizer: Tokenizer, encoder_template: str | None, query: Query) -> list[int]:
    """Encodes an encoder's input, in which the mask is the one control token that a user may write."""
    template = query.encoder_input_template or encoder_template
    before, after = ([], []) if template else tokenizer.frame
    parts = _fill(_parse(tokenizer, template or "{query}"), query.text, query.system_prompt, query.res_prefix)
    return before + _encode(tokenizer, (piece for part in parts for piece in _split_at_masks(tokenizer, part))) + after


def encode_chat(tokenizer: Tokenizer, decoder_template: str, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Applies the template once for each turn. A last message from the assistant starts the answer."""
    first = _decoder_parts(tokenizer, decoder_template)
    later = _without_preamble(tokenizer, first)
    closing = _closing(tokenizer, first)
    system, turns = _turns(messages)
    if _Slot.SYSTEM not in first:
        turns[0] = (_paragraphs(system, turns[0][0]), turns[0][1])
    parts: list[str | _Token] = []
    for index, (question, answer) in enumerate(turns):
        parts += [*closing, *_fill(later, question, "")] if index else _fill(first, question, system)
        parts += [_BREAK, answer, _BREAK]
    return _encode(tokenizer, parts)


def with_role_tokens(template: str, generation_config: Mapping[str, Any]) -> str:
    """`{user_token}` and `{assistant_token}` are ids from the generation config, which a tokenizer does not know."""
    for name in _ROLE_TOKENS:
        if isinstance(token := generation_config.get(f"{name}_id"), int):
            template = template.replace(f"{{{name}}}", f"{{#{token}}}")
    return template


def unknown_tokens(tokenizer: Tokenizer, template: str) -> list[str]:
    """Lists the placeholders that this vocabulary cannot fill, and that are therefore dropped."""
    parts = _parse(tokenizer, template)
    return [f"{{{p.spelling}}}" for p in parts if isinstance(p, _Token) and p.id is None and p is not _BREAK]


def _decoder_parts(tokenizer: Tokenizer, template: str) -> list[_Part]:
    parts = _parse(tokenizer, template)
    return parts[: parts.index(_Slot.ANSWER)] if _Slot.ANSWER in parts else parts


def _parse(tokenizer: Tokenizer, template: str) -> list[_Part]:
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        raise InvalidRequestError(f"A template may have {MAX_TEMPLATE_CHARACTERS} characters, not {len(template)}.")
    # Beyond the last closing brace, the search for each open brace's partner would take quadratic time.
    end = template.rfind("}") + 1
    pieces = _PLACEHOLDER.split(template[:end])  # Text and placeholders alternate, with text at both ends.
    pieces[-1] += template[end:]
    parts: list[_Part] = []
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            parts += _split_at_special_tokens(tokenizer, piece)
        else:
            parts += _FIXED.get(piece) or [_Token(_token_id(tokenizer, piece), piece)]
    if sum(isinstance(part, _Slot) for part in parts) > MAX_SLOTS:
        raise InvalidRequestError(f"A template may have {MAX_SLOTS} placeholders for the request's text.")
    for part in parts:  # If an unknown language were dropped, the answer would be fluent but in the wrong one.
        if isinstance(part, _Token) and part.id is None and _LANGUAGE.fullmatch(part.spelling):
            raise InvalidRequestError(f"The model has no language {part.spelling}. Check the code in the template.")
    return _without_second_spaces(tokenizer, parts)


def _without_second_spaces(tokenizer: Tokenizer, parts: list[_Part]) -> list[_Part]:
    """Inferflow puts no space before a text, so its templates write the one that SentencePiece adds by itself."""
    if not b"".join(tokenizer.pieces[token] for token in _encode(tokenizer, ["a"])).startswith(b" "):
        return parts
    kept: list[_Part] = []
    for before, part, after in zip([_BREAK, *parts], parts, [*parts[1:], _BREAK], strict=False):
        text_follows = not isinstance(after, _Token)
        if isinstance(part, _Token) and part.spelling == " " and text_follows:
            part = _BREAK
        elif isinstance(part, str) and isinstance(before, _Token) and before.spelling != " ":
            part = part.removeprefix(" ") if part != " " or text_follows else part
        kept.append(part)
    return kept


def _split_at_special_tokens(tokenizer: Tokenizer, text: str) -> Iterator[_Part]:
    for index, piece in enumerate(tokenizer.special_pattern.split(text)):
        if piece:
            yield _Token(tokenizer.special_tokens[piece]) if index % 2 else piece


def _split_at_masks(tokenizer: Tokenizer, part: str | _Token) -> Iterator[str | _Token]:
    if isinstance(part, str) and (mask := tokenizer.mask_token):
        *texts, part = part.split(mask)
        for text in texts:  # A mask stands for a word with the space before it.
            yield from (text.rstrip(), _Token(tokenizer.special_tokens[mask]))
    yield part


def _token_id(tokenizer: Tokenizer, name: str) -> int | None:
    if name in ("bos", "eos"):
        return tokenizer.bos_id if name == "bos" else tokenizer.eos_id
    if name in _ROLE_TOKENS:
        return None  # `with_role_tokens` has replaced those that the model has.
    if re.fullmatch("#[0-9]{1,9}", name):
        return int(name[1:])
    for spelling in (name, name.replace(" ", "▁")):
        if (token := tokenizer.token_id(spelling)) is not None:
            return token
    ids = _encode(tokenizer, [name])  # A byte-level vocabulary spells spaces and non-ASCII text in its own way.
    return ids[0] if len(ids) == 1 and ids[0] != tokenizer.unk_id else None


def _fill(parts: Iterable[_Part], query: str, system: str, answer: str = "") -> list[str | _Token]:
    texts = {_Slot.QUERY: query, _Slot.SYSTEM: system, _Slot.ANSWER: answer}
    return [texts[part] if isinstance(part, _Slot) else part for part in parts]


def _encode(tokenizer: Tokenizer, parts: Iterable[str | _Token]) -> list[int]:
    """Neighbouring texts are encoded as one run."""
    ids: list[int] = []
    run: list[str] = []
    for part in (*parts, _BREAK):
        if isinstance(part, str):
            run.append(part)
            continue
        if text := "".join(run):
            ids += tokenizer.encode(text, add_special=False, parse_special=False)
        run.clear()
        if part.id is not None:
            ids.append(part.id)
    return ids


def _turns(messages: Sequence[Mapping[str, Any]]) -> tuple[str, list[tuple[str, str]]]:
    """Gives the system prompt, and one or more pairs of question and answer. A tool's result counts as a question."""
    system = [message for message in messages if message["role"] in ("system", "developer")]
    dialogue = [message for message in messages if message["role"] not in ("system", "developer")]
    turns: list[tuple[str, str]] = []
    for from_assistant, group in groupby(dialogue, key=lambda message: message["role"] == "assistant"):
        if not from_assistant:
            turns.append((_contents(group), ""))
        else:
            turns[-1:] = [(turns[-1][0] if turns else "", _contents(group))]
    return _contents(system), turns or [("", "")]


def _contents(messages: Iterable[Mapping[str, Any]]) -> str:
    return _paragraphs(*(message.get("content") or "" for message in messages))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _end_of_message(tokenizer: Tokenizer, parts: list[_Part], slot: _Slot) -> slice:
    """Finds the end token that follows a slot, with the blanks after it. The slice is empty if there is none."""
    start = stop = parts.index(slot) + 1 if slot in parts else len(parts)
    if start < len(parts) and isinstance(token := parts[start], _Token) and token.id in tokenizer.end_ids:
        stop += 1
        while stop < len(parts) and isinstance(text := parts[stop], str) and text.isspace():
            stop += 1
    return slice(start, stop)


def _closing(tokenizer: Tokenizer, parts: list[_Part]) -> list[str | _Token]:
    """Templates do not say what ends an earlier answer, so this gives what ends a question, or else the end token."""
    if closing := parts[_end_of_message(tokenizer, parts, _Slot.QUERY)]:
        return _fill(closing, "", "")
    return ["\n" if tokenizer.eos_id is None else _Token(tokenizer.eos_id)]


def _without_preamble(tokenizer: Tokenizer, parts: list[_Part]) -> list[_Part]:
    """Gives the template of later turns, which repeat neither `{bos}` nor a system message that stands on its own."""
    end = _end_of_message(tokenizer, parts, _Slot.SYSTEM)
    if parts[end] and _Slot.QUERY in parts[end.stop :]:
        return parts[end.stop :]
    return parts[1:] if parts[:1] == [_Token(tokenizer.bos_id, "bos")] else parts
