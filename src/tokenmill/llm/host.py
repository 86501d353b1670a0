"""Several loaded models on one engine."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tokenmill.config.machine import available_memory, processor_name
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.engine.base import BaseBatcher
from tokenmill.engine.batcher import Batcher
from tokenmill.engine.encoder_batcher import EncoderBatcher
from tokenmill.engine.loop import Engine
from tokenmill.errors import SettingsError
from tokenmill.llm.encoder_tasks import EncoderTasks
from tokenmill.llm.served import ServedModel
from tokenmill.ops.backend import BLOCK_TOKENS, Backend, KvPool
from tokenmill.runner.blueprint import Blueprint, draw_blueprint
from tokenmill.runner.budget import size_pools
from tokenmill.runner.loading import load_stage, open_backend, warm_up
from tokenmill.text import Tokenizer, load_tokenizer
from tokenmill.types.observation import ModelInfo
from tokenmill.types.timeline import now


class ModelHost:
    def __init__(self, settings: Settings, wait_for_quiet: Callable[[], None] = lambda: None) -> None:
        """`wait_for_quiet` returns once the caller's own start-up work, which would spoil a measurement, is done."""
        self._devices = settings.devices
        self._backend = backend = open_backend(settings)
        blueprints = [draw_blueprint(model, settings.devices) for model in settings.models]
        for name, count in Counter(blueprint.name for blueprint in blueprints).items():
            if count > 1:
                raise SettingsError(f"{count} models would be served as {name!r}. Tell them apart with NAME=MODEL.")
        pools = size_pools(blueprints, available_memory())
        loaded = [
            _load(blueprint, backend, pool, wait_for_quiet) for blueprint, pool in zip(blueprints, pools, strict=True)
        ]
        self._engine = Engine([batcher for _, _, batcher in loaded])
        self.models = {each.name: self._serve(each, *parts) for each, parts in zip(blueprints, loaded, strict=True)}

    def add(self, settings: ModelSettings) -> ServedModel:
        """Loads one more model onto the running engine, for the caller's own use: `models` does not list it."""
        blueprint = draw_blueprint(settings, self._devices)
        (pool,) = size_pools([blueprint], available_memory())
        info, tokenizer, batcher = _load(blueprint, self._backend, pool, lambda: None)
        self._engine.add(batcher)
        return self._serve(blueprint, info, tokenizer, batcher)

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

    def _serve(
        self, blueprint: Blueprint, info: ModelInfo, tokenizer: Tokenizer, batcher: BaseBatcher[Any]
    ) -> ServedModel:
        encoder = _encoder_tasks(blueprint, info, tokenizer) if blueprint.is_encoder_only else None
        return ServedModel(
            info, blueprint.settings, tokenizer, batcher, self._engine.wake, encoder, blueprint.decoder_opening
        )


def _load(
    blueprint: Blueprint, backend: Backend, pool: KvPool, wait_for_quiet: Callable[[], None]
) -> tuple[ModelInfo, Tokenizer, BaseBatcher[Any]]:
    settings, started = blueprint.settings, now()
    with ThreadPoolExecutor(1) as background:
        tokenizer = background.submit(load_tokenizer, blueprint.checkpoint)
        stage = load_stage(blueprint, backend, pool)
    loaded = now()
    warm_up(blueprint, stage)
    warm = now()
    wait_for_quiet()
    info = ModelInfo(
        name=blueprint.name,
        family=blueprint.spec.family,
        task=blueprint.task,
        is_encoder_decoder=blueprint.is_encoder_decoder,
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
    if blueprint.is_encoder_only:
        return info, tokenizer.result(), EncoderBatcher(info.name, stage, settings)
    return info, tokenizer.result(), Batcher(info.name, stage, pool, settings, info.kv_bytes_per_token)


def _encoder_tasks(blueprint: Blueprint, info: ModelInfo, tokenizer: Tokenizer) -> EncoderTasks:
    blocks = blueprint.spec.blocks
    return EncoderTasks(info, tokenizer, blueprint.pipeline, blocks.width, has_token_types=blocks.token_types > 1)
