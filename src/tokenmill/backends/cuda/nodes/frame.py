"""One pass through a graph: what its ops read and write."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenmill.backends.cuda.inputs import Sections
from tokenmill.backends.cuda.kernels.heads import LayerCache, Turns
from tokenmill.ops.graph import Rotary, Value


@dataclass
class Frame:
    inputs: Sections[Tensor]
    table_blocks: int  # that the slots reach
    cache: Mapping[int, LayerCache]  # by layer
    dtypes: Mapping[Value, torch.dtype]
    processors: int
    is_rehearsal: bool  # The step only compiles kernels, and no other device takes part in it.
    # Each [parts, rows, width]. Only attention's inputs have more than one part: the raw sums of their product.
    values: dict[Value, Tensor] = field(default_factory=dict)
    turns: dict[Rotary, Turns] = field(default_factory=dict)  # made once for all layers

    def rows(self, value: Value) -> Tensor:
        return self.values[value][0]

    def allocate(self, value: Value, rows: int) -> Tensor:
        self.values[value] = self.inputs.token.new_empty((1, rows, value.width), dtype=self.dtypes[value])
        return self.rows(value)

    def live_rows(self, selected: bool) -> Tensor:
        return self.inputs.live_outputs if selected else self.inputs.live_tokens
