"""A named decoding strategy and its parameters."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.errors import InvalidRequestError


class _Range(NamedTuple):
    low: float
    high: float
    whole: bool = False


_SHARE = _Range(0, 1)
_CANDIDATES = _Range(1, 4096, whole=True)  # Python goes over every candidate at every token, on the engine's thread.
_RANGES = {
    "pool_size": _CANDIDATES,
    "max_k": _CANDIDATES,
    "min_k": _CANDIDATES,
    "top_p": _SHARE,
    "eos_bypassing_max": _Range(0, 1_000_000, whole=True),
    "k": _Range(1, 64, whole=True),
    "alpha": _SHARE,
    "n": _Range(1, 8, whole=True),
    "beta": _SHARE,
    "min_p": _SHARE,
    "z": _SHARE,
    "p": _SHARE,
    "tau": _Range(0, 100),
    "eta": _SHARE,
}

# Inferflow's files give these to any strategy, whether it reads them or not.
_SHARED_DEFAULTS = {"pool_size": 50, "max_k": 8, "min_k": 1, "top_p": 0.9, "eos_bypassing_max": 0}
_FSD_DEFAULTS = {"k": 6, "alpha": 0.5, "n": 3, "beta": 0.9}
_DEFAULTS: dict[str, Mapping[str, float]] = {
    "greedy": {},
    "top_k": {},
    "top_p": {},
    "fsd": _FSD_DEFAULTS,
    "random_fsd": {**_FSD_DEFAULTS, "top_p": 0.93},
    "min_p": {"min_p": 0.05},
    "tfs": {"z": 0.95},
    "typical": {"p": 0.95},
    "mirostat": {"tau": 5.0, "eta": 0.1},
}
STRATEGY_NAMES = tuple(_DEFAULTS)


@dataclass(frozen=True)
class Strategy:
    """An example is `Strategy("min_p", {"min_p": 0.1})`. A name may be written as Inferflow does: `sample.top_p`."""

    name: str
    # It holds only the parameters that were given.
    parameters: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", _canonical_name(self.name))
        given = {key: self._checked(key, value) for key, value in self.parameters.items() if value is not None}
        object.__setattr__(self, "parameters", given)

    @classmethod
    def parse(cls, value: object) -> "Strategy":
        """Takes a name, a mapping of `name` and parameters, or such a mapping as JSON text."""
        if isinstance(value, Strategy):
            return value
        if isinstance(value, str):
            if not value.lstrip().startswith("{"):
                return cls(value)
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise _invalid(f"The strategy is not valid JSON: {error}.") from None
        if not isinstance(value, Mapping) or "name" not in value:
            raise _invalid('A strategy is a name, or an object with a name such as {"name": "top_p", "top_p": 0.8}.')
        return cls(value["name"], {key: item for key, item in value.items() if key != "name"})

    @property
    def defaults(self) -> dict[str, float]:
        """Gives every parameter that this strategy takes, with its default."""
        return {**_SHARED_DEFAULTS, **_DEFAULTS[self.name]}

    def inheriting(self, default: "Strategy | None") -> "Strategy":
        """Takes over what a model's default strategy sets of the parameters that all strategies share."""
        if default is None:
            return self
        shared = {key: value for key, value in default.parameters.items() if key in _SHARED_DEFAULTS}
        return Strategy(self.name, {**shared, **self.parameters})

    def _checked(self, key: str, value: object) -> float:
        if key not in self.defaults:
            accepted = ", ".join(self.defaults)
            raise _invalid(f"The strategy {self.name} has no parameter {reprlib.repr(key)}; it takes {accepted}.")
        low, high, whole = _RANGES[key]
        if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
            raise _invalid(f"{key} must be a number between {low} and {high}, not {reprlib.repr(value)}.")
        if whole and value != int(value):
            raise _invalid(f"{key} must be a whole number, not {value}.")
        return int(value) if whole else float(value)


def _canonical_name(name: object) -> str:
    short = name.strip().lower().removeprefix("sample.") if isinstance(name, str) else None
    if short == "std":
        return "top_p"
    if short is None or short not in _DEFAULTS:
        raise _invalid(f"The strategy must be one of {', '.join(STRATEGY_NAMES)}, not {reprlib.repr(name)}.")
    return short


def _invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param="strategy")
