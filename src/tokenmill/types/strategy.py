"""A named decoding strategy and its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Strategy:
    name: str
    parameters: Mapping[str, float] = field(default_factory=dict)
