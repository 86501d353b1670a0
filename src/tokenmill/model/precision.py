"""Chooses the data type that each matrix is held in."""

from dataclasses import dataclass

from tokenmill.config.settings import MATRIX_ROLES, ModelSettings
from tokenmill.ops.graph import Experts, Graph, Linear, Norm
from tokenmill.ops.weights import FLOAT_TYPES, Encoding, Weight

# These types take half a bit per weight less than their budget, which pays for one more bit in half of the weights.
_WIDER = {"Q4": "Q5", "Q3": "Q4", "Q2": "Q3"}
# The roles are ordered by the KL divergence that 4-bit rounding adds per weight on SmolLM2-360M, the most first.
_SENSITIVITY = ("value", "down", "key", "up", "query", "attention_output", "gate")
# These are too small to be worth a rounding error. In a router, an error would send a token to another expert.
_UNQUANTISED = dict.fromkeys(("router", "classifier"), "F32") | dict.fromkeys(
    ("position_embedding", "token_type_embedding", "pooler", "head_transform", "project_in", "project_out"), "F16"
)


@dataclass(frozen=True)
class Precision:
    label: str  # what the model's weights are called in logs and reports
    encodings: dict[Weight, Encoding]
    below_threshold: int = 0  # matrices left in F16 because they are small


def choose_precision(graph: Graph, settings: ModelSettings, default: str) -> Precision:
    """`default` is what `auto` means for a checkpoint of floats."""
    matrices = [weight for weight in graph.weights() if len(weight.shape) == 2]
    if settings.weights != "F32" and any(m.tensor and m.tensor.dtype not in FLOAT_TYPES for m in matrices):
        return _as_stored(matrices)

    main = default if settings.weights == "auto" else settings.weights
    dtypes = {matrix: _asked_type(matrix, main, settings) for matrix in matrices}
    quantised = [m for m in matrices if m.role in MATRIX_ROLES and dtypes[m] not in FLOAT_TYPES]
    small = [matrix for matrix in quantised if matrix.size < settings.quant_threshold]
    dtypes |= dict.fromkeys(small, "F16")
    if main in _WIDER:
        free = [m for m in quantised if dtypes[m] == main and m.role not in settings.weight_overrides]
        dtypes |= dict.fromkeys(_most_sensitive_half(free), _WIDER[main])

    gains = _input_gains(graph)
    encodings = {
        matrix: Encoding(dtype, gains.get(matrix), settings.delta_ratio)
        if matrix.role in MATRIX_ROLES and dtype not in FLOAT_TYPES
        else Encoding(dtype)
        for matrix, dtype in dtypes.items()
    }
    return Precision("F16" if small and len(small) == len(quantised) else _label(main, settings), encodings, len(small))


def _label(main: str, settings: ModelSettings) -> str:
    """`auto` may mix types, as in Q8+F16. A type that was asked for by name keeps its name."""
    others = settings.weight_overrides.values() if settings.weights == "auto" else ()
    return "+".join([main, *sorted({*others} - {main, "auto"})])


def _as_stored(matrices: list[Weight]) -> Precision:
    """Rounding a quantised file again would add a second error to the first."""
    sizes: dict[str, int] = {}
    for matrix in matrices:
        sizes[matrix.stored.dtype] = sizes.get(matrix.stored.dtype, 0) + matrix.size * (matrix.role in MATRIX_ROLES)
    return Precision(max(sizes, key=sizes.__getitem__), {m: Encoding(m.stored.dtype) for m in matrices})


def _asked_type(matrix: Weight, main: str, settings: ModelSettings) -> str:
    if (override := settings.weight_overrides.get(matrix.role, "auto")) != "auto":
        return override
    if main in FLOAT_TYPES or matrix.role in MATRIX_ROLES:
        return main
    return _UNQUANTISED.get(matrix.role, "Q8")


def _most_sensitive_half(matrices: list[Weight]) -> list[Weight]:
    room = sum(matrix.size for matrix in matrices) // 2
    chosen = []
    for matrix in sorted(matrices, key=lambda matrix: _SENSITIVITY.index(matrix.role)):
        if matrix.size <= room:
            chosen.append(matrix)
            room -= matrix.size
    return chosen


def _input_gains(graph: Graph) -> dict[Weight, Weight]:
    ops = graph.all_ops()
    gains = {op.outputs[0]: op.gain for op in ops if isinstance(op, Norm) and op.gain}
    found: dict[Weight, Weight] = {}
    for op in ops:
        if isinstance(op, Linear) and op.inputs[0] in gains:
            found |= {projection.matrix: gains[op.inputs[0]] for projection in op.projections}
        elif isinstance(op, Experts) and op.inputs[0] in gains:
            found |= {matrix: gains[op.inputs[0]] for expert in op.experts for matrix in (expert.gate, expert.up)}
    return found
