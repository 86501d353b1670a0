"""Puts models onto one engine, takes them off again, and says what memory they take."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.config.devices import HOST, Device, format_groups
from tokenmill.config.machine import available_memory, physical_memory
from tokenmill.engine.base import BaseBatcher
from tokenmill.engine.batcher import Batcher
from tokenmill.engine.encoder_batcher import EncoderBatcher
from tokenmill.engine.image_encoder import ImageEncoder
from tokenmill.engine.loop import Engine
from tokenmill.engine.speculation import DraftModel, ExpertLoad
from tokenmill.llm.encoder_tasks import EncoderTasks
from tokenmill.llm.image_prompts import ImagePrompts
from tokenmill.llm.judge import Judge
from tokenmill.llm.served import ServedModel
from tokenmill.ops.cache import BLOCK_TOKENS, blocks_for
from tokenmill.parallel.ranks import Rank
from tokenmill.runner import budget
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.caching import ModelCache
from tokenmill.runner.devices import available_bytes, gpus_among
from tokenmill.runner.drafts import draft_blueprint
from tokenmill.runner.hardware import Hardware, LoadedModel
from tokenmill.runner.preflight import load_shared_tokenizer
from tokenmill.runner.vision import LazyTower
from tokenmill.text import Tokenizer, load_tokenizer
from tokenmill.types.observation import ModelInfo

# Beside models that are serving, a load leaves this much alone: for its tokenizer and buffers, and for requests.
_HEADROOM_BYTES = 256 << 20
_GROWING = ("kv_live", "kv_cached", "swap", "scratch")  # These parts of a model's memory are taken at their first use.


@dataclass(frozen=True, eq=False)
class Resident:
    """A loaded model with its draft, and what is needed to unload them."""

    model: ServedModel
    ranks: Sequence[tuple[Device, Rank]]
    taken: Counter[Device]  # This is what it takes of each memory once its pools are full.
    growing_bytes: int  # This much of the host's part is not taken at the load, but as requests come to use it.

    @property
    def promised_bytes(self) -> int:
        """Gives the host memory that the system still counts as free, although this model may yet take it."""
        used = {} if self.model.info.gpu_uuids else self.model.snapshot().memory_bytes
        tower = self.model.images.tower.loaded if used and self.model.images else None
        tower_bytes = tower.weight_bytes if tower else 0
        return max(0, self.growing_bytes - tower_bytes - sum(used.get(part, 0) for part in _GROWING))


class Loader:
    """One thread at a time may load or unload."""

    def __init__(self, threads: int | None) -> None:
        self._hardware, self._engine = Hardware(threads), Engine([])
        self._residents: list[Resident] = []

    def load(
        self, blueprints: Sequence[Blueprint], wait_for_quiet: Callable[[], None] = lambda: None
    ) -> list[Resident]:
        """Raises OutOfMemoryError before any weight is read if the models, with their drafts, cannot all fit."""
        drafts = [draft_blueprint(blueprint) for blueprint in blueprints]
        with ThreadPoolExecutor(1) as background:
            tokenizers = background.map(load_shared_tokenizer, blueprints, drafts)
            loaded = self._hardware.load([*blueprints, *filter(None, drafts)], self._promised_bytes())
        loaded_drafts = iter(loaded[len(blueprints) :])
        try:
            wait_for_quiet()
            residents = [
                self._assemble(model, tokenizer, next(loaded_drafts) if draft else None)
                for model, tokenizer, draft in zip(loaded[: len(blueprints)], tokenizers, drafts, strict=True)
            ]
        except Exception:
            self._hardware.unload([rank for each in loaded for rank in each.placed_ranks()])
            raise
        for resident in residents:
            self._engine.add(resident.model.batcher)
        self._residents += residents
        return residents

    def unload(self, resident: Resident, *, is_from_startup: bool = False) -> None:
        """Frees the model's memory, whoever still refers to the model. Nobody may be using it."""
        self._engine.remove(resident.model.batcher)
        resident.model.unload()
        self._residents.remove(resident)
        self._hardware.unload(resident.ranks, is_from_startup=is_from_startup)

    def shortfall(self, needed: Counter[Device], gpu_cap: int | None) -> Counter[Device]:
        """Gives how much each memory lacks for so many more bytes."""
        taken = sum((each.taken for each in self._residents), Counter[Device]())
        free = Counter({memory: available_bytes(memory) for memory in needed})
        free[HOST] -= self._promised_bytes()
        for gpu in (memory for memory in needed if memory.is_gpu and gpu_cap):
            free[gpu] = min(free[gpu], (gpu_cap or 0) - taken[gpu])
        return needed - free

    def health(self) -> str | None:
        """Gives None when all is well, and otherwise says what is wrong."""
        return self._hardware.fault or self._engine.health()

    @property
    def has_failed(self) -> bool:
        return self._engine.has_failed or self._hardware.fault is not None

    def close(self) -> None:
        self._engine.close()
        self._hardware.close()
        self._residents = []

    def _promised_bytes(self) -> int:
        """Gives how much of the host's available memory must be left to the models that are loaded.

        Without this, two pools could count on the same pages, and the kernel would kill the process once both filled.
        """
        if not self._residents:
            return 0
        promised = sum(each.promised_bytes for each in self._residents)
        # A limit on address space has counted the pools already, so it is only physical memory that they shrink.
        return _HEADROOM_BYTES + max(0, available_memory() - (physical_memory() - promised))

    def _assemble(self, model: LoadedModel, tokenizer: Tokenizer, draft: LoadedModel | None) -> Resident:
        blueprint, info = model.blueprint, _describe(model, tokenizer)
        encoder = _encoder_tasks(blueprint, info, tokenizer) if blueprint.is_encoder_only else None
        tower = LazyTower(blueprint, self._hardware.tower_backend(model)) if blueprint.takes_images else None
        batcher, wake = _batcher(model, draft, tower), self._engine.wake
        served = ServedModel(info, blueprint.settings, tokenizer, batcher, wake, encoder, blueprint.decoder_opening)
        served.images = ImagePrompts(tower, tokenizer, blueprint.settings.max_image_tokens) if tower else None
        parts = [model, draft] if draft else [model]
        blueprints = [part.blueprint for part in parts]
        # Workers and CUDA contexts outlast the model, so unloading it does not give them back.
        taken = budget.taken_bytes(blueprints, [p.pools.tokens for p in parts]) - budget.overhead_bytes(blueprints)
        weights = sum(f.weight_bytes for each in blueprints for f in each.footprints if f.memory == HOST)
        return Resident(served, [rank for part in parts for rank in part.placed_ranks()], taken, taken[HOST] - weights)


def unloaded_model(blueprint: Blueprint) -> ServedModel:
    """Gives a model that can be described but not run. It needs no weights."""
    tokenizer = load_tokenizer(blueprint.checkpoint)
    info = _planned(blueprint, tokenizer)
    return ServedModel(info, blueprint.settings, tokenizer, None, lambda: None, None, blueprint.decoder_opening)


def _batcher(model: LoadedModel, draft: LoadedModel | None, tower: LazyTower | None) -> BaseBatcher[Any]:
    blueprint = model.blueprint
    if blueprint.is_encoder_only:
        return EncoderBatcher(blueprint.name, model.runner, blueprint.settings)
    drafter = None
    if draft:
        vocab_size = draft.blueprint.spec.config.vocab_size
        drafter = DraftModel(draft.runner, ModelCache(draft).manager, draft.blueprint.max_context, vocab_size)
    experts = ExpertLoad.of(blueprint.graph)
    images = ImageEncoder(tower, blueprint.settings.max_image_tokens) if tower else None
    return Batcher(blueprint.name, model.runner, ModelCache(model), blueprint.settings, drafter, experts, images)


def _planned(blueprint: Blueprint, tokenizer: Tokenizer) -> ModelInfo:
    settings = blueprint.settings
    has_set_template = bool(settings.decoder_template) and not blueprint.is_encoder_decoder
    return ModelInfo(
        name=blueprint.name,
        family=blueprint.spec.family,
        task=blueprint.task,
        is_encoder_decoder=blueprint.is_encoder_decoder,
        has_chat_template=tokenizer.has_chat_template or has_set_template,
        takes_images=blueprint.takes_images,
        parameters=blueprint.parameters,
        weights=blueprint.precision.label,
        kv_cache=settings.kv_cache,
        device=format_groups(blueprint.groups),
        hardware="",
        instruction_set="",
        threads=0,
        vocab_size=blueprint.spec.config.vocab_size,
        max_context=blueprint.max_context,
        max_concurrent=settings.max_concurrent,
        max_queue=settings.max_queue,
        block_tokens=BLOCK_TOKENS,
        kv_cache_tokens=settings.kv_cache_tokens or blueprint.request_tokens,
        swap_tokens=0,
        weight_bytes=blueprint.weight_bytes,
        kv_bytes_per_token=blueprint.kv_bytes_per_token,
        read_bytes_per_s=0.0,
        load_s=0.0,
        warm_up_s=0.0,
        gpu_uuids=tuple(gpu.uuid for gpu in gpus_among(blueprint.groups)),
        swap_bytes=budget.swap_bytes(blueprint),
    )


def _describe(model: LoadedModel, tokenizer: Tokenizer) -> ModelInfo:
    blueprint, pools, facts = model.blueprint, model.pools, model.facts()
    cache_bytes = budget.cache_bytes(blueprint, pools.tokens)
    return replace(
        _planned(blueprint, tokenizer),
        kv_cache=pools.dtype,
        hardware=facts[-1].hardware,
        instruction_set=facts[-1].instruction_set,
        threads=sum(each.threads for each in facts),
        kv_cache_tokens=pools.tokens,
        swap_tokens=blocks_for(blueprint.settings.swap_tokens) * BLOCK_TOKENS if pools.swap_blocks else 0,
        weight_bytes=model.runner.weight_bytes,
        read_bytes_per_s=model.runner.measure_read_bandwidth(),
        load_s=model.load_s,
        warm_up_s=model.warm_up_s,
        cache_bytes=cache_bytes.total(),
        host_cache_bytes=cache_bytes[HOST] if blueprint.on_gpu else 0,
    )


def _encoder_tasks(blueprint: Blueprint, info: ModelInfo, tokenizer: Tokenizer) -> EncoderTasks:
    config = blueprint.spec.config
    judge = Judge(tokenizer, config.head) if blueprint.task == "rerank" and config.causal_encoder else None
    return EncoderTasks(info, tokenizer, blueprint.pipeline, config.width, config.token_types > 1, judge)
