"""Inferflow's form of a prompt, which its requests and its query lists share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from tokenmill.errors import InvalidRequestError


@dataclass(frozen=True, kw_only=True)
class Query:
    text: str = ""
    system_prompt: str = ""
    res_prefix: str = ""  # The answer starts with this text, which the model continues.
    encoder_input_template: str = ""  # An empty template means the model's own.
    decoder_input_template: str = ""

    @classmethod
    def from_fields(cls, given: Mapping[str, object]) -> "Query":
        """Reads a JSON object, and ignores its other members."""
        texts = {}
        for name in (field.name for field in fields(cls) if given.get(field.name) is not None):
            text = given[name]
            if not isinstance(text, str):
                raise InvalidRequestError(f"{name} must be a string.", param=name)
            texts[name] = text
        query = cls(**texts)
        if not query.text and not query.res_prefix:
            code = "empty_request" if {"text", "res_prefix"} & texts.keys() else None
            raise InvalidRequestError("Give text or res_prefix; both are empty.", param="text", code=code)
        return query
