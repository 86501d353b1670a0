"""Several loaded models on one engine."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenmill.checkpoint.sampling_defaults import read_sampling_defaults
from tokenmill.config.devices import HOST, REFERENCE, format_groups
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.engine.base import BaseBatcher
from tokenmill.engine.batcher import Batcher
from tokenmill.engine.encoder_batcher import EncoderBatcher
from tokenmill.engine.loop import Engine
from tokenmill.engine.speculation import DraftModel, ExpertLoad
from tokenmill.errors import ModelError, SettingsError
from tokenmill.llm.encoder_tasks import EncoderTasks
from tokenmill.llm.judge import Judge
from tokenmill.llm.registry import ModelRegistry
from tokenmill.llm.served import ServedModel
from tokenmill.ops.cache import BLOCK_TOKENS, blocks_for
from tokenmill.runner import budget
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.caching import ModelCache
from tokenmill.runner.devices import choose_devices, gpus_among
from tokenmill.runner.drafts import draft_blueprint
from tokenmill.runner.hardware import Hardware, LoadedModel
from tokenmill.runner.preflight import fetch_weights, load_shared_tokenizer, preview
from tokenmill.text import Tokenizer
from tokenmill.types.observation import ModelInfo


class ModelHost:
    def __init__(self, settings: Settings, wait_for_quiet: Callable[[], None] = lambda: None) -> None:
        """`wait_for_quiet` returns once the caller's own start-up work, which would spoil a measurement, is done."""
        for model in settings.models:  # A missing GPU is refused before any download.
            gpus_among(choose_devices(model.devices or settings.devices))
        blueprints = [preview(model, settings.devices) for model in settings.models]
        for name, count in Counter(blueprint.name for blueprint in blueprints).items():
            if count > 1:
                raise SettingsError(f"{count} models would be served as {name!r}. Tell them apart with NAME=MODEL.")
        self._first_device = (blueprints[0].groups if blueprints else choose_devices(settings.devices))[0][0]
        self._gpu_cap_gib = settings.models[0].device_memory_gib if blueprints else None
        self._hardware, self._engine = Hardware(settings.threads), Engine([])
        try:
            self.models = ModelRegistry(*self._serve(blueprints, wait_for_quiet))
        except BaseException:
            self.close()
            raise

    def add(self, settings: ModelSettings) -> ServedModel:
        """Loads one more model onto the running engine, for the caller's own use: `models` does not list it.

        Unless it names its devices, it goes whole onto the first model's first device or, failing that, the CPU.
        """
        if self._first_device.is_gpu and not settings.devices:
            capped = replace(settings, device_memory_gib=self._gpu_cap_gib)
            with suppress(ModelError):
                return self._serve([preview(capped, str(self._first_device))])[0]
        return self._serve([preview(settings, "reference" if self._first_device == REFERENCE else "cpu")])[0]

    def health(self) -> str | None:
        """Gives None when all is well, and otherwise says what is wrong."""
        return self._hardware.fault or self._engine.health()

    @property
    def has_failed(self) -> bool:
        """The engine or its workers are dead and will not recover, as opposed to stalled."""
        return self._engine.has_failed or self._hardware.fault is not None

    def close(self) -> None:
        """Aborts the requests that are left."""
        self._engine.close()
        self._hardware.close()

    def _serve(
        self, blueprints: Sequence[Blueprint], wait_for_quiet: Callable[[], None] = lambda: None
    ) -> list[ServedModel]:
        blueprints = fetch_weights(blueprints)
        drafts = [draft_blueprint(blueprint) for blueprint in blueprints]
        with ThreadPoolExecutor(1) as background:
            tokenizers = background.map(load_shared_tokenizer, blueprints, drafts)
            loaded = self._hardware.load([*blueprints, *filter(None, drafts)])
        loaded_drafts = iter(loaded[len(blueprints) :])
        wait_for_quiet()
        return [
            self._start(model, tokenizer, next(loaded_drafts) if draft else None)
            for model, tokenizer, draft in zip(loaded[: len(blueprints)], tokenizers, drafts, strict=True)
        ]

    def _start(self, model: LoadedModel, tokenizer: Tokenizer, draft: LoadedModel | None) -> ServedModel:
        blueprint, info = model.blueprint, _describe(model, tokenizer)
        batcher = _batcher(model, draft)
        self._engine.add(batcher)
        encoder = _encoder_tasks(blueprint, info, tokenizer) if blueprint.is_encoder_only else None
        return ServedModel(
            info, blueprint.settings, tokenizer, batcher, self._engine.wake, encoder, blueprint.decoder_opening
        )


def _batcher(model: LoadedModel, draft: LoadedModel | None) -> BaseBatcher[Any]:
    blueprint = model.blueprint
    if blueprint.is_encoder_only:
        return EncoderBatcher(blueprint.name, model.runner, blueprint.settings)
    drafter = None
    if draft:
        vocab_size = draft.blueprint.spec.config.vocab_size
        drafter = DraftModel(draft.runner, ModelCache(draft).manager, draft.blueprint.max_context, vocab_size)
    experts = ExpertLoad.of(blueprint.graph)
    return Batcher(blueprint.name, model.runner, ModelCache(model), blueprint.settings, drafter, experts)


def _describe(model: LoadedModel, tokenizer: Tokenizer) -> ModelInfo:
    blueprint, settings, pools, facts = model.blueprint, model.blueprint.settings, model.pools, model.facts()
    cache_bytes = budget.cache_bytes(blueprint, pools.tokens)
    is_overruled = settings.ignore_generation_config or settings.strategy or settings.sampling
    has_set_template = bool(settings.decoder_template) and not blueprint.is_encoder_decoder
    return ModelInfo(
        name=blueprint.name,
        family=blueprint.spec.family,
        task=blueprint.task,
        is_encoder_decoder=blueprint.is_encoder_decoder,
        has_chat_template=tokenizer.has_chat_template or has_set_template,
        parameters=blueprint.parameters,
        weights=blueprint.precision.label,
        kv_cache=pools.dtype,
        device=format_groups(blueprint.groups),
        hardware=facts[-1].hardware,
        instruction_set=facts[-1].instruction_set,
        threads=sum(each.threads for each in facts),
        vocab_size=blueprint.spec.config.vocab_size,
        max_context=blueprint.max_context,
        max_concurrent=settings.max_concurrent,
        max_queue=settings.max_queue,
        block_tokens=BLOCK_TOKENS,
        kv_cache_tokens=pools.tokens,
        swap_tokens=blocks_for(settings.swap_tokens) * BLOCK_TOKENS if pools.swap_blocks else 0,
        weight_bytes=model.runner.weight_bytes,
        kv_bytes_per_token=blueprint.kv_bytes_per_token,
        read_bytes_per_s=model.runner.measure_read_bandwidth(),
        load_s=model.load_s,
        warm_up_s=model.warm_up_s,
        gpu_uuids=tuple(gpu.uuid for gpu in gpus_among(blueprint.groups)),
        cache_bytes=cache_bytes.total(),
        host_cache_bytes=cache_bytes[HOST] if blueprint.on_gpu else 0,
        swap_bytes=budget.swap_bytes(blueprint),
        sampling_defaults={} if is_overruled else read_sampling_defaults(blueprint.checkpoint),
    )


def _encoder_tasks(blueprint: Blueprint, info: ModelInfo, tokenizer: Tokenizer) -> EncoderTasks:
    config = blueprint.spec.config
    judge = Judge(tokenizer, config.head) if blueprint.task == "rerank" and config.causal_encoder else None
    return EncoderTasks(info, tokenizer, blueprint.pipeline, config.width, config.token_types > 1, judge)
