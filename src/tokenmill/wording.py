"""Words numbers for people, the same way in commands, reports and the diagnosis."""


def counted(number: float, noun: str) -> str:
    """Returns a phrase such as "1 token" or "2,048 tokens". The noun's plural must be formed with an s."""
    return f"{round(number):,} {noun}{'' if number == 1 else 's'}"
