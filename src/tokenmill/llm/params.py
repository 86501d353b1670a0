"""From the options that a caller gave to sampling parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from tokenmill.types.sampling import SamplingParams
from tokenmill.types.strategy import Strategy


class SamplingOptions(TypedDict, total=False):
    """None means the same as leaving an option out."""

    max_tokens: int | None  # by default, until an end token or the end of the context
    temperature: float | None  # 1; 0 always takes the most likely token
    top_k: int | None  # no limit
    top_p: float | None  # 1
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    strategy: str | Mapping[str, Any] | None  # a name, or {"name": ..., parameter: value}
    return_logits: bool | None


def sampling_params(options: SamplingOptions, default_strategy: Strategy | None) -> SamplingParams:
    if unknown := options.keys() - SamplingOptions.__optional_keys__:
        raise TypeError(
            f"Unknown option {min(unknown)!r}. The options are {', '.join(SamplingOptions.__annotations__)}."
        )
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    stop = given.pop("stop", ())
    if "strategy" in given:
        given["strategy"] = Strategy.parse(given["strategy"]).inheriting(default_strategy)
    elif not given.keys() & {"top_k", "top_p"}:
        given["strategy"] = default_strategy
    return SamplingParams(stop=(stop,) if isinstance(stop, str) else tuple(stop), **given)
