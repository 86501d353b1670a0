"""How a request wants its tokens chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real

from tokenmill.errors import InvalidRequestError
from tokenmill.types.strategy import Strategy

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 4096  # logit_bias and stop_token_ids may each list this many.

# These shape the distribution that a token is drawn from. Whoever sets one has chosen how to sample.
RANDOMNESS_FIELDS = ("temperature", "top_k", "top_p", "min_p", "strategy")
SAMPLING_FIELDS = (*RANDOMNESS_FIELDS, "presence_penalty", "frequency_penalty", "repetition_penalty")

_NUMBER_TYPES: dict[str, type | tuple[type, ...]] = {
    "max_tokens": (Integral, type(None)),
    "seed": (Integral, type(None)),
    "top_k": Integral,
    "temperature": Real,
    "top_p": Real,
    "min_p": Real,
    "min_tokens": Integral,
    "top_logprobs": Integral,
    "presence_penalty": Real,
    "frequency_penalty": Real,
    "repetition_penalty": Real,
}
_RANGES = {
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None  # None runs until an end token or the end of the context.
    temperature: float = 1.0  # 0 always takes the most likely token.
    top_k: int = 0  # 0 and -1 mean no limit.
    top_p: float = 1.0
    min_p: float = 0.0  # Tokens that are less than this share as likely as the best are never drawn.
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    strategy: Strategy | None = None  # It takes the place of top_k, top_p and min_p.
    return_logits: bool = False
    min_tokens: int = 0  # Nothing but a length limit ends the answer before it has this many tokens.
    stop_token_ids: tuple[int, ...] = ()  # These end the answer, as the model's own end tokens do.
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # These are added to logits, and lie in -100 to 100.
    presence_penalty: float = 0.0  # It is subtracted from the logit of each token that the answer holds.
    frequency_penalty: float = 0.0  # It is subtracted once for every time that the answer holds the token.
    # It divides a positive logit and multiplies a negative one, and applies to the tokens of the prompt too.
    repetition_penalty: float = 1.0
    top_logprobs: int = 0  # This many of the most likely tokens are reported at each position.
    prompt_logprobs: bool = False  # This scores the prompt too, and max_tokens may then be 0.

    def __post_init__(self) -> None:
        self._check_types()
        for name, (low, high) in _RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise InvalidRequestError(f"{name} must lie between {low} and {high}, not {value}.", param=name)
        if not 0 <= self.temperature < math.inf:
            raise InvalidRequestError(f"temperature must be 0 or more, not {self.temperature}.", param="temperature")
        if self.top_k < -1:
            raise InvalidRequestError(f"top_k must be positive, or 0 for no limit, not {self.top_k}.", param="top_k")
        self._check_lengths()
        self._check_lists()

    def _check_types(self) -> None:
        """Found here, a wrong type is the caller's error; found in a step, it would be every request's."""
        for name, kind in _NUMBER_TYPES.items():
            if not isinstance(value := getattr(self, name), kind) or isinstance(value, bool):
                expected = "a number" if kind is Real else "a whole number"
                raise InvalidRequestError(f"{name} must be {expected}, not {value!r}.", param=name)
        for name in ("ignore_eos", "return_logits", "prompt_logprobs"):
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidRequestError(f"{name} must be True or False, not {value!r}.", param=name)

    def _check_lengths(self) -> None:
        if self.max_tokens is not None and self.max_tokens < (0 if self.prompt_logprobs else 1):
            raise InvalidRequestError(f"max_tokens must be at least 1, not {self.max_tokens}.", param="max_tokens")
        if not 0 <= self.min_tokens <= (math.inf if self.max_tokens is None else self.max_tokens):
            message = f"min_tokens must lie between 0 and max_tokens, not {self.min_tokens}."
            raise InvalidRequestError(message, param="min_tokens")

    def _check_lists(self) -> None:
        for name, ids in (("logit_bias", self.logit_bias), ("stop_token_ids", self.stop_token_ids)):
            if len(ids) > MAX_LISTED_TOKENS or not all(isinstance(token, Integral) for token in ids):
                raise InvalidRequestError(f"{name} takes up to {MAX_LISTED_TOKENS} token ids.", param=name)
        if not all(isinstance(bias, Real) and abs(bias) <= 100 for bias in self.logit_bias.values()):
            raise InvalidRequestError("Each value of logit_bias must lie between -100 and 100.", param="logit_bias")
        are_texts = all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop)
        if len(self.stop) > MAX_STOP_STRINGS or not are_texts:
            raise InvalidRequestError(
                f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters.", param="stop"
            )
