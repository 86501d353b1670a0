"""Turns each stored form of a vocabulary into a tokenizer of the `tokenizers` library. Internal."""

from dataclasses import dataclass, field

import tokenizers


@dataclass
class Vocabulary:
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str] = field(default_factory=dict)  # the spelling of bos_token, eos_token and the like
    end_ids: set[int] = field(default_factory=set)  # beside that of eos_token
    chat_template: str | None = None
