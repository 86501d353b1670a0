"""Describes, as data, how a call format spells a function's arguments.

Clients always get and send arguments as a JSON object. Some models write them so too (`JsonArguments`). The others
name each argument in a syntax of their own (`NamedArguments`), from which the grammar, the reader and the writer here
are all derived.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Words(NamedTuple):
    """The spellings that a model may use for each constant. The first one is what its chat template writes."""

    true: tuple[str, ...]
    false: tuple[str, ...]
    null: tuple[str, ...]

    def of(self, value: bool | None) -> tuple[str, ...]:
        return self.null if value is None else self.true if value else self.false


# A model that is denied its spelling of null may write a value of another type instead, so both are always allowed.
JSON_WORDS = Words(("true",), ("false",), ("null", "None"))
PYTHON_WORDS = Words(("True",), ("False",), ("None", "null"))
WORDS_IN_JSON = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}


@dataclass(frozen=True, kw_only=True)
class Notation:
    """Says how strings, constants, arrays and objects are written. The defaults describe JSON."""

    comma: str = ", "
    colon: str = ": "
    quotes: tuple[str, ...] = ('"',)  # The model may use any of these, and the first is written in a prompt.
    has_escapes: bool = True  # Without escapes, a string runs to the next quote and can hold anything else.
    has_bare_keys: bool = False
    sorts_keys: bool = False
    words: Words = Words(("true",), ("false",), ("null",))  # noqa: RUF009 - a named tuple is immutable

    def write(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return self.words.of(value)[0]
        if isinstance(value, str):
            return self.quoted(value, self.quotes[0])
        if isinstance(value, Mapping):
            keys = {key: str(key) if self.has_bare_keys else self.write(str(key)) for key in self.ordered(value)}
            return "{" + self.comma.join(text + self.colon + self.write(value[key]) for key, text in keys.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + self.comma.join(map(self.write, value)) + "]"
        return str(value)

    def quoted(self, text: str, quote: str) -> str:
        if self.has_escapes:
            text = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', '"').replace(quote, f"\\{quote}")
        return quote + text + quote

    def ordered(self, keys: Mapping[str, Any]) -> list[str]:
        """Sorts as Jinja's `dictsort` does, which ignores case."""
        return sorted(keys, key=lambda key: str(key).lower()) if self.sorts_keys else list(keys)


JSON = Notation()


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are one JSON object."""

    is_compact: bool = False  # A compact object has no blanks between its parts. Any other may have them or not.

    def write(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False, separators=(",", ":") if self.is_compact else None)


@dataclass(frozen=True, kw_only=True)
class NamedArguments:
    """Each argument is `before_key`, its name, `after_key`, its value and `after_value`.

    `separator` stands between two arguments, and `closing` after the last. In a format with an `after_value`, a string
    has no quotes, so only the function's schema tells the string "1" from the number 1.
    """

    before_key: str = ""
    after_key: str
    after_value: str = ""
    separator: str = ""
    closing: str = ""
    notation: Notation = JSON
    words: Words | None = None  # These replace the notation's words where a constant is a whole argument.
    writes_objects_as_json: bool = False  # This concerns only an object that is a whole argument.

    @property
    def value_end(self) -> str:
        """Gives the text that ends a string without quotes, and so is the only text that it cannot hold."""
        return self.after_value.rstrip()

    def write(self, arguments: Mapping[str, Any]) -> str:
        pairs = (
            f"{self.before_key}{key}{self.after_key}{self.write_value(arguments[key])}{self.after_value}"
            for key in self.notation.ordered(arguments)
        )
        return self.separator.join(pairs) + self.closing

    def write_value(self, value: Any) -> str:
        if self.value_end and isinstance(value, str):
            return value
        if self.words and (value is None or isinstance(value, bool)):
            return self.words.of(value)[0]
        return (JSON if self.writes_objects_as_json and isinstance(value, Mapping) else self.notation).write(value)
