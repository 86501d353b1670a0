"""Small documents whose facts are easy to tell apart."""

CONTEXT = 1024

LIBRARY = {
    "leave": "Staff get twenty-five days of paid leave a year. Ask your manager two weeks ahead. Unused days lapse.",
    "canteen": "The canteen serves soup from noon. It closes at three. On Fridays there is fish. Coffee is free.",
    "parking": "Bicycles go in the yard. Cars need a permit, which costs forty euros a month. Visitors park outside.",
}

_TOPICS = ("river", "engine", "garden", "market", "violin", "harbour", "library", "glacier")


def filler(num_paragraphs, tag="note"):
    """Paragraphs that differ, of about 80 tokens each."""
    return "\n\n".join(
        " ".join(
            f"In {tag} {number} the {_TOPICS[(number + line) % len(_TOPICS)]} was inspected on day {line}, as planned."
            for line in range(5)
        )
        for number in range(num_paragraphs)
    )
