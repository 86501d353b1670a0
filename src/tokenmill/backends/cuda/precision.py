"""Which of a graph's values are held in 16 bits.

One that only products read is held as they would take it. The residual stream, the logits and whatever leaves the
device stay float32, so F16's narrow range limits only a product's input.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch

from tokenmill.backends.cuda.weights.matrix import operand_dtype
from tokenmill.ops.graph import Attention, Experts, Graph, HeadLinear, Linear, Op, StoreSource, Value
from tokenmill.ops.weights import Encoding, Weight


def value_dtypes(graph: Graph, encodings: Mapping[Weight, Encoding]) -> dict[Value, torch.dtype]:
    producers = {value: op for op in graph.ops for value in op.outputs}
    wanted: defaultdict[Value, set[torch.dtype]] = defaultdict(set)
    for op in graph.ops:
        for place, value in enumerate(op.inputs):
            if isinstance(op, Attention | StoreSource):  # takes what a product gives most cheaply
                wanted[value] |= _operand_dtypes(producers[value], encodings)
            else:
                wanted[value] |= {torch.float32} if place else _operand_dtypes(op, encodings)
    return {value: wanted[value].pop() if len(wanted[value]) == 1 else torch.float32 for value in producers}


def _operand_dtypes(op: Op, encodings: Mapping[Weight, Encoding]) -> set[torch.dtype]:
    matrices = []
    if isinstance(op, Linear):
        matrices = [projection.matrix for projection in op.projections]
    elif isinstance(op, HeadLinear):
        matrices = [*op.matrices]
    elif isinstance(op, Experts):
        matrices = [projection.matrix for expert in op.experts for projection in expert.widening]
    return {operand_dtype(encodings[matrix].dtype) for matrix in matrices} or {torch.float32}
