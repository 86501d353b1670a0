"""What every part of a stack of layers needs to record itself: the config, the checkpoint's tensors and the graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.graph import Graph, Projection, Scoring, Value
from tokenmill.spec.schema import ModelConfig


@dataclass(frozen=True)
class Recorder:
    config: ModelConfig
    tensors: TensorFinder
    graph: Graph
    causal: bool
    scorings: Sequence[Scoring]  # There is one for each layer.

    def norm(
        self, x: Value, role: str, layer: int | None = None, group: int | None = None, scale: float = 1.0
    ) -> Value:
        """Normalises each `group` columns by themselves, or else the whole row."""
        config, length = self.config, group or x.width
        gain = replace(self.tensors.weight(role, layer, length), base=config.norm_gain_base)
        bias = self.tensors.bias(role, layer, length) if config.norm_bias else None
        return self.graph.norm(
            x, gain, bias, subtract_mean=config.norm == "layer", epsilon=config.norm_epsilon, group=group, scale=scale
        )

    def bare_norm(self, x: Value, group: int, epsilon: float, scale: float = 1.0) -> Value:
        """Records an RMS norm without weights."""
        return self.graph.norm(x, None, None, subtract_mean=False, epsilon=epsilon, group=group, scale=scale)

    def projection(self, role: str, layer: int | None, rows: int, x: Value, biased: bool) -> Projection:
        """Finds the weights that turn `x` into so many columns."""
        matrix = self.tensors.weight(role, layer, rows, x.width)
        return Projection(matrix, self.tensors.bias(role, layer, rows) if biased else None)
