"""A model before it is loaded: its graph, its data types and what they will cost."""

from dataclasses import dataclass

from tokenmill.backends.cpu.memory import kv_payload_bytes, matrix_bytes
from tokenmill.checkpoint import Checkpoint, open_checkpoint
from tokenmill.config.settings import MATRIX_ROLES, ModelSettings
from tokenmill.model.forward import record_forward
from tokenmill.model.precision import Precision, choose_precision
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.backend import BLOCK_TOKENS
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Weight
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS
from tokenmill.spec import ModelSpec, resolve_spec

_OUTLIER_BYTES = 4  # a column and an F16 value


@dataclass(frozen=True)
class Blueprint:
    settings: ModelSettings
    checkpoint: Checkpoint
    spec: ModelSpec
    graph: Graph
    precision: Precision

    @property
    def name(self) -> str:
        return self.settings.name or self.checkpoint.name

    @property
    def max_context(self) -> int:
        trained = self.spec.blocks.trained_context
        return min(self.settings.max_context or trained, trained)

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
        return 4 * (
            (MAX_PREFILL_TOKENS + users) * (8 * blocks.width + 2 * self.spec.inner_width) + users * blocks.vocab_size
        )

    def _bytes_of(self, weight: Weight) -> int:
        if encoding := self.precision.encodings.get(weight):
            return matrix_bytes(weight, encoding.dtype) + int(encoding.delta_ratio * weight.size) * _OUTLIER_BYTES
        return 4 * weight.size


def draw_blueprint(settings: ModelSettings, devices: str = "cpu", *, weights: bool = True) -> Blueprint:
    """Reads headers only. With `weights=False` the config alone is enough, and no weights are downloaded."""
    checkpoint = open_checkpoint(settings.source, weights=weights, model_dir=settings.model_dir)
    spec = resolve_spec(checkpoint.convention, checkpoint.architecture, checkpoint.config, checkpoint.tensors)
    graph = record_forward(spec, TensorFinder(spec.tensors, checkpoint.tensors))
    precision = choose_precision(graph, settings, default="F32" if devices == "reference" else "Q8")
    return Blueprint(settings, checkpoint, spec, graph, precision)
