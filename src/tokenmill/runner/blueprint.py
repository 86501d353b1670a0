"""A model before it is loaded: its graph, its data types, each device's shard and what those will cost."""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokenmill.checkpoint import Checkpoint, open_checkpoint
from tokenmill.checkpoint.sentence_transformers import Pipeline, read_pipeline, read_purpose
from tokenmill.checkpoint.support import refuse_unsupported_storage
from tokenmill.config.devices import HOST, REFERENCE, Device, DeviceGroups, format_groups
from tokenmill.config.settings import MATRIX_ROLES, ModelSettings
from tokenmill.errors import ModelError, SettingsError
from tokenmill.model.forward import record_forward
from tokenmill.model.precision import Precision, choose_precision
from tokenmill.model.tensors import TensorFinder
from tokenmill.model.vision import Tower, has_tower, open_tower
from tokenmill.ops.cache import BLOCK_TOKENS, blocks_for
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import FLOAT_TYPES, Encoding, Weight
from tokenmill.parallel.shards import Shard, divide, has_host_experts, host_layer_counts
from tokenmill.runner.conversions import describe_conversions
from tokenmill.runner.devices import choose_devices
from tokenmill.runner.footprint import Footprint, StepSize, footprint, weight_bytes
from tokenmill.runner.vision import TowerFootprint, tower_footprint
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS
from tokenmill.spec import ModelSpec, resolve_spec
from tokenmill.spec.schema import Head
from tokenmill.types.observation import Task

# Embeddings are stored, and compared with other programs'. Wholly in Q8, all-MiniLM-L6-v2 gives very short texts a
# cosine of 0.998 to the exact vector, and three quarters of that error come from these two.
_EMBEDDING_OVERRIDES = {"value": "F16", "up": "F16"}
_ENCODER_TASKS: dict[Head, Task] = {"none": "embed", "masked_lm": "fill-mask"}  # The other heads rerank.


@dataclass(frozen=True)
class Blueprint:
    settings: ModelSettings
    checkpoint: Checkpoint
    spec: ModelSpec
    graph: Graph
    groups: DeviceGroups
    task: Task
    pipeline: Pipeline  # A model that makes embeddings pools and normalises them as this says.
    # An encoder-decoder model's answer begins with its start token, and then with any forced first token.
    decoder_opening: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.settings.name or self.checkpoint.name

    @property
    def is_encoder_only(self) -> bool:
        return self.spec.config.network == "encoder"

    @property
    def is_encoder_decoder(self) -> bool:
        return self.spec.config.network == "encoder_decoder"

    @property
    def max_context(self) -> int:
        trained = self.spec.config.trained_context
        return min(self.settings.max_context or self.pipeline.max_tokens or trained, trained)

    @property
    def request_tokens(self) -> int:
        """One request can take this much of the KV cache: a context, and another for its source."""
        contexts = 0 if self.is_encoder_only else 2 if self.is_encoder_decoder else 1
        return contexts * blocks_for(self.max_context) * BLOCK_TOKENS

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.graph.weights())

    @property
    def on_gpu(self) -> bool:
        return self.groups[0][0].is_gpu

    @property
    def needs_workers(self) -> bool:
        return sum(map(len, self.groups)) > 1

    @property
    def is_partitioned(self) -> bool:
        """Says whether its layers lie on more than one device."""
        return sum(bool(shard.layers) for shard in self.shards) > 1

    @cached_property
    def precision(self) -> Precision:
        return self._precision(self.settings, self.groups[0][0])

    @cached_property
    def threshold_warning(self) -> str | None:
        """There is one if `tensor_quant_threshold` keeps most matrices from the type that was asked for."""
        for precision in filter(None, (self.precision, self._host_precision)):
            total = sum(matrix.role in MATRIX_ROLES for matrix in precision.encodings)
            if 2 * precision.below_threshold > total:
                return (
                    f"{self.name}: {precision.below_threshold} of {total} matrices stay in F16, because they have "
                    f"fewer than {self.settings.quant_threshold:,} elements. "
                    "To quantise them, set tensor_quant_threshold = 0."
                )
        return None

    @property
    def conversions(self) -> list[str]:
        """Says in a sentence each which quantised types are widened or converted as they are loaded."""
        return describe_conversions((shard.device, shard.encodings) for shard in self.shards)

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        """Raises a SettingsError if the model cannot be divided among its devices."""
        host_encodings: dict[Weight, Encoding] = {}
        if precision := self._host_precision:
            host_encodings = {weight: each for weight, each in precision.encodings.items() if weight.layer is not None}
        try:
            return divide(self.graph, self.groups, self.settings, self.precision.encodings, host_encodings)
        except SettingsError as error:
            raise SettingsError(f"{self.name} cannot run on {format_groups(self.groups)}: {error}") from None

    @cached_property
    def footprints(self) -> tuple[Footprint, ...]:
        """Gives the memory that each shard takes."""
        return tuple(footprint(shard, self._largest_step) for shard in self.shards)

    @property
    def weight_bytes(self) -> int:
        return sum(each.weight_bytes for each in self.footprints)

    @property
    def block_bytes(self) -> list[int]:
        """Gives the size of a block of each cache group, over all shards."""
        return [*map(sum, zip(*(each.block_bytes for each in self.footprints), strict=True))]

    @property
    def kv_bytes_per_token(self) -> int:
        return self.bytes_per_token(self.block_bytes)

    def bytes_per_token(self, block_bytes: Sequence[int]) -> int:
        """Gives what a token's keys and values take, as long as no window has passed it."""
        sizes = zip(self.graph.cache_groups, block_bytes, strict=True)
        return sum(size for group, size in sizes if group.kind != "recurrent") // BLOCK_TOKENS

    @property
    def scratch_bytes(self) -> int:
        return sum(each.scratch_bytes for each in self.footprints)

    @property
    def bits_per_weight(self) -> float:
        """Averages over the attention and feed-forward matrices, with their scales and outliers."""
        matrices = [(shard, m) for shard in self.shards for m in shard.encodings if m.role in MATRIX_ROLES]
        return 8 * sum(weight_bytes(*each) for each in matrices) / sum(matrix.size for _, matrix in matrices)

    @cached_property
    def takes_images(self) -> bool:
        return _takes_images(self.checkpoint, self.settings, self.task)

    @property
    def tower_device(self) -> Device:
        """The tower runs in this process, so beside a model that workers hold it runs on the CPU."""
        return HOST if self.needs_workers else self.groups[0][0]

    def open_tower(self, *, download: bool) -> Tower:
        settings, device = self.settings, self.tower_device
        weights = "F32" if device == REFERENCE and settings.weights == "auto" else settings.weights
        return open_tower(
            self.checkpoint, self.spec, weights=weights, on_gpu=device.is_gpu, download=download, mmproj=settings.mmproj
        )

    @cached_property
    def planned_tower(self) -> Tower | None:
        """Reads only headers. A tower that cannot be used is no reason to refuse text, unless --mmproj names it."""
        try:
            return self.open_tower(download=False) if self.takes_images else None
        except ModelError:
            if self.settings.mmproj:
                raise
            return None

    @cached_property
    def tower_footprint(self) -> TowerFootprint | None:
        """The budget keeps this much free for the first image."""
        tower = self.planned_tower
        return tower_footprint(tower, self.tower_device, self.settings.max_image_tokens) if tower else None

    @property
    def uncut_tokens(self) -> int:
        """A step may have to hold this many tokens of an image, because they see each other."""
        tower = self.planned_tower
        return tower.most_view_tokens(self.settings.max_image_tokens) if tower and tower.looks_ahead else 0

    def with_settings(self, **changes: Any) -> "Blueprint":
        """This is only for settings that leave the graph as it is."""
        return replace(self, settings=replace(self.settings, **changes))

    def with_weights(self) -> "Blueprint":
        """Downloads the weights if need be."""
        return self if self.checkpoint.has_weights else _blueprint(self.settings, self.groups, weights=True)

    @property
    def _largest_step(self) -> StepSize:
        config, users = self.spec.config, self.settings.max_concurrent
        has_logits = self.task in ("generate", "fill-mask") or config.head == "next_token"
        return StepSize(
            users=0 if self.is_encoder_only else users,
            source_rows=0 if config.network == "decoder" else max(MAX_PREFILL_TOKENS, self.max_context),
            row_floats=8 * config.width + 2 * self.spec.inner_width + self.spec.extra_row_floats,
            logits=users * config.vocab_size if has_logits else 0,
        )

    @cached_property
    def _host_precision(self) -> Precision | None:
        """Gives the data types of the layers and experts that run on the CPU beside a GPU, if there are any."""
        if any(host_layer_counts(self.graph, self.settings)) or has_host_experts(self.graph, self.settings):
            return self._precision(_with_host_types(self.settings), HOST)
        return None

    def _precision(self, settings: ModelSettings, device: Device) -> Precision:
        default = "F32" if device == REFERENCE else self._sixteen_bit_type if device.is_gpu else "Q8"
        if default == "Q8" and self.task == "embed" and settings.weights == "auto":
            settings = replace(settings, weight_overrides={**_EMBEDDING_OVERRIDES, **settings.weight_overrides})
        return choose_precision(self.graph, settings, default, self.checkpoint.quantization)

    @property
    def _sixteen_bit_type(self) -> str:
        """F32 values may lie outside F16's range."""
        matrix = next(weight for weight in self.graph.weights() if weight.role == "query")
        config = self.checkpoint.config
        floats = matrix.tensor if matrix.tensor and matrix.tensor.dtype in FLOAT_TYPES else None
        stored = floats.dtype if floats else config.get("dtype") or config.get("torch_dtype")
        return "F16" if stored in ("F16", "float16") else "BF16"


def make_blueprint(settings: ModelSettings, devices: str = "cpu", *, weights: bool = True) -> Blueprint:
    """Refuses a network, or a way of storing it, that cannot be run.

    With `weights=False` no weights are downloaded, and where their headers cannot be read the config is enough.
    """
    return _blueprint(settings, choose_devices(settings.devices or devices), weights=weights)


def _blueprint(settings: ModelSettings, groups: DeviceGroups, *, weights: bool) -> Blueprint:
    checkpoint = open_checkpoint(settings.source, weights=weights, model_dir=settings.model_dir)
    spec_file = settings.spec or checkpoint.specification
    purpose = read_purpose(checkpoint)
    spec = resolve_spec(
        checkpoint.convention, checkpoint.architecture, checkpoint.config, checkpoint.tensors, spec_file, purpose
    )
    refuse_unsupported_storage(checkpoint)
    task, pipeline = _task(checkpoint, spec), Pipeline()
    if task == "embed":
        pipeline = read_pipeline(checkpoint, spec.config.embedding_width, is_causal=spec.config.causal_encoder)
    spare = checkpoint.quantization.spare_tensors if checkpoint.quantization else ()
    tensors = TensorFinder(spec.tensors, checkpoint.tensors, spare)
    with_mtp = settings.draft == "mtp" and task == "generate"
    if with_mtp:
        _require_mtp(checkpoint, spec, tensors, groups)
    with_images = _takes_images(checkpoint, settings, task)
    graph = record_forward(spec, tensors, settings.max_context, with_mtp=with_mtp, with_images=with_images)
    if groups[0][0].index is not None and host_layer_counts(graph, settings)[0] >= graph.num_layers:
        groups, settings = ((HOST,),), _with_host_types(settings)
    if groups[0][0].index is None:
        settings = replace(settings, cpu_layers=0, encoder_cpu_layers=0, cpu_experts=False)
    kv_cache, host_kv_cache = _cache_type(settings.kv_cache, groups[0][0]), _cache_type(settings.host_kv_cache, HOST)
    settings = replace(settings, kv_cache=kv_cache, host_kv_cache=host_kv_cache)
    return Blueprint(settings, checkpoint, spec, graph, groups, task, pipeline, _decoder_opening(checkpoint, spec))


def _takes_images(checkpoint: Checkpoint, settings: ModelSettings, task: Task) -> bool:
    return task == "generate" and settings.max_image_tokens != 0 and has_tower(checkpoint, settings.mmproj)


def _require_mtp(checkpoint: Checkpoint, spec: ModelSpec, tensors: TensorFinder, groups: DeviceGroups) -> None:
    layer = spec.config.layers
    if checkpoint.tensors and not tensors.for_mtp(layer).has("mtp_input", layer):
        raise SettingsError(f"{checkpoint.name} has no MTP layer that Tokenmill can use. Choose another --draft.")
    if groups != ((HOST,),):
        raise SettingsError("--draft mtp runs only with --devices cpu. Choose another --draft.")


def _cache_type(wanted: str, device: Device) -> str:
    """Only x86 multiplies 16-bit integers faster than floats, so only there is Q16 the better default."""
    if wanted == "Q16" and device.is_gpu:
        raise SettingsError("--kv-cache Q16 runs only on a CPU. Choose F16, which is slightly smaller.")
    if wanted != "auto":
        return wanted
    return "Q16" if device.kind == "cpu" and platform.machine() == "x86_64" else "F16"


def _with_host_types(settings: ModelSettings) -> ModelSettings:
    return replace(
        settings,
        weights=settings.host_weights,
        weight_overrides=settings.host_weight_overrides,
        kv_cache=settings.host_kv_cache,
    )


def _task(checkpoint: Checkpoint, spec: ModelSpec) -> Task:
    config = spec.config
    names = checkpoint.config.get(f"{checkpoint.architecture}.classifier.output_labels")
    is_yes_or_no = isinstance(names, Iterable) and list(names) == ["yes", "no"]
    if config.head.endswith("classifier") and config.labels != 1 and not (is_yes_or_no and config.causal_encoder):
        raise ModelError(
            f"{checkpoint.name} classifies into {config.labels} labels, which no route serves. "
            "To rank documents, choose a cross-encoder with a single score."
        )
    return _ENCODER_TASKS.get(config.head, "rerank") if config.network == "encoder" else "generate"


def _decoder_opening(checkpoint: Checkpoint, spec: ModelSpec) -> tuple[int, ...]:
    if spec.config.network != "encoder_decoder":
        return ()
    # As in transformers, a generation config takes the place of what the model's config says about generating.
    config = checkpoint.generation_config or checkpoint.config
    given = {key: config.get(key) for key in ("decoder_start_token_id", "forced_bos_token_id")}
    for key, token in given.items():
        if token is not None and not (type(token) is int and 0 <= token < spec.config.vocab_size):
            raise ModelError(f"{checkpoint.name} gives {key} as {token!r:.80}. Make it a token id of its vocabulary.")
    start, forced = given.values()
    return (spec.config.start_token if start is None else start, *([] if forced is None else [forced]))
