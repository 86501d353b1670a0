"""Writes the grammar of one function's arguments, from its schema and the syntax of the model's call format.

llguidance compiles a schema only as JSON. For any other syntax the structure is written out here, and only numbers and
JSON strings are left to llguidance. Where the syntax has several spellings of the same value, the grammar mostly allows
just the chat template's, so that a call which comes back in the next request is found in the prefix cache.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenmill.text.structure import string_formats
from tokenmill.text.structure.argument_syntax import JsonArguments, NamedArguments
from tokenmill.text.structure.lark import ANY, Lark
from tokenmill.text.structure.output_constraints import ANY_OBJECT, escaped, json_rule
from tokenmill.text.structure.schema_cases import (
    TYPES,
    ArgumentTypes,
    SchemaCases,
    UnenforceableError,
    properties_of,
    required_of,
    typed_json,
    types_among,
)
from tokenmill.text.structure.schemas import Schema
from tokenmill.text.structure.tools import Tool

_MAX_UNORDERED = 64  # llguidance keeps the set of keys that an object has so far in one 64-bit word.
# Counting characters makes each mask a walk over the whole vocabulary. A larger maxLength is seldom reached, so only a
# strict function pays that price for it.
_MAX_LENIENT_LENGTH = 1024
_NUMBER_KEYWORDS = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("type", "minLength", "maxLength", "pattern", "format")
_FIRST_CHARACTERS = {"integer": r"\-0-9", "array": r"\[", "object": r"\{"}
_HEX = "[0-9a-fA-F]"
_IN_SINGLE_QUOTES = rf"""([^'\\]|\\['"\\nrtbf]|\\u([0-9a-cA-CeEfF]{_HEX}|[dD][0-7]){_HEX}{{2}})"""
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def arguments_rule(lark: Lark, syntax: JsonArguments | NamedArguments, tool: Tool) -> str:
    """May raise UnenforceableError, unless the tool has been loosened."""
    try:
        if isinstance(syntax, JsonArguments):
            schema = ANY_OBJECT if tool.is_loosened else tool.parameters
            return lark.rule(json_rule(schema, strict=tool.is_strict, compact=syntax.is_compact))
        schema = _any_arguments(tool.parameters, syntax) if tool.is_loosened else tool.parameters
        return _NamedGrammar(lark, syntax, schema, tool.is_strict).arguments()
    except RecursionError:
        raise UnenforceableError("it is nested too deeply, or refers to itself without end.") from None


def _any_arguments(parameters: Schema, syntax: NamedArguments) -> Schema:
    """Allows any arguments, except that one which the reader passes on as JSON must be JSON."""
    if not syntax.value_end:
        return ANY_OBJECT
    types = ArgumentTypes(parameters)
    as_json = {"type": [name for name in TYPES if name != "string"]}
    others_are_text = "string" in types.of("")
    exceptions = [name for name in types.declared if ("string" in types.of(name)) != others_are_text]
    patterns = {f"^({'|'.join(map(escaped, exceptions))})$": as_json if others_are_text else True} if exceptions else {}
    return {**ANY_OBJECT, "patternProperties": patterns, "additionalProperties": others_are_text or as_json}


class _NamedGrammar:
    """A method that gives None has found a schema that no value satisfies, or none that this syntax can spell."""

    def __init__(self, lark: Lark, syntax: NamedArguments, parameters: Schema, strict: bool) -> None:
        self._lark, self._syntax, self._notation = lark, syntax, syntax.notation
        self._parameters, self._strict = parameters, strict
        self._cases = SchemaCases(parameters, strict=strict)
        self._values: dict[str, str | None] = {}

    def arguments(self) -> str:
        objects = [case for case in self._cases.of(self._parameters) if case.get("type") == "object"]
        pairs = [self._pairs(case, self._syntax, self._argument, bare_keys=True) for case in objects]
        if not (rule := self._one_of(pairs)):
            raise UnenforceableError("no arguments that the model's call format can spell satisfy it.")
        return rule

    def _argument(self, schema: Any) -> str | None:
        """Matches the value of a whole argument, and the text after it."""
        lark, syntax = self._lark, self._syntax
        if not syntax.value_end:
            return self._value(schema)
        cases = self._cases.of(schema)
        options: list[str | None] = []
        types = types_among(cases)
        constants = [text for case in cases for value in _constants(case) for text in self._bare(value, types)]
        if constants:
            options.append(self._ended(_any_text_of(constants), syntax.value_end))
        # The reader prefers a number, array or object to a string. A strict function must not get an unchecked one.
        barred = "".join(signs for name, signs in _FIRST_CHARACTERS.items() if name in types and self._strict)
        for case in (case for case in cases if not _constants(case)):
            if case["type"] == "string":
                options.append(self._text_ended(case, syntax.value_end, barred))
            elif rule := self._case(case):
                options.append(f"{rule} {lark.literal(syntax.value_end)}")
        value = self._one_of(options)
        return value and f"{value} {lark.literal(syntax.after_value.removeprefix(syntax.value_end))}"

    def _bare(self, value: Any, types: set[str]) -> tuple[str, ...]:
        """Gives the spellings of a constant without quotes. There is none if it would be read as another value."""
        if self._syntax.words and (value is None or isinstance(value, bool)):
            return self._syntax.words.of(value)
        text = self._syntax.write_value(value)
        return (text,) if self._syntax.value_end not in text and json.loads(typed_json(text, types)) == value else ()

    def _value(self, schema: Any) -> str | None:
        key = json.dumps(schema)
        self._cases.spend(1 + len(key) // 64)
        if key not in self._values:
            # The name is known before the rule is, because the schema may refer to itself.
            name = self._values[key] = self._lark.new_name()
            cases = self._cases.of(schema)
            constants = [value for case in cases for value in _constants(case)]
            rule = self._one_of([*self._constants(constants), *(self._case(c) for c in cases if not _constants(c))])
            if rule:
                self._lark.define(name, rule)
            else:
                self._values[key] = None
        return self._values[key]

    def _constants(self, values: list[Any]) -> Iterable[str]:
        """An enum becomes one terminal, since a rule with thousands of alternatives would exceed the parser's limit."""
        notation, spellings = self._notation, list[str]()
        strings = [value for value in values if isinstance(value, str)]
        if notation.has_escapes:
            spellings += [notation.quoted(text, quote) for text in strings for quote in notation.quotes]
        elif strings := [text for text in strings if notation.quotes[0] not in text]:
            yield f"{self._lark.literal(notation.quotes[0])} {self._ended(_any_text_of(strings), notation.quotes[0])}"
        for value in values:
            if value is None or isinstance(value, bool):
                spellings += notation.words.of(value)
            elif isinstance(value, int | float):
                spellings.append(notation.write(value))
            elif not isinstance(value, str):
                yield from filter(None, [self._case(_schema_of(value))])
        if spellings:
            yield self._lark.terminal(_any_text_of(spellings))

    def _case(self, case: Schema) -> str | None:
        match case["type"]:
            case "string":
                return self._one_of(self._string(case, quote) for quote in self._notation.quotes)
            case "array":
                return self._array(case)
            case "object":
                syntax = NamedArguments(after_key=self._notation.colon, separator=self._notation.comma, closing="}")
                pairs = self._pairs(case, syntax, self._value, bare_keys=self._notation.has_bare_keys)
                return pairs and f'"{{" {pairs}'
        return self._as_json(case, _NUMBER_KEYWORDS)

    def _string(self, case: Schema, quote: str) -> str | None:
        if quote == '"':
            return self._as_json(case, _STRING_KEYWORDS)
        if not self._notation.has_escapes:
            return f"{self._lark.literal(quote)} {self._text_ended(case, quote)}"
        if "pattern" in case:
            return None  # It would have to see through escapes, which llguidance can do only in double quotes.
        text = " & ".join([f"/{_IN_SINGLE_QUOTES}{self._length(case)}/", *_patterns(case)])
        return self._lark.terminal(f"/'/ ({text}) /'/", "PATTERN" if _patterns(case) else "TEXT")

    def _length(self, case: Schema) -> str:
        """Gives the quantifier that a string's characters must satisfy."""
        fewest, most = _count(case, "minLength") or 0, _count(case, "maxLength")
        if most is None or (most > _MAX_LENIENT_LENGTH and not self._strict):
            return f"{{{fewest},}}" if fewest else "*"
        return f"{{{fewest},{most}}}"

    def _as_json(self, case: Schema, keywords: Iterable[str]) -> str:
        schema = {keyword: case[keyword] for keyword in keywords if keyword in case}
        return self._lark.rule(json_rule(schema, strict=self._strict, compact=True))

    def _array(self, case: Schema) -> str | None:
        leading, others = case.get("prefixItems"), case.get("items", True)
        if isinstance(others, list | tuple):  # Older drafts give a tuple's items so.
            leading, others = others, case.get("additionalItems", True)
        fewest, most = _count(case, "minItems") or 0, _count(case, "maxItems")
        items: list[str] = []
        rest = self._value(others)
        for schema in leading[:most] if isinstance(leading, list | tuple) else ():
            if not (item := self._value(schema)):
                rest = None
                break
            items.append(item)
        if rest and not items and most != 0:
            items.append(rest)  # The first item has no comma before it, so it is spelt out like a leading one.
        most = most if rest else len(items)
        if most is not None and fewest > most:
            return None
        comma, tail = self._lark.literal(self._notation.comma), ""
        if most is None or most > len(items):
            tail = f"({comma} {rest}){{{max(fewest - len(items), 0)},{'' if most is None else most - len(items)}}}"
        for index in reversed(range(len(items))):
            tail = self._lark.rule(f"{comma if index else ''} {items[index]} {tail}") + "?" * (index >= fewest)
        return f'"[" {tail} "]"'

    def _pairs(
        self, case: Schema, syntax: NamedArguments, value_of: Callable[[Any], str | None], *, bare_keys: bool
    ) -> str | None:
        """Matches the declared properties, then any others, then the closing."""
        lark, declared, required = self._lark, properties_of(case), required_of(case)

        def pair(key: str | None, schema: Any) -> str | None:
            if not (key and (value := value_of(schema))):
                return None
            return lark.rule(f"{lark.literal(syntax.before_key)} {key} {lark.literal(syntax.after_key)} {value}")

        # A key without quotes runs to the first character of what follows it, and must not look like the closing.
        stop = escaped(syntax.after_key[0])
        bare = rf"[^{stop}{escaped(syntax.closing)}\x00-\x20][^{stop}\x00-\x1f]*" if bare_keys else None
        each = {
            name: pair(self._key(name, syntax, bare_keys), declared[name]) for name in self._notation.ordered(declared)
        }
        pairs = {name: rule for name, rule in each.items() if rule}
        if not pairs.keys() >= set(required):
            return None
        other = self._one_of(pair(key, schema) for key, schema in self._other_keys(case, bare))
        separator, closing = lark.literal(syntax.separator), lark.literal(syntax.closing)
        end = f"({separator} {other})* {closing}" if other else closing
        without_declared = [] if required else [closing, *([f"{other} {end}"] if other else [])]
        in_order = self._notation.sorts_keys or len(pairs) > _MAX_UNORDERED
        arrange = self._in_order if in_order else self._in_any_order
        return lark.one_of([*arrange(pairs, required, separator, end), *without_declared])

    def _in_order(self, pairs: Mapping[str, str], required: list[str], separator: str, end: str) -> list[str]:
        """Gives an alternative for each pair that can come first."""
        starts: list[str] = []
        rest, needed = end, set(required)
        for name, pair in reversed(list(pairs.items())):
            starts = [f"{pair} {rest}", *([] if name in needed else starts)]
            rest = self._lark.rule(f"({separator} {pair}){'' if name in needed else '?'} {rest}")
        return starts

    def _in_any_order(self, pairs: Mapping[str, str], required: list[str], separator: str, end: str) -> list[str]:
        """Models do not keep to the schema's order, and one that had to would lose the arguments that it passed over.

        The rule's parameter has a bit for each pair that has been written, and the required pairs have the lowest.
        """
        if not pairs:
            return []
        rules = [pairs[name] for name in (*required, *(name for name in pairs if name not in required))]
        rest = self._lark.new_name()
        steps = [f"{separator} {pair} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, pair in enumerate(rules)]
        condition = f" %if is_ones([0:{len(required)}])" if required else ""
        self._lark.define(f"{rest}::_", " | ".join([*steps, self._lark.rule(end) + condition]))
        return [f"{pair} {rest}::{1 << bit:#x}" for bit, pair in enumerate(rules)]

    def _key(self, name: str, syntax: NamedArguments, is_bare: bool) -> str | None:
        if not is_bare:
            return self._one_of(self._constants([name]))
        is_readable = name[:1] not in ("", " ", syntax.closing) and syntax.after_key[0] not in name
        return json.dumps(name) if is_readable else None

    def _other_keys(self, case: Schema, bare: str | None) -> Iterable[tuple[str, Any]]:
        """Gives a terminal for each kind of key that is not declared, with the schema of its values."""
        patterns = case.get("patternProperties")
        patterns = patterns if isinstance(patterns, Mapping) else {}
        declared = properties_of(case)
        if len(patterns) + bool(declared) > 1:
            self._cases.cannot_enforce("patternProperties that may overlap with other properties")
        taken = [f"~{_any_text_of(declared)}"] if declared else []
        for pattern, schema in [*patterns.items(), (None, case.get("additionalProperties", True))]:
            own = [] if pattern is None else [_searched(str(pattern))]
            if schema is not False:
                body = " & ".join([f"/{bare}/" if bare else r"/[^\x22\x27\x5c\x00-\x1f]*/", *taken, *own])
                quoted = " | ".join(
                    f"{json.dumps(quote)} ({body}) {json.dumps(quote)}" for quote in self._notation.quotes
                )
                yield self._lark.terminal(body if bare else quoted, "PATTERN" if patterns else "TEXT"), schema
            taken += [f"~{each}" for each in own]

    def _text_ended(self, case: Schema, marker: str, barred_starts: str = "") -> str:
        """Matches a string without escapes, and the marker that ends it."""
        lark, patterns, length = self._lark, _patterns(case), self._length(case)
        limits = [*patterns, *([f"~/[{barred_starts}]{ANY}/"] if barred_starts else [])]
        if not limits and length == "*":
            return lark.text_until(marker)
        if lark.is_special(marker):
            return self._ended(lark.terminal(" & ".join([f"/(?s:.){length}/", *limits]), "PATTERN"), marker)
        # The reader stops at the first marker, so none may come before the string is valid. A lazy terminal sees to
        # that wherever it can, because barring the marker from all of a long string exhausts llguidance's lexer.
        if fewest := _count(case, "minLength"):
            limits.append(f"~/(?s:.){{0,{fewest - 1}}}{escaped(marker)}{ANY}/")
        if patterns:
            limits.append(f"~/{ANY}{escaped(marker)}{ANY}/")
        text = lark.terminal(" & ".join([f"/(?s:.){length}/", *limits]), "PATTERN")
        return lark.rule(self._ended(text, marker), lazy=True)

    def _ended(self, text: str, marker: str) -> str:
        if self._lark.is_special(marker):
            return f"{self._lark.terminal(text)} {self._lark.literal(marker)}"
        return self._lark.terminal(f"{text} {json.dumps(marker)}")

    def _one_of(self, options: Iterable[str | None]) -> str | None:
        possible = [option for option in options if option]
        return self._lark.one_of(possible) if possible else None


def _constants(case: Schema) -> list[Any]:
    """Gives all the values of a case that has only a few, and nothing for any other."""
    few: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return [case["const"]] if "const" in case else few.get(case["type"], [])


def _schema_of(value: Any) -> Schema:
    """Gives a case that allows just this array or object."""
    if isinstance(value, Mapping):
        properties = {name: {"const": each} for name, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    return {"type": "array", "prefixItems": [{"const": each} for each in value], "items": False, "minItems": len(value)}


def _any_text_of(texts: Iterable[str]) -> str:
    return f"/({'|'.join(map(escaped, texts))})/"


def _count(case: Schema, keyword: str) -> int | None:
    value = case.get(keyword)
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def _patterns(case: Schema) -> list[str]:
    """Gives regular expressions that the whole string must match."""
    limits = []
    if isinstance(pattern := case.get("pattern"), str):
        limits.append(_searched(pattern))
    if pattern := string_formats.BUILT_IN.get(str(case.get("format"))):
        limits.append(_searched(f"^({pattern})$"))
    return limits


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, whereas a terminal must match all of it."""
    from llguidance import regex_to_lark

    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    whole = []
    for parts in branches:
        before, after = "" if "^" in parts else ANY, "" if "$" in parts else ANY
        inner = parts[parts[:1] == ["^"] : len(parts) - (parts[-1:] == ["$"])]
        whole.append(f"{before}({regex_to_lark(''.join(inner), 'dw')}){after}")
    return f"/{'|'.join(whole)}/"
