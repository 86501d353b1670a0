"""What a data type costs in quality: perplexity on a text, and divergence from another data type."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.cache import CacheManager
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import EngineError, SettingsError
from tokenmill.ops.cache import BLOCK_TOKENS
from tokenmill.runner.hardware import Hardware, LoadedModel
from tokenmill.runner.preflight import fetch_weights, preview
from tokenmill.runner.scoring import score
from tokenmill.text import Tokenizer, load_tokenizer
from tokenmill.types.timeline import now

_CHARACTERS_PER_TOKEN = 16  # This is generous, so that the start of the text usually holds all the windows asked for.


@dataclass(frozen=True, kw_only=True)
class Method:
    context: int
    stride: int
    max_windows: int | None = None
    last_half: bool = False  # As in llama.cpp, only a token that has half a window before it is then scored.


@dataclass(frozen=True, kw_only=True)
class Comparison:
    weights: str
    kv_cache: str
    perplexity: float
    kl_divergence: float  # This is the model's mean divergence from this baseline over the scored tokens, in nats.
    top_token_agreement: float  # At this fraction of the positions, both have the same likeliest token.


@dataclass(frozen=True, kw_only=True)
class Report:
    model: str
    weights: str
    kv_cache: str
    bits_per_weight: float
    perplexity: float
    standard_error: float | None  # A single token has none.
    windows: int
    scored_tokens: int
    seconds: float
    against: Comparison | None


def measure_perplexity(
    settings: Settings,
    text: str,
    method: Method,
    against: str | None,
    track: Callable[[list[list[int]]], Iterable[list[int]]],
) -> Report:
    """Measures the first model. `against` is the baseline's weight type; `track` wraps the windows to show progress."""
    model = replace(
        settings.models[0], kv_cache_tokens=max(method.context, BLOCK_TOKENS), swap_tokens=0, max_concurrent=1
    )
    blueprints = [preview(each, settings.devices) for each in (model, *_baseline(model, against))]
    tested = blueprints[0]
    if tested.is_encoder_only or tested.is_encoder_decoder:
        raise SettingsError(f"{tested.name} has an encoder. Perplexity is measured on decoder-only models.")
    if method.context > tested.max_context:
        raise SettingsError(f"--context is {method.context}, but the model's context is {tested.max_context} tokens.")
    if against and blueprints[1].precision.label != against:
        raise SettingsError(f"{tested.name} is stored quantised, so it has no {against} weights to compare with.")
    blueprints = fetch_weights(blueprints)
    windows = _windows(load_tokenizer(blueprints[0].checkpoint), text, method)
    with closing(Hardware(settings.threads)) as hardware:
        return _measure(hardware.load(blueprints), track(windows), method)


def _measure(models: Sequence[LoadedModel], windows: Iterable[list[int]], method: Method) -> Report:
    """Measures the first model, against the second if there is one."""
    blueprints = [model.blueprint for model in models]
    runners = [(model.runner, CacheManager(model.blueprint.graph.cache_groups, model.pools)) for model in models]
    tested, against = blueprints[0], blueprints[1].precision.label if blueprints[1:] else None
    started, first_scored = now(), method.context // 2 + 1 if method.last_half else 1
    losses: list[list[float]] = [[] for _ in runners]
    divergence = agreements = 0.0
    num_windows = 0
    for window in windows:
        num_windows += 1
        for chunks in zip(*(score(*each, window, first_scored, bool(against)) for each in runners), strict=True):
            for kept, chunk in zip(losses, chunks, strict=True):
                if np.isnan(chunk.logprobs).any():
                    raise EngineError("The model produced logits that are not finite. Try --kv-cache F32.")
                kept += (-chunk.logprobs).tolist()
            if against:
                divergence += sum(map(_kl_divergence, chunks[1].logits, chunks[0].logits))
                agreements += np.sum(chunks[0].logits.argmax(1) == chunks[1].logits.argmax(1))

    count, perplexities = len(losses[0]), [math.exp(np.mean(each)) for each in losses]
    comparison = None
    if against:
        comparison = Comparison(
            weights=against,
            kv_cache=blueprints[1].settings.kv_cache,
            perplexity=perplexities[1],
            kl_divergence=divergence / count,
            top_token_agreement=float(agreements / count),
        )
    return Report(
        model=tested.name,
        weights=tested.precision.label,
        kv_cache=tested.settings.kv_cache,
        bits_per_weight=tested.bits_per_weight,
        perplexity=perplexities[0],
        standard_error=perplexities[0] * math.sqrt(np.var(losses[0]) / (count - 1)) if count > 1 else None,
        windows=num_windows,
        scored_tokens=count,
        seconds=now() - started,
        against=comparison,
    )


def _baseline(model: ModelSettings, against: str | None) -> Sequence[ModelSettings]:
    if against is None:
        return ()
    kv_cache = "F32" if against == "F32" else "auto" if model.kv_cache == "auto" else "F16"
    on_host = replace(model, host_weights=against, host_weight_overrides={}, host_kv_cache=kv_cache)
    return (
        replace(on_host, weights=against, weight_overrides={}, quant_threshold=0, delta_ratio=0.0, kv_cache=kv_cache),
    )


def _windows(tokenizer: Tokenizer, text: str, method: Method) -> list[list[int]]:
    needed = ((method.max_windows or len(text)) - 1) * method.stride + method.context
    text = text.removesuffix("\n")
    tokens = tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * needed], add_special=False, parse_special=False)
    if len(tokens) < 2 * needed and len(text) > _CHARACTERS_PER_TOKEN * needed:
        tokens = tokenizer.encode(text, add_special=False, parse_special=False)

    # Inferflow starts the text with BOS. llama.cpp does so only if the tokenizer would, and then every window too.
    wants_bos = not method.last_half or tokenizer.encode("")[:1] == [tokenizer.bos_id]
    opening = [tokenizer.bos_id] if wants_bos and tokenizer.bos_id is not None else []
    tokens = opening + tokens
    shortest = method.context if method.last_half else 2
    starts = range(0, len(tokens) - shortest + 1, method.stride)[: method.max_windows]
    if not starts or (method.last_half and method.context < 3):
        raise SettingsError(
            f"There is nothing to score: the text has {len(tokens)} tokens, and a window needs {max(3, shortest)}. "
            "Give a longer text or another --context."
        )
    head = opening if method.last_half else []
    return [head + tokens[start + len(head) : start + method.context] for start in starts]


def _kl_divergence(baseline: NDArray[np.float32], tested: NDArray[np.float32]) -> float:
    """Each argument is one row of logits."""
    p, q = baseline - baseline.max(), tested - tested.max()
    weights = np.exp(p)
    total = weights.sum(dtype=np.float64)
    return float((weights * (p - q)).sum(dtype=np.float64) / total + np.log(np.exp(q).sum(dtype=np.float64) / total))
