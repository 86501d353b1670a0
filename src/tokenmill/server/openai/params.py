"""From a request's fields to its sampling parameters."""

from typing import TYPE_CHECKING

from tokenmill.errors import InvalidRequestError
from tokenmill.server.openai.schema import GenerationBody
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.strategy import Strategy

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

MAX_LOGITS = 2**23  # values in one reply: 32 MiB before base64
_RANDOM_SEED = -1  # as in vLLM and llama.cpp


def sampling_params(body: GenerationBody, model: "ServedModel", default_max_tokens: int | None) -> SamplingParams:
    max_tokens = body.max_completion_tokens or body.max_tokens or default_max_tokens
    if body.return_logits:
        _check_logits_allowed(model, max_tokens)
    return SamplingParams(
        max_tokens=max_tokens,
        temperature=body.temperature,
        top_k=body.top_k or 0,
        top_p=1.0 if body.top_p is None else body.top_p,
        seed=None if body.seed == _RANDOM_SEED else body.seed,
        stop=tuple(body.stop),
        ignore_eos=body.ignore_eos,
        strategy=_strategy(body, model.settings.strategy),
        return_logits=body.return_logits,
    )


def _strategy(body: GenerationBody, default: Strategy | None) -> Strategy | None:
    if body.decoding_strategy is None:
        return default if body.top_k is None and body.top_p is None else None
    if body.top_k not in (None, 0, -1) or body.top_p not in (None, 1):
        raise InvalidRequestError(
            "decoding_strategy takes the place of top_k and top_p. Give them as its parameters, "
            'as in {"name": "top_p", "top_p": 0.8, "max_k": 40}.',
            param="decoding_strategy",
        )
    return body.decoding_strategy.inheriting(default)


def _check_logits_allowed(model: "ServedModel", max_tokens: int | None) -> None:
    if not model.settings.allow_logits:
        raise InvalidRequestError(
            "return_logits needs a server started with --allow-logits, or with return_output_tensors in its ini file.",
            param="return_logits",
        )
    limit = MAX_LOGITS // model.info.vocab_size
    if max_tokens is None or max_tokens > limit:
        raise InvalidRequestError(f"With return_logits, set max_tokens to {limit} or less.", param="max_tokens")
