"""Turns a vocabulary in any file format into a tokenizer of the `tokenizers` library. Internal."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tokenizers


@dataclass
class Vocabulary:
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str] = field(default_factory=dict)  # This spells bos_token, eos_token and the like.
    end_ids: set[int] = field(default_factory=set)  # These end an answer, as eos_token does.
    chat_template: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # This is tokenizer_config.json, if there is one.
