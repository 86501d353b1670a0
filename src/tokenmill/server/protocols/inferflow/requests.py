"""Puts a request in Inferflow's terms into OpenAI's, so that both protocols validate and sample alike."""

import math
import reprlib
from collections.abc import Collection, Container, Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.errors import InvalidRequestError
from tokenmill.server.schema import ModelName, Strict
from tokenmill.server.wire.bodies import Message
from tokenmill.server.wire.unsupported import refuse_unsupported, without_unsupported
from tokenmill.types.strategy import Strategy

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

DEFAULT_MAX_TOKENS = 1024

# Where a request has several names for one thing, the first wins.
_MAX_TOKENS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_len")
_SEED = ("seed", "random_seed")
_STREAM = ("stream", "is_streaming_mode")


class InferflowQuery(Strict):
    """Lists the usual fields. The routes are as lenient as Inferflow's: they take quoted numbers, and other names."""

    model: ModelName = None
    text: str = ""
    system_prompt: str = ""
    res_prefix: str = ""
    messages: list[Message] | None = None
    encoder_input_template: str = ""
    decoder_input_template: str = ""
    decoding_alg: str = ""
    max_output_len: int = DEFAULT_MAX_TOKENS
    random_seed: int = 0
    temperature: float = 1.0
    is_streaming_mode: bool | None = None


def function_name(fields: Mapping[str, Any]) -> object:
    header = fields.get("header")
    return (header.get("fn") if isinstance(header, dict) else None) or "process_query"


def wants_stream(fields: Mapping[str, Any], *, default: bool) -> bool:
    return bool(_number(fields, _STREAM, default))


def in_openai_terms(
    fields: Mapping[str, Any], model: "ServedModel", *, supported: Collection[str], stream: bool
) -> tuple[dict[str, Any], str | None]:
    """Gives the fields under OpenAI's names, and a warning for the client if some of them have no effect.

    Of the parameters beyond sampling, only the `supported` ones are kept.
    """
    context = model.info.max_context
    if (function := function_name(fields)) != "process_query":
        message = f"header.fn must be process_query or get_stat, not {reprlib.repr(function)}."
        raise InvalidRequestError(message, param="header.fn")
    max_tokens = int(_number(fields, _MAX_TOKENS, DEFAULT_MAX_TOKENS))
    if max_tokens == 0:
        raise InvalidRequestError("The output limit must be 1 or more, or negative for none.", param="max_output_len")
    supported = set(supported) - {"min_p"}  # Inferflow's requests sample by a strategy, which takes its place.
    kept = without_unsupported(fields, supported)
    translated = {name: value for name, value in kept.items() if name not in (*_MAX_TOKENS, "model")}
    translated["max_tokens"] = context if max_tokens < 0 else min(max_tokens, context)
    if "temperature" in fields:
        translated["temperature"] = max(_number(fields, ("temperature",), 1.0), 0.0)
    seed = int(_number(fields, _SEED, 0)) % 2**64
    translated["seed"] = seed or None  # In Inferflow, 0 asks for a random seed.
    translated["stream"] = stream
    strategy, warning = _strategy(fields.get("decoding_alg"))
    if strategy is None and not model.settings.strategy and not {"top_k", "top_p"} & fields.keys():
        strategy = Strategy("top_p")
    if strategy:
        translated.setdefault("decoding_strategy", strategy)
    warnings = filter(None, (warning, _ignored_parameters(fields, supported)))
    return translated, " ".join(warnings) or None


def _ignored_parameters(fields: Mapping[str, Any], supported: Container[str]) -> str | None:
    """What /v1 refuses, Inferflow ignores, and its clients may have been sending it all along."""
    try:
        refuse_unsupported(fields, supported)
    except InvalidRequestError as error:
        return str(error)
    return None


def _strategy(value: object) -> tuple[Strategy | None, str | None]:
    """Inferflow answers whatever the name, so a client that has always misspelt it is warned, not refused."""
    if value in (None, ""):
        return None, None
    try:
        return Strategy.parse(value), None
    except InvalidRequestError as error:
        if isinstance(value, str) and "{" not in value:
            return None, f"decoding_alg: {error} The default was used."
        raise InvalidRequestError(f"decoding_alg: {error}", param="decoding_alg") from None


def _number(fields: Mapping[str, Any], names: tuple[str, ...], default: float) -> float:
    """Inferflow's clients may quote a number, and write 0 or 1 for a boolean."""
    name = next((name for name in names if name in fields), None)
    if name is None:
        return default
    value = fields[name]
    if isinstance(value, int) and abs(value) < 2**64:
        return value  # A float would round a long seed.
    try:
        number = float({"true": 1, "false": 0, "": default}.get(value, value))
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InvalidRequestError(f"{name} must be a number, not {reprlib.repr(value)}.", param=name)
    return number
