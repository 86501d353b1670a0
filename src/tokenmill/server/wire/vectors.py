"""Turns each embedding into JSON as soon as it is made. Printing a million numbers at once would stall all streams."""

import base64
from typing import Annotated

import pydantic_core
from pydantic import WithJsonSchema

from tokenmill.llm.pooling import Floats
from tokenmill.server.replies import to_json

MAX_INPUTS = 2048  # One request may bring this many texts, as at OpenAI.

PrintedVector = Annotated[
    str, WithJsonSchema({"anyOf": [{"type": "array", "items": {"type": "number"}}, {"type": "string"}]})
]


def print_as_base64(vector: Floats) -> PrintedVector:
    return f'"{base64.b64encode(vector.astype("<f4").tobytes()).decode()}"'


def print_as_numbers(vector: Floats) -> PrintedVector:
    return pydantic_core.to_json(vector.tolist()).decode()


def with_printed(document: dict[str, object], key: str, printed: str) -> str:
    """Serialises the document, with the JSON text `printed` as the value of `key`."""
    others = to_json({name: value for name, value in document.items() if name != key})
    return f'{others.removesuffix("}")},"{key}":{printed}}}'
