"""Turns a JSON schema, a regular expression or a list of choices into a rule in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.text.structure.schemas import enforceable

MAX_SCHEMA_BYTES = 2**18  # This limits one schema, pattern or list of choices, and all tools together.
ANY_OBJECT = {"type": "object"}
# This may stand between two parts of a JSON value. Without a bound, a model that is denied what it wants writes blanks
# until its length limit.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"


@dataclass(frozen=True)
class OutputConstraint:
    rule: str
    param: str  # An error names this field of the request if the rule cannot be compiled.
    pattern: str | None = None  # This is the rule's regular expression, if the user wrote one.


def json_constraint(schema: Mapping[str, Any], param: str) -> OutputConstraint:
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(f"{param} must be a JSON schema, as an object.", param=param)
    check_size(schema, param)
    return OutputConstraint(json_rule(enforceable(schema, param, strict=True), strict=True), param)


def regex_constraint(pattern: str, param: str) -> OutputConstraint:
    from llguidance import regex_to_lark

    if not isinstance(pattern, str) or not pattern:
        raise InvalidRequestError(f"{param} must be a regular expression, as a string that is not empty.", param=param)
    check_size(pattern, param)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop the backslash.
        raise InvalidRequestError(f"{param} ends with a backslash that escapes nothing.", param=param)
    spelt = regex_to_lark(pattern, "dw")
    return OutputConstraint(f"/{spelt}/", param, spelt)


def choice_constraint(choices: Sequence[str], param: str) -> OutputConstraint:
    if not isinstance(choices, list | tuple) or not choices or not all(isinstance(text, str) for text in choices):
        raise InvalidRequestError(f"{param} must be a list of one or more strings.", param=param)
    check_size(choices, param)
    # The choices become one pattern, since a rule with thousands of alternatives would exceed the parser's limit.
    return OutputConstraint(f"/({'|'.join(map(escaped, choices))})/", param)


def only_constraint(constraints: Sequence[OutputConstraint]) -> OutputConstraint | None:
    if len(constraints) > 1:
        first, second, *_ = constraints
        message = f"An answer can have one output constraint, so give {first.param} or {second.param}, not both."
        raise InvalidRequestError(message, param=second.param)
    return constraints[0] if constraints else None


def json_rule(schema: Mapping[str, Any], *, strict: bool, compact: bool = False) -> str:
    """Takes a schema from `enforceable`. Unless `strict`, keywords that no grammar can enforce are passed over."""
    blanks = {"whitespace_flexible": False} if compact else {"whitespace_pattern": _WHITESPACE}
    return f"%json {json.dumps({**schema, 'x-guidance': {**blanks, 'lenient': not strict}})}"


def escaped(text: str) -> str:
    """Gives a pattern that matches just this text."""
    return "".join(letter if letter.isalnum() else f"\\x{{{ord(letter):x}}}" for letter in text)


def check_size(value: object, param: str) -> None:
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{param} cannot be written as JSON: {error}.", param=param) from None
    if size > MAX_SCHEMA_BYTES:
        message = f"{param} has {size} bytes as JSON, and the limit is {MAX_SCHEMA_BYTES}. Shorten it."
        raise InvalidRequestError(message, param=param)
