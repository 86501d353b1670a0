"""One interface to every vocabulary, whichever file it came from."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import tokenizers

from tokenmill.errors import InvalidRequestError
from tokenmill.text import system_messages
from tokenmill.text.controls import LiteralEncoder, any_of, is_control
from tokenmill.text.messages import MarkedText
from tokenmill.text.pieces import Pieces
from tokenmill.text.template_repairs import repaired
from tokenmill.text.unicode import require_unicode
from tokenmill.text.windows import encode_all

if TYPE_CHECKING:
    from tokenmill.text.chat import ChatTemplate


class Tokenizer:
    """A tokenizer is safe to use from several threads, and releases the GIL while it encodes."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        end_ids: Iterable[int] = (),
        chat_template: str | None = None,
    ) -> None:
        """`named_tokens` gives the spelling of bos_token, eos_token and the like."""
        self._backend = backend
        self.named_tokens = named_tokens
        self.chat_source = chat_template or ""
        added = backend.get_added_tokens_decoder()
        self._controls = [token.content for token in added.values() if is_control(token)]
        self.special_tokens: Mapping[str, int] = {token.content: id_ for id_, token in added.items() if token.special}
        self.vocab_size: int = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self.bos_id, self.eos_id, self.unk_id = (
            self.token_id(named_tokens[name]) if name in named_tokens else None
            for name in ("bos_token", "eos_token", "unk_token")
        )
        masks = (named_tokens.get("mask_token"), "[MASK]", "<mask>")
        self.mask_token = next((mask for mask in masks if mask in self.special_tokens), None)
        self.end_ids = frozenset(id_ for id_ in (*end_ids, self.eos_id) if id_ is not None)
        self.pieces = Pieces(backend, self.vocab_size, frozenset(self.special_tokens.values()))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_source)

    def token_id(self, spelling: str) -> int | None:
        try:
            token_id: int | None = self._backend.token_to_id(spelling)
        except (TypeError, UnicodeError):  # The spelling holds a lone surrogate.
            return None
        return token_id

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds what the model expects around a text, such as BOS.

        Without `parse_special`, the spelling of a control token is text like any other.
        """
        require_unicode(text, "prompt")
        ids = next(encode_all(self._backend, [text])) if parse_special else self._literal.encode([text])
        if add_special:
            before, after = self.frame
            ids[:0] = before
            ids += after
        return ids

    def encode_unframed(self, texts: Sequence[str], param: str) -> Iterator[list[int]]:
        """Leaves out what the model expects around a text. `param` names the request's field in an error.

        The texts are encoded as they are asked for, so refusing the first costs nothing for the others.
        """
        for text in texts:
            require_unicode(text, param)
        return encode_all(self._backend, texts)

    def join_pair(self, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """Joins two unframed texts into one input, and gives its token ids and the token type of each."""
        ids: list[int] = []
        types: list[int] = []
        for text, token_id, token_type in self._pair_frame:
            part = [token_id] if text is None else (first, second)[text]
            ids += part
            types += [token_type] * len(part)
        return ids, types

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        *,
        continues: bool = False,
    ) -> list[int]:
        """Encodes the prompt for the assistant's next turn. The template writes BOS itself if the model wants one.

        `variables` are what else it may read, such as `tools`. With `continues`, the last message is left open.
        """
        prompt, parts = self._render(messages, variables, continues)
        return self.encode(prompt, add_special=False) if parts is None else self._literal.encode(parts)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        *,
        continues: bool = False,
    ) -> list[str]:
        """Gives the prompt of `encode_chat` as parts, which alternate between text and control tokens."""
        prompt, parts = self._render(messages, variables, continues)
        return parts or self.split_controls(prompt)

    def split_controls(self, text: str) -> list[str]:
        """Cuts a text that we wrote ourselves into such parts."""
        return self._control_pattern.split(text)

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        return self._literal.encode(parts)

    def _render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None, continues: bool
    ) -> tuple[str, list[str] | None]:
        if not messages:
            raise InvalidRequestError("`messages` is empty. Send at least one message.", param="messages")
        render = self._chat_template.render_open if continues else self._chat_template.render
        if self._needs_parts:
            whole = len(messages) - continues
            messages = [*map(_in_parts, messages[:whole]), *messages[whole:]]
        return render(messages, variables)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision models read every message as a list of parts, and so drop a plain text."""

        def shows(message: Mapping[str, Any]) -> bool:
            with suppress(InvalidRequestError):
                return "Probe0" in self._chat_template.render([message])[0]
            return False

        message = {"role": "user", "content": "Probe0"}
        return "image" in self.chat_source and not shows(message) and shows(_in_parts(message))

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return any_of(self._controls)

    @cached_property
    def shows_later_system_messages(self) -> bool:
        return system_messages.shows_in_place(lambda messages: self._chat_template.render(messages)[0])

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        """Ids beyond the vocabulary give no text, nor do special tokens unless they are kept."""
        spell = self.spelling if keep_special else self.pieces.__getitem__
        text = bytearray()  # Joining a list would take 80 bytes more for each token.
        spoken = filter(spell, ids)
        if (first := next(spoken, None)) is not None:
            text += self.pieces.opening(first) or spell(first).lstrip(b" ")
        for token_id in spoken:
            text += spell(token_id)
        return text.decode(errors="replace")

    def spelling(self, token_id: int) -> bytes:
        """Gives a token's piece or, since a special token has none, its name."""
        return self.pieces[token_id] or self._special_names.get(token_id, b"")

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds the spellings of special tokens."""
        return any_of(filter(None, self.special_tokens))

    @cached_property
    def _special_names(self) -> dict[int, bytes]:
        return {token_id: name.encode() for name, token_id in self.special_tokens.items()}

    @cached_property
    def _literal(self) -> LiteralEncoder:
        return LiteralEncoder(self._backend)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """Gives the ids that `add_special` puts before and after a text."""
        # A vocabulary without an unknown token drops a letter that it lacks, so its own tokens are tried next.
        texts = chain("a", (self._backend.decode([token]) for token in range(self._backend.get_vocab_size())))
        probe = next(each for each in map(self._backend.encode, texts) if 0 in each.special_tokens_mask)
        is_added = probe.special_tokens_mask
        return probe.ids[: is_added.index(0)], probe.ids[len(is_added) - is_added[::-1].index(0) :]

    @cached_property
    def _pair_frame(self) -> list[tuple[int | None, int, int]]:
        """Gives for each place in a pair the index of the text that goes there (or None), a token id and a type."""
        probe = self._backend.encode("a", "a")
        places = list(zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True))
        return [place for i, place in enumerate(places) if place[0] is None or not i or places[i - 1][0] != place[0]]

    @cached_property
    def _chat_template(self) -> "ChatTemplate":
        if not self.chat_source:
            raise InvalidRequestError(
                "This model has no chat template, so it cannot take messages. "
                "Send a plain prompt instead, or use the model's instruct or chat variant.",
                param="messages",
            )
        from tokenmill.text.chat import ChatTemplate  # Jinja is slow to import.

        return ChatTemplate(repaired(self.chat_source), self.named_tokens, self._controls)


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    text = message.get("content")
    return {**message, "content": [{"type": "text", "text": text}]} if isinstance(text, str | MarkedText) else message
