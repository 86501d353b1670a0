"""Turns a call's arguments into JSON text piece by piece, while the model is still writing them.

The grammar has made sure that the arguments are well formed. Still, no text makes a reader fail or loop.
"""

import json
import re
from collections.abc import Callable
from typing import Protocol

from tokenmill.text.structure.argument_syntax import WORDS_IN_JSON, JsonArguments, NamedArguments
from tokenmill.text.structure.schema_cases import ArgumentTypes, type_of_value, typed_json
from tokenmill.text.structure.schemas import Schema

_JSON_SIGNS = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)
_BEFORE_JSON = re.compile(r"^[^{\[]*")
_WORD = re.compile(r"[\w.+-]+")
_PLAIN_OR_ESCAPE = re.compile(r"""[^'"\\]+|\\.|['"]""", re.DOTALL)
_OPENS = {"[": "array", "{": "object", **dict.fromkeys("-0123456789", "integer")}


class ArgumentReader(Protocol):
    is_complete: bool

    def read(self, text: str) -> tuple[str, str]:
        """Gives the next piece of JSON, and the rest of the text, which the next call of `read` must begin with."""


def argument_reader(
    syntax: JsonArguments | NamedArguments, parameters: Schema, as_read: Callable[[str], str]
) -> ArgumentReader:
    """`as_read` gives a fixed text of the format as it appears in the answer, where special tokens have stand-ins."""
    if isinstance(syntax, JsonArguments):
        return _JsonReader()
    return _TagReader(syntax, parameters, as_read) if syntax.value_end else _NotationReader(syntax, as_read)


def length_before(text: str, *markers: str) -> int:
    """Counts the characters of a text without markers that cannot turn out to be the start of one."""
    begun = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
    return len(text) - max(begun, default=0)


def _in_json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class _JsonReader:
    """Passes an object or array on as it is, and only has to find its end."""

    def __init__(self) -> None:
        self.is_complete = False
        self._depth, self._in_string = 0, False

    def read(self, text: str) -> tuple[str, str]:
        if not self._depth:
            text = _BEFORE_JSON.sub("", text, count=1)
        for sign in _JSON_SIGNS.finditer(text):
            if sign[0] == "\\":  # The character that it escapes is yet to come.
                return text[: sign.start()], text[sign.start() :]
            if sign[0] == '"':
                self._in_string = not self._in_string
            elif sign[0] in "{}[]" and not self._in_string:
                self._depth += 1 if sign[0] in "{[" else -1
                if not self._depth:
                    self.is_complete = True
                    return text[: sign.end()], text[sign.end() :]
        return text, ""


class _SteppingReader:
    """Each step consumes what it can of `_text`, and tells whether another step can follow without more text."""

    def __init__(self, first_step: Callable[[], bool]) -> None:
        self.is_complete = False
        self._step, self._text, self._json = first_step, "", ["{"]

    def read(self, text: str) -> tuple[str, str]:
        self._text = text
        while not self.is_complete and self._step():
            pass
        pieces, self._json = self._json, []
        return "".join(pieces), self._text

    def _take(self, length: int, skip: int = 0) -> str:
        taken, self._text = self._text[:length], self._text[length + skip :]
        return taken

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """Takes what is certain to precede the marker, and tells whether the marker was there too."""
        if (index := self._text.find(marker)) >= 0:
            return self._take(index, len(marker)), True
        return self._take(length_before(self._text, marker)), False


class _TagReader(_SteppingReader):
    """Reads arguments between tags. A value is a string, unless its schema allows another type that it spells."""

    def __init__(self, syntax: NamedArguments, parameters: Schema, as_read: Callable[[str], str]) -> None:
        super().__init__(self._key)
        self._before_key, self._after_key = as_read(syntax.before_key), as_read(syntax.after_key)
        self._value_end = as_read(syntax.value_end)
        self._argument_types = ArgumentTypes(parameters)
        self._types: set[str] = set()
        self._comma = ""
        self._undecided: list[str] = []
        self._nested = _JsonReader()

    def _key(self) -> bool:
        self._text = self._text.lstrip()
        if not self._text.startswith(self._before_key):
            if not self._before_key.startswith(self._text):
                self._json.append("}")
                self.is_complete = True
            return False
        if (index := self._text.find(self._after_key, len(self._before_key))) < 0:
            return False
        name = self._take(index, len(self._after_key)).removeprefix(self._before_key)
        self._json.append(f'{self._comma}"{_in_json_string(name)}": ')
        self._comma, self._types, self._step = ", ", self._argument_types.of(name), self._value_start
        return True

    def _value_start(self) -> bool:
        """Streams a value as soon as its type is certain."""
        end = self._text.find(self._value_end)
        start = self._text[: end if end >= 0 else length_before(self._text, self._value_end)]
        opens = _OPENS.get(start[:1])
        words = [word for word, text in WORDS_IN_JSON.items() if type_of_value(json.loads(text)) in self._types]
        if end < 0 and (not start or any(word.startswith(start) for word in words)):
            return False
        if "string" not in self._types and opens in ("array", "object"):
            self._step = self._json_value
        elif "string" not in self._types or opens in self._types or start in words:
            self._step = self._undecided_value
        else:
            self._json.append('"')
            self._step = self._string_value
        return True

    def _string_value(self) -> bool:
        text, has_ended = self._take_until(self._value_end)
        self._json.append(_in_json_string(text) + '"' * has_ended)
        return has_ended and self._to_next_key()

    def _json_value(self) -> bool:
        """The end tag may also stand inside one of the value's strings, so the brackets say where the value ends."""
        piece, self._text = self._nested.read(self._text)
        self._json.append(piece)
        if self._nested.is_complete:
            self._nested, self._step = _JsonReader(), self._after_json_value
        return self._step != self._json_value

    def _after_json_value(self) -> bool:
        return self._take_until(self._value_end)[1] and self._to_next_key()

    def _undecided_value(self) -> bool:
        text, has_ended = self._take_until(self._value_end)
        self._undecided.append(text)
        if has_ended:
            self._json.append(typed_json("".join(self._undecided), self._types))
            self._undecided = []
        return has_ended and self._to_next_key()

    def _to_next_key(self) -> bool:
        self._step = self._key
        return True


class _NotationReader(_SteppingReader):
    """Reads arguments whose notation shows each value's type, as Python's does."""

    def __init__(self, syntax: NamedArguments, as_read: Callable[[str], str]) -> None:
        super().__init__(self._bare_key)
        self._syntax, self._notation = syntax, syntax.notation
        self._quotes = [as_read(quote) for quote in syntax.notation.quotes]
        self._quote = ""
        self._brackets: list[str] = []  # These are the ones that are open inside the arguments.

    def _bare_key(self) -> bool:
        self._text = self._text.lstrip(" ")
        after_key = self._notation.colon if self._brackets else self._syntax.after_key
        if not self._text.startswith("}" if self._brackets else self._syntax.closing):
            if (index := self._text.find(after_key)) < 0:
                return False
            self._json.append(f'"{_in_json_string(self._take(index, len(after_key)))}": ')
        self._step = self._part
        return True

    def _part(self) -> bool:
        text = self._text = self._text.lstrip(" ")
        if quote := next((quote for quote in self._quotes if text.startswith(quote)), None):
            self._json.append('"')
            self._quote = self._take(len(quote))
            self._step = self._escaped_string if self._notation.has_escapes else self._raw_string
        elif any(quote.startswith(text) for quote in self._quotes):
            return False
        elif word := _WORD.match(text):
            if word.end() == len(text):
                return False
            self._json.append(WORDS_IN_JSON.get(self._take(word.end()), word[0]))
        else:
            self._punctuation(self._take(1))
        return True

    def _punctuation(self, sign: str) -> None:
        if sign in "[{":
            self._brackets.append(sign)
        elif sign in "]})":
            if not self._brackets:
                sign, self.is_complete = "}", True
            del self._brackets[-1:]
        self._json.append(f"{sign} " if sign in ",:" else sign)
        in_bare_object = not self._brackets or (self._brackets[-1] == "{" and self._notation.has_bare_keys)
        if sign in "{," and in_bare_object:
            self._step = self._bare_key

    def _raw_string(self) -> bool:
        text, has_ended = self._take_until(self._quote)
        self._json.append(_in_json_string(text))
        return has_ended and self._end_string()

    def _escaped_string(self) -> bool:
        """The grammar allows only escapes that JSON has too, and an escaped single quote."""
        position = 0
        while part := _PLAIN_OR_ESCAPE.match(self._text, position):
            position = part.end()
            if part[0] == self._quote:
                self._take(position)
                return self._end_string()
            self._json.append(part[0].replace("\\'", "'") if part[0][0] == "\\" else _in_json_string(part[0]))
        self._take(position)
        return False

    def _end_string(self) -> bool:
        self._json.append('"')
        self._step = self._part
        return True
