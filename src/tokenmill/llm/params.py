"""Turns the options that a caller gave into sampling parameters."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from tokenmill.errors import InvalidRequestError
from tokenmill.types.sampling import SAMPLING_FIELDS, SamplingParams
from tokenmill.types.strategy import Strategy

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

_COLLECTIONS = (
    ("stop", tuple, "a string or a list of them"),
    ("stop_token_ids", tuple, "a list of token ids"),
    ("logit_bias", dict, "a dict from token id to bias"),
)


class SamplingOptions(TypedDict, total=False):
    """None means the same as leaving an option out."""

    max_tokens: int | None  # By default, the answer runs until an end token or the end of the context.
    min_tokens: int | None
    # At 0, the most likely token is always taken. At 1, the model's distribution is unchanged.
    temperature: float | None
    top_k: int | None  # This many of the likeliest tokens are kept.
    top_p: float | None  # The likeliest tokens that add up to this probability are kept, so 1 keeps all.
    min_p: float | None  # A token is kept if it is at least this fraction as likely as the best, so 0 keeps all.
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    strategy: str | Mapping[str, Any] | Strategy | None  # It is a name, or {"name": ..., parameter: value}.
    logit_bias: Mapping[int, float] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    return_logits: bool | None


def sampling_params(options: SamplingOptions, model: "ServedModel | None") -> SamplingParams:
    """What the request leaves out comes from the operator or, if neither chooses anything, from the model's files."""
    refuse_unknown(options, SamplingOptions)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    default_strategy = model.settings.strategy if model else None
    chooses_filter = given.keys() & {"top_k", "top_p"} or given.get("min_p")
    if model:
        published = {} if given.keys() & SAMPLING_FIELDS else model.info.sampling_defaults
        given = {**published, **model.settings.sampling, **given}
    stop = given.get("stop", ())
    given["stop"] = (stop,) if isinstance(stop, str) else stop
    for name, kind, expected in _COLLECTIONS:
        try:
            given[name] = kind(given.get(name, ()))
        except (TypeError, ValueError):
            raise InvalidRequestError(f"{name} must be {expected}.", param=name) from None
    if "strategy" in given:
        given["strategy"] = Strategy.parse(given["strategy"]).inheriting(default_strategy)
    elif not chooses_filter:
        given["strategy"] = default_strategy
    return SamplingParams(**given)


def refuse_unknown(options: Mapping[str, Any], accepted: type) -> None:
    if unknown := options.keys() - accepted.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}. The options are {', '.join(accepted.__annotations__)}.")
