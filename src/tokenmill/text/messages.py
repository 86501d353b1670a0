"""What the chat template and the code that prepares its messages must agree on, without importing Jinja."""

from dataclasses import dataclass

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Clients and templates use any of these names.


@dataclass(frozen=True)
class MarkedText:
    """A message's text with control tokens that we put there, for a template that cannot write them itself.

    `parts` alternates between text and markup, and begins with text. Only the markup can hold a control token.
    """

    parts: tuple[str, ...]
