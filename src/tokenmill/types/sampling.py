"""How a request wants its tokens chosen."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from tokenmill.errors import InvalidRequestError
from tokenmill.types.strategy import Strategy

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

_NUMBER_TYPES: dict[str, type | tuple[type, ...]] = {
    "max_tokens": (Integral, type(None)),
    "seed": (Integral, type(None)),
    "top_k": Integral,
    "temperature": Real,
    "top_p": Real,
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None  # None: until an end token or the end of the context
    temperature: float = 1.0  # 0: always the most likely token
    top_k: int = 0  # 0 or -1: no limit
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    strategy: Strategy | None = None  # takes the place of top_k and top_p
    return_logits: bool = False

    def __post_init__(self) -> None:
        # Found here, a wrong type is the caller's error; found in a step, it would be every request's.
        for name, kind in _NUMBER_TYPES.items():
            if not isinstance(value := getattr(self, name), kind):
                expected = "a number" if kind is Real else "a whole number"
                raise InvalidRequestError(f"{name} must be {expected}, not {value!r}.", param=name)
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InvalidRequestError(f"max_tokens must be at least 1, not {self.max_tokens}.", param="max_tokens")
        if not 0 <= self.temperature < math.inf:
            raise InvalidRequestError(f"temperature must be 0 or more, not {self.temperature}.", param="temperature")
        if self.top_k < -1:
            raise InvalidRequestError(f"top_k must be positive, or 0 for no limit, not {self.top_k}.", param="top_k")
        if not 0 <= self.top_p <= 1:
            raise InvalidRequestError(f"top_p must lie between 0 and 1, not {self.top_p}.", param="top_p")
        if len(self.stop) > MAX_STOP_STRINGS or not all(0 < len(text) <= MAX_STOP_LENGTH for text in self.stop):
            raise InvalidRequestError(
                f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters.", param="stop"
            )
