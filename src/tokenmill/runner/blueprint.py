"""A model before it is loaded: its graph, its data types and what they will cost."""

from dataclasses import dataclass, replace

from tokenmill.backends.cpu.memory import kv_payload_bytes, matrix_bytes
from tokenmill.checkpoint import Checkpoint, open_checkpoint
from tokenmill.checkpoint.sentence_transformers import Pipeline, read_pipeline
from tokenmill.config.settings import MATRIX_ROLES, ModelSettings
from tokenmill.errors import ModelError
from tokenmill.model.forward import record_forward
from tokenmill.model.precision import Precision, choose_precision
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.backend import BLOCK_TOKENS
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Weight
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS
from tokenmill.scheduler.sequence import blocks_for
from tokenmill.spec import ModelSpec, resolve_spec
from tokenmill.spec.schema import Head
from tokenmill.types.observation import Task

_OUTLIER_BYTES = 4  # a column and an F16 value
# Embeddings are stored, and compared with other programs'. Wholly in Q8, all-MiniLM-L6-v2 gives very short texts a
# cosine of 0.998 to the exact vector, and three quarters of that error come from these two.
_EMBEDDING_OVERRIDES = {"value": "F16", "up": "F16"}
_ENCODER_TASKS: dict[Head, Task] = {"none": "embed", "classifier": "rerank", "masked_lm": "fill-mask"}


@dataclass(frozen=True)
class Blueprint:
    settings: ModelSettings
    checkpoint: Checkpoint
    spec: ModelSpec
    graph: Graph
    precision: Precision
    task: Task
    pipeline: Pipeline  # of a model that makes embeddings
    decoder_opening: tuple[int, ...]  # of an encoder-decoder model: its start token, then any forced first token

    @property
    def name(self) -> str:
        return self.settings.name or self.checkpoint.name

    @property
    def is_encoder_only(self) -> bool:
        return self.spec.blocks.network == "encoder"

    @property
    def is_encoder_decoder(self) -> bool:
        return self.spec.blocks.network == "encoder_decoder"

    @property
    def max_context(self) -> int:
        trained = self.spec.blocks.trained_context
        return min(self.settings.max_context or self.pipeline.max_tokens or trained, trained)

    @property
    def request_tokens(self) -> int:
        """The most of the KV cache that one request can take: a context, and another for its source."""
        contexts = 0 if self.is_encoder_only else 2 if self.is_encoder_decoder else 1
        return contexts * blocks_for(self.max_context) * BLOCK_TOKENS

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.graph.weights())

    @property
    def weight_bytes(self) -> int:
        return sum(map(self._bytes_of, self.graph.weights()))

    @property
    def bits_per_weight(self) -> float:
        """Over the attention and feed-forward matrices, scales and outliers included."""
        matrices = [weight for weight in self.precision.encodings if weight.role in MATRIX_ROLES]
        return 8 * sum(map(self._bytes_of, matrices)) / sum(matrix.size for matrix in matrices)

    @property
    def kv_bytes_per_token(self) -> int:
        return kv_payload_bytes(self.graph.kv_shape, self.settings.kv_cache) // BLOCK_TOKENS

    @property
    def scratch_bytes(self) -> int:
        """An upper estimate of the buffers between ops, in the largest step."""
        blocks, users = self.spec.blocks, self.settings.max_concurrent
        rows = 0 if self.is_encoder_only else MAX_PREFILL_TOKENS + users
        if blocks.network != "decoder":
            rows += max(MAX_PREFILL_TOKENS, self.max_context)  # an encoder's input is never cut
        logits = users * blocks.vocab_size if self.task in ("generate", "fill-mask") else 0
        return 4 * (rows * (8 * blocks.width + 2 * self.spec.inner_width) + logits)

    def _bytes_of(self, weight: Weight) -> int:
        if encoding := self.precision.encodings.get(weight):
            return matrix_bytes(weight, encoding.dtype) + int(encoding.delta_ratio * weight.size) * _OUTLIER_BYTES
        return 4 * weight.size


def draw_blueprint(settings: ModelSettings, devices: str = "cpu", *, weights: bool = True) -> Blueprint:
    """Reads headers only. With `weights=False` the config alone is enough, and no weights are downloaded."""
    checkpoint = open_checkpoint(settings.source, weights=weights, model_dir=settings.model_dir)
    spec_file = settings.spec or checkpoint.specification
    spec = resolve_spec(
        checkpoint.convention, checkpoint.architecture, checkpoint.config, checkpoint.tensors, spec_file
    )
    task = _task(checkpoint, spec)
    pipeline = read_pipeline(checkpoint) if task == "embed" else Pipeline()
    graph = record_forward(spec, TensorFinder(spec.tensors, checkpoint.tensors), settings.max_context)
    precision = _precision(graph, settings, task, devices)
    return Blueprint(settings, checkpoint, spec, graph, precision, task, pipeline, _decoder_opening(checkpoint, spec))


def _precision(graph: Graph, settings: ModelSettings, task: Task, devices: str) -> Precision:
    if devices == "reference":
        return choose_precision(graph, settings, default="F32")
    if task == "embed" and settings.weights == "auto":
        settings = replace(settings, weight_overrides={**_EMBEDDING_OVERRIDES, **settings.weight_overrides})
    return choose_precision(graph, settings, default="Q8")


def _task(checkpoint: Checkpoint, spec: ModelSpec) -> Task:
    blocks = spec.blocks
    if blocks.head == "classifier" and blocks.labels != 1:
        raise ModelError(
            f"{checkpoint.name} classifies into {blocks.labels} labels, which no route serves. "
            "To rank documents, choose a cross-encoder with a single score."
        )
    return _ENCODER_TASKS[blocks.head] if blocks.network == "encoder" else "generate"


def _decoder_opening(checkpoint: Checkpoint, spec: ModelSpec) -> tuple[int, ...]:
    if spec.blocks.network != "encoder_decoder":
        return ()
    # As in transformers, a generation config takes the place of what the model's config says about generating.
    config = checkpoint.generation_config or checkpoint.config
    given = {key: config.get(key) for key in ("decoder_start_token_id", "forced_bos_token_id")}
    for key, token in given.items():
        if token is not None and not (type(token) is int and 0 <= token < spec.blocks.vocab_size):
            raise ModelError(f"{checkpoint.name} gives {key} as {token!r:.80}. Make it a token id of its vocabulary.")
    start, forced = given.values()
    return (spec.blocks.start_token if start is None else start, *([] if forced is None else [forced]))
