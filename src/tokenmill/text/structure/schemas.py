"""Rewrites a JSON schema into keywords that llguidance can enforce.

In strict mode the result never allows a value that the original forbids, and what has no such rewriting is left for
llguidance to refuse by name. Otherwise, what cannot be enforced is dropped.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from tokenmill.errors import InvalidRequestError
from tokenmill.text.structure import string_formats

Schema = dict[str, Any]

MAX_OPTIONAL_PROPERTIES = 1000  # The time to compile an object grows with the square of their number.

_HOLD_ONE = ("items", "additionalItems", "additionalProperties", "contentSchema")
_HOLD_A_LIST = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"type", "title", "description", "examples", "default"}
_LOOK_AROUND = re.compile(r"\(\?<?[=!]|(?<!\\)\\[bB1-9]")
_FINITE_PATTERN = re.compile(r"\^[^*+{]{0,256}\$")


def enforceable(schema: Mapping[str, Any], param: str, *, strict: bool) -> Schema:
    try:
        rewritten: Schema = _Rewriter(schema, param, strict).rewrite(schema)
    except RecursionError:
        raise InvalidRequestError(f"{param} is nested too deeply.", param=param) from None
    return rewritten


def target_of(root: Mapping[str, Any], reference: object) -> Any:
    """Gives the part of a schema that a local `$ref` points to, or None if there is none."""
    found: Any = root
    for step in unquote(str(reference)).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step) if isinstance(found, Mapping) else None
    return found


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], param: str, strict: bool) -> None:
        self._root, self._param, self._strict = root, param, strict

    def rewrite(self, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        schema = dict(given)
        self._spell_out_property_names(schema)
        self._limit_optional_properties(schema)
        for keyword, value in schema.items():
            if keyword in _HOLD_A_LIST and isinstance(value, list | tuple):
                schema[keyword] = [self.rewrite(each) for each in value]
            elif keyword in _HOLD_BY_NAME and isinstance(value, Mapping):
                schema[keyword] = {name: self.rewrite(each) for name, each in value.items()}
            elif keyword in _HOLD_ONE:
                schema[keyword] = self.rewrite(value)
        _spell_out_format(schema)
        _fold_spent_patterns(schema)
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        # Older releases of zod write `not: {}` for an absent value, and of pydantic a look-ahead for a decimal's text.
        if isinstance(options := schema.get("anyOf"), list):
            schema["anyOf"] = [each for each in options if not _is_unusable(each)] or options
        if not self._strict:
            if _has_look_around(schema):
                del schema["pattern"]
            if str(schema.get("$ref")).startswith("#/") and target_of(self._root, schema["$ref"]) is None:
                del schema["$ref"]
        return schema

    def _spell_out_property_names(self, schema: Schema) -> None:
        """pydantic and zod describe a dictionary's keys with `propertyNames`, and its values as additional."""
        names = schema.get("propertyNames")
        if isinstance(names, Mapping) and names.keys() == {"$ref"}:
            names = target_of(self._root, names["$ref"])
        if not (names is True or (isinstance(names, Mapping) and names.get("type", "string") == "string")):
            return
        rules = {} if names is True else {key: value for key, value in names.items() if key not in _ANNOTATIONS}
        if rules and (schema.get("properties") or schema.get("patternProperties")):
            return
        values = schema.get("additionalProperties", True)
        if rules.keys() == {"enum"} and isinstance(rules["enum"], list):
            keys = [name for name in rules["enum"] if isinstance(name, str)]
            schema |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        elif pattern := _pattern_of_names(rules):
            schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        elif rules:
            return
        del schema["propertyNames"]

    def _limit_optional_properties(self, schema: Schema) -> None:
        declared, required = schema.get("properties"), schema.get("required", [])
        if not (isinstance(declared, Mapping) and isinstance(required, list)):
            return
        needed = declared.keys() & map(str, required)
        if (optional := len(declared) - len(needed)) <= MAX_OPTIONAL_PROPERTIES:
            return
        if self._strict:
            message = (
                f"{self._param} has an object with {optional} optional properties, and the limit is "
                f"{MAX_OPTIONAL_PROPERTIES}. Require some of them, or nest them in smaller objects."
            )
            raise InvalidRequestError(message, param=self._param)
        schema["properties"] = {name: rule for name, rule in declared.items() if name in needed}
        schema["additionalProperties"] = True


def _pattern_of_names(rules: Mapping[str, Any]) -> str | None:
    match rules:
        case {"pattern": str(pattern), **others} if others.keys() <= {"format"}:
            return string_formats.without_look_ahead(others.get("format"), pattern)
        case {"format": str(name), **others} if not others:
            pattern = string_formats.PATTERNS.get("uuid4" if name == "uuid" else name, "")
            return f"^({pattern})$" if pattern else None
    if rules and rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _spell_out_format(schema: Schema) -> None:
    """A format that has no pattern here, such as `path` or `password`, is only an annotation, as the standard says."""
    name = schema.get("format")
    if not isinstance(name, str):
        return
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = string_formats.without_look_ahead(name, pattern)
    elif name in string_formats.PATTERNS:
        schema["pattern"] = f"^({string_formats.PATTERNS[name]})$"
    if name not in string_formats.BUILT_IN:
        del schema["format"]


def _fold_spent_patterns(schema: Schema) -> None:
    """Moves a pattern that matches only declared properties into those.

    Otherwise the grammar would allow a comma for one more property, although no name is left for it.
    """
    declared, patterns = schema.get("properties"), schema.get("patternProperties")
    if not (isinstance(declared, dict) and isinstance(patterns, dict)):
        return
    for pattern in [each for each in patterns if _FINITE_PATTERN.fullmatch(str(each))]:
        if names := _sole_matches(pattern, [name for name in declared if isinstance(name, str)]):
            rule = patterns.pop(pattern)
            declared |= {name: {"allOf": [declared[name], rule]} for name in names}


def _sole_matches(pattern: str, names: list[str]) -> list[str]:
    """Gives the names that the pattern matches, if it matches nothing else. Python's `re` could take forever on it."""
    from llguidance import LLMatcher, LLTokenizer, regex_to_lark

    vocabulary = LLTokenizer("byte")
    matcher = LLMatcher(vocabulary, f"start: /{regex_to_lark(pattern, 'dw')}/", log_level=0)
    spellings = {(*name.encode(), vocabulary.eos_token): name for name in names}
    matches = {ids: name for ids, name in spellings.items() if matcher.validate_tokens(list(ids)) == len(ids)}
    prefixes = {ids[:length] for ids in matches for length in range(len(ids) + 1)}
    for prefix in prefixes - matches.keys():
        walker = matcher.deep_copy()
        walker.consume_tokens(list(prefix))
        mask = int.from_bytes(walker.compute_bitmask(), "little")
        if any(mask >> token & 1 and (*prefix, token) not in prefixes for token in range(mask.bit_length())):
            return []
    return list(matches.values())


def _has_look_around(schema: Mapping[str, Any]) -> bool:
    return isinstance(pattern := schema.get("pattern"), str) and bool(_LOOK_AROUND.search(pattern))


def _is_unusable(option: object) -> bool:
    return isinstance(option, Mapping) and (option.get("not") == {} or _has_look_around(option))
