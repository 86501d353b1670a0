"""The value of `--replicas`."""

import re

from tokenmill.errors import SettingsError

MAX_REPLICAS = 1000


def parse_replicas(text: str) -> tuple[int, int]:
    """The fewest and the most replicas, from "N" or "MIN:MAX"."""
    if found := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text.strip()):
        fewest, most = int(found[1]), int(found[2] or found[1])
        if 1 <= fewest <= most <= MAX_REPLICAS:
            return fewest, most
    raise SettingsError(
        f"--replicas must be a number such as 4, or a rising range such as 1:8, from 1 to {MAX_REPLICAS}, not {text!r}."
    )
