"""Splits a JSON schema into cases, each of which is one constant or has one type.

llguidance does this itself for JSON. Arguments in any other syntax need it done here, both for their grammar and to
give each value its type when it is read.
"""

import json
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

from tokenmill.text.structure.argument_syntax import WORDS_IN_JSON
from tokenmill.text.structure.schemas import Schema, target_of

TYPES = ("string", "number", "boolean", "null", "array", "object")
# Nested alternatives multiply, so a short schema could keep a thread busy for ever. A step handles about one keyword.
_FREE_STEPS, _STEPS_PER_CHARACTER = 5000, 8
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_UNENFORCED = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "minProperties", "maxProperties", "$dynamicRef"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema", "discriminator"}


class UnenforceableError(Exception):
    """No grammar is written for this schema. The message is the reason, as the end of a sentence."""


class SchemaCases:
    """Unless `strict`, a keyword that cannot be enforced is passed over."""

    def __init__(self, root: Schema, *, strict: bool = False) -> None:
        self._root, self._strict = root, strict
        self._steps_left = _FREE_STEPS + _STEPS_PER_CHARACTER * len(json.dumps(root))

    def of(self, schema: Any) -> list[Schema]:
        """Gives cases that hold either "const" or a single "type", and that refer to nothing at their top level."""
        cases: list[Schema] = []
        for plain in self._uncombined(schema):
            self.spend(len(plain) + len(_listed(plain, "enum")) + len(_declared(plain)))
            cases += _by_type(plain)
        return cases

    def spend(self, steps: int) -> None:
        """Counts work against a limit that grows with the size of the whole schema."""
        self._steps_left -= steps
        if self._steps_left < 0:
            raise UnenforceableError("it has too many alternatives. Simplify it.")

    def cannot_enforce(self, what: str) -> None:
        if self._strict:
            raise UnenforceableError(f"the model's call format has no grammar for {what}.")

    def _uncombined(self, schema: Any) -> list[Schema]:
        self.spend(len(schema) + 1 if isinstance(schema, Mapping) else 1)
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        for keyword in sorted(_UNENFORCED & schema.keys()):
            self.cannot_enforce(keyword)
        factors = [self._uncombined(part) for part in _listed(schema, "allOf")]
        if "$ref" in schema:
            target = target_of(self._root, schema["$ref"]) if str(schema["$ref"]).startswith("#") else None
            if target is None:
                self.cannot_enforce(f"the reference {schema['$ref']}")
            factors.append(self._uncombined(target))
        for keyword in ("anyOf", "oneOf"):
            if options := _listed(schema, keyword):
                factors.append([each for option in options for each in self._uncombined(option)])
                if keyword == "oneOf" and self._strict and not self._are_disjoint(*options):
                    self.cannot_enforce("a oneOf whose alternatives may overlap")
        merged = [{key: value for key, value in schema.items() if key not in _COMBINING}]
        for factor in factors:
            merged = [self._both(first, second) for first in merged for second in factor]
        return merged

    def _both(self, first: Schema, second: Schema) -> Schema:
        self.spend(
            sum(1 + len(each) + len(_declared(each)) + len(_listed(each, "required")) for each in (first, second))
        )
        for one, other in ((first, second), (second, first)):
            if one.get("additionalProperties", True) is not True and _declared(other).keys() - _declared(one).keys():
                self.cannot_enforce("additionalProperties beside properties that are declared elsewhere")
        both = {**second, **first}
        for key in (first.keys() & second.keys()) - _ANNOTATIONS:
            if first[key] == second[key]:
                continue
            if key == "type":
                both[key] = _common_types(_types(first), _types(second))
            elif key == "required":
                both[key] = [*_listed(first, key), *_listed(second, key)]
            elif key == "properties":
                ours, theirs = _declared(first), _declared(second)
                shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
                both[key] = {**ours, **theirs, **shared}
            else:
                self.cannot_enforce(f"two values of {key} at once")
        return both

    def _are_disjoint(self, *options: Any) -> bool:
        pairs = combinations([self.of(option) for option in options], 2)
        return all(self._differ(one, other) for ones, others in pairs for one in ones for other in others)

    def _differ(self, one: Schema, other: Schema) -> bool:
        """Tells cases apart by their constants, by their types, or by a required property such as a discriminator."""
        self.spend(1 + len(_listed(one, "required")))
        if "const" in one and "const" in other:
            return bool(one["const"] != other["const"])
        if type_of(one) != "object" or type_of(other) != "object":
            return type_of(one) != type_of(other)
        shared = [name for name in required_of(one) if name in _declared(one) and name in _declared(other)]
        return any(self._are_disjoint(_declared(one)[name], _declared(other)[name]) for name in shared)


def type_of(case: Schema) -> str:
    """Gives one of TYPES, in which an integer counts as a number."""
    name: str = type_of_value(case["const"]) if "const" in case else case["type"]
    return "number" if name == "integer" else name


def type_of_value(value: Any) -> str:
    kinds = {"boolean": bool, "string": str, "number": int | float, "array": list | tuple, "object": Mapping}
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), "null")


def types_among(cases: Iterable[Schema]) -> set[str]:
    """Unlike `type_of`, this tells integers from other numbers. Where a number is allowed, an integer is too."""
    types = {"integer" if type(case.get("const")) is int else case.get("type") or type_of(case) for case in cases}
    return types | {"integer"} if "number" in types else types


def typed_json(text: str, types: set[str]) -> str:
    """Gives a value without quotes as JSON. It is a string, unless it spells a value of another of these types."""
    as_json = WORDS_IN_JSON.get(text, text)
    try:
        value = json.loads(as_json, parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON.
    except (ValueError, RecursionError):
        value = text
    is_allowed = "string" not in types or ("integer" if type(value) is int else type_of_value(value)) in types
    return as_json if is_allowed and not isinstance(value, str) else json.dumps(text, ensure_ascii=False)


def required_of(case: Schema) -> list[str]:
    return list(dict.fromkeys(name for name in _listed(case, "required") if isinstance(name, str)))


def properties_of(case: Schema) -> Schema:
    """Gives the schema of each property that is declared or required."""
    declared, others = _declared(case), case.get("additionalProperties", True)
    return {**declared, **{name: others for name in required_of(case) if name not in declared}}


class ArgumentTypes:
    """Knows the types that each argument of a function may have. It allows any where the schema is unclear."""

    def __init__(self, parameters: Schema) -> None:
        self.declared: dict[str, set[str]] = {}
        self._others: set[str] = set()
        try:
            cases = SchemaCases(parameters)
            for case in cases.of(parameters):
                patterns = case.get("patternProperties")
                others = [*(patterns.values() if isinstance(patterns, Mapping) else ())]
                others.append(case.get("additionalProperties", True))
                self._others.update(types_among(each for schema in others for each in cases.of(schema)))
                for name, schema in properties_of(case).items():
                    self.declared.setdefault(name, set()).update(types_among(cases.of(schema)))
        except (UnenforceableError, RecursionError):
            self.declared, self._others = {}, set()

    def of(self, name: str) -> set[str]:
        return self.declared.get(name) or self._others or {*TYPES, "integer"}


def _by_type(schema: Schema) -> list[Schema]:
    types = _types(schema)
    if "const" not in schema and not isinstance(schema.get("enum"), list | tuple):
        return [{**schema, "type": name} for name in types]
    values = [schema["const"]] if "const" in schema else schema["enum"]
    allowed = {type_of({"type": name}) for name in types}
    return [{"const": value} for value in values if type_of_value(value) in allowed]


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", TYPES)
    names = given if isinstance(given, list | tuple) else [given]
    known = [name for name in names if name in TYPES or name == "integer"]
    return known if known or not names else list(TYPES)


def _common_types(ours: list[str], theirs: list[str]) -> list[str]:
    common = [name for name in ours if name in theirs]
    numeric = {"integer", "number"}
    # If both allow numbers but under different names, one of them allows only integers.
    is_integer = numeric.isdisjoint(common) and not numeric.isdisjoint(ours) and not numeric.isdisjoint(theirs)
    return [*common, "integer"] if is_integer else common


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return list(value) if isinstance(value, list | tuple) else []


def _declared(schema: Schema) -> Schema:
    value = schema.get("properties")
    return {str(name): each for name, each in value.items()} if isinstance(value, Mapping) else {}
