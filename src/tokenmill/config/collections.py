"""Names the collections that documents live in."""

import re

from tokenmill.errors import InvalidRequestError, quoted

DEFAULT_COLLECTION = "default"  # A request that names no collection means this one.
# There are no capitals, so that "HR" and "hr" cannot be two collections by accident.
NAME_RULE = "up to 64 small letters, digits and _ . -, beginning with a letter or a digit"

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


def is_collection_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def check_collection(name: str) -> str:
    if not is_collection_name(name):
        message = f"A collection's name must be {NAME_RULE}, not {quoted(str(name))}."
        raise InvalidRequestError(message, param="collection")
    return name
