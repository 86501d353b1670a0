"""Turns a JSON schema, a regular expression or a list of choices into a rule in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text.structure.schemas import enforceable

MAX_SCHEMA_BYTES = 2**18  # of one schema, pattern or list of choices, and of all tools together
ANY_OBJECT = {"type": "object"}
# Between two parts of a JSON value. Unbounded, a model that is denied what it wants writes blanks until the limit.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"


@dataclass(frozen=True)
class OutputConstraint:
    rule: str
    param: str  # the field to blame if the rule cannot be compiled
    pattern: str | None = None  # the rule's regular expression, if the user wrote it


def json_constraint(schema: Mapping[str, Any], param: str) -> OutputConstraint:
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(f"{param} must be a JSON schema, as an object.", param=param)
    check_size(schema, param)
    return OutputConstraint(json_rule(schema, param, strict=True), param)


def regex_constraint(pattern: str, param: str) -> OutputConstraint:
    from llguidance import regex_to_lark

    if not isinstance(pattern, str) or not pattern:
        raise InvalidRequestError(f"{param} must be a regular expression, as a string that is not empty.", param=param)
    check_size(pattern, param)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InvalidRequestError(f"{param} ends with a backslash that escapes nothing.", param=param)
    spelt = regex_to_lark(pattern, "dw")
    return OutputConstraint(f"/{spelt}/", param, spelt)


def choice_constraint(choices: Sequence[str], param: str) -> OutputConstraint:
    if not isinstance(choices, list | tuple) or not choices or not all(isinstance(text, str) for text in choices):
        raise InvalidRequestError(f"{param} must be a list of one or more strings.", param=param)
    check_size(choices, param)
    # As one pattern: a rule with thousands of alternatives would exceed the parser's limit.
    return OutputConstraint(f"/({'|'.join(map(escaped, choices))})/", param)


def only_constraint(constraints: Sequence[OutputConstraint]) -> OutputConstraint | None:
    if len(constraints) > 1:
        first, second, *_ = constraints
        message = f"An answer can have one output constraint, so give {first.param} or {second.param}, not both."
        raise InvalidRequestError(message, param=second.param)
    return constraints[0] if constraints else None


def json_rule(schema: Mapping[str, Any], param: str, *, strict: bool) -> str:
    """Unless `strict`, keywords that no grammar can enforce are passed over rather than refused."""
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict}
    try:
        return f"%json {json.dumps({**enforceable(schema, param, strict=strict), 'x-guidance': options})}"
    except RecursionError:
        raise InvalidRequestError(f"{param} is nested too deeply.", param=param) from None


def escaped(text: str) -> str:
    """A pattern that matches just this text."""
    return "".join(letter if letter.isalnum() else f"\\x{{{ord(letter):x}}}" for letter in text)


def check_size(value: object, param: str) -> None:
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{param} cannot be written as JSON: {error}.", param=param) from None
    if size > MAX_SCHEMA_BYTES:
        message = f"{param} has {size} bytes as JSON, and the limit is {MAX_SCHEMA_BYTES}. Shorten it."
        raise InvalidRequestError(message, param=param)
