"""Several loaded models on one engine."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenmill.config.machine import available_memory, processor_name
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.engine.batcher import Batcher
from tokenmill.engine.generation import Generation
from tokenmill.engine.loop import Engine
from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.ops.backend import BLOCK_TOKENS, Backend, KvPool
from tokenmill.runner.blueprint import Blueprint, draw_blueprint
from tokenmill.runner.budget import size_pools
from tokenmill.runner.loading import load_stage, open_backend
from tokenmill.runner.scoring import score
from tokenmill.text import Tokenizer, load_tokenizer
from tokenmill.types.observation import EngineSnapshot, ModelInfo
from tokenmill.types.request import Request
from tokenmill.types.timeline import now


@dataclass(frozen=True)
class ServedModel:
    """Safe to use from any thread."""

    info: ModelInfo
    settings: ModelSettings
    tokenizer: Tokenizer
    _batcher: Batcher
    _wake_engine: Callable[[], None]

    def submit(self, request: Request) -> None:
        """Either raises a RequestError, or `request.on_output` will get outputs until one has a finish reason."""
        self._check_prompt(request.prompt_ids)
        max_length = min(self.info.max_context, self.info.kv_cache_tokens)
        self._batcher.add(Generation(request, self.tokenizer, self.info.vocab_size, max_length))
        self._wake_engine()

    def cancel(self, request: Request) -> None:
        self._batcher.cancel(request)

    def snapshot(self) -> EngineSnapshot:
        return self._batcher.snapshot()

    def _check_prompt(self, ids: list[int]) -> None:
        info = self.info
        if not ids:
            raise InvalidRequestError("The prompt is empty; it needs at least one token.", param="prompt")
        limits = (
            (info.max_context, "the model's maximum context length is", "--max-context"),
            (info.kv_cache_tokens, "the KV cache holds", "--kv-cache-tokens"),
        )
        for limit, what, flag in limits:
            if len(ids) >= limit:
                raise InvalidRequestError(
                    f"The prompt has {len(ids)} tokens, but {what} {limit} tokens, the answer included ({flag}). "
                    "Shorten the prompt.",
                    param="prompt",
                    code="context_length_exceeded",
                )
        for token in (min(ids), max(ids)):
            if not 0 <= token < info.vocab_size:
                message = f"The token id {token} is outside the vocabulary, 0 to {info.vocab_size - 1}."
                raise InvalidRequestError(message, param="prompt")


class ModelHost:
    def __init__(self, settings: Settings) -> None:
        backend = open_backend(settings)
        blueprints = [draw_blueprint(model, settings.devices) for model in settings.models]
        for name, count in Counter(blueprint.name for blueprint in blueprints).items():
            if count > 1:
                raise SettingsError(f"{count} models would be served as {name!r}. Tell them apart with NAME=MODEL.")
        pools = size_pools(blueprints, available_memory())
        loaded = [_load(blueprint, backend, pool) for blueprint, pool in zip(blueprints, pools, strict=True)]
        self._engine = Engine([batcher for _, _, batcher in loaded])
        self.models = {
            info.name: ServedModel(info, model, tokenizer, batcher, self._engine.wake)
            for model, (info, tokenizer, batcher) in zip(settings.models, loaded, strict=True)
        }

    def health(self) -> str | None:
        """None when well, else the reason."""
        return self._engine.health()

    @property
    def has_failed(self) -> bool:
        """The engine is dead and will not recover, as opposed to stalled."""
        return self._engine.has_failed

    def close(self) -> None:
        """Aborts the requests that are left."""
        self._engine.close()


def _load(blueprint: Blueprint, backend: Backend, pool: KvPool) -> tuple[ModelInfo, Tokenizer, Batcher]:
    settings, started = blueprint.settings, now()
    with ThreadPoolExecutor(1) as background:
        tokenizer = background.submit(load_tokenizer, blueprint.checkpoint)
        stage = load_stage(blueprint, backend, pool)
    loaded = now()
    list(score(stage, [0, 0]))
    warm = now()
    info = ModelInfo(
        name=blueprint.name,
        family=blueprint.spec.family,
        parameters=blueprint.parameters,
        weights=blueprint.precision.label,
        kv_cache=pool.dtype,
        device="cpu",
        hardware=processor_name(),
        instruction_set=backend.instruction_set,
        threads=backend.threads,
        vocab_size=blueprint.spec.blocks.vocab_size,
        max_context=blueprint.max_context,
        max_concurrent=settings.max_concurrent,
        max_queue=settings.max_queue,
        block_tokens=BLOCK_TOKENS,
        kv_cache_tokens=pool.blocks * BLOCK_TOKENS,
        swap_tokens=pool.swap_blocks * BLOCK_TOKENS,
        weight_bytes=stage.weight_bytes,
        kv_bytes_per_token=blueprint.kv_bytes_per_token,
        read_bytes_per_s=stage.measure_read_bandwidth(),
        load_s=loaded - started,
        warm_up_s=warm - loaded,
    )
    return info, tokenizer.result(), Batcher(info.name, stage, pool, settings, info.kv_bytes_per_token)
