"""Prepares numbers and outside text for people to read, in the same way in commands, reports and the log."""

import json


def counted(number: float, noun: str) -> str:
    """Returns a phrase such as "1 token" or "2,048 tokens". The noun's plural must be formed with an s."""
    return f"{round(number):,} {noun}{'' if number == 1 else 's'}"


def escaped(text: str) -> str:
    """Spells out, as JSON does, every character that could start a new line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)
