"""Chooses the data type that each matrix is held in."""

from collections import Counter
from dataclasses import dataclass, replace

from tokenmill.config.settings import MATRIX_ROLES, ModelSettings
from tokenmill.ops.graph import Experts, Graph, Linear, Norm
from tokenmill.ops.weights import FLOAT_TYPES, Encoding, Weight
from tokenmill.quant import CONVERTED_TYPES
from tokenmill.types.tensor import Quantization

# These types take half a bit per weight less than their budget, which pays for one more bit in half of the weights.
_WIDER = {"Q4": "Q5", "Q3": "Q4", "Q2": "Q3"}
# The roles are ordered by the KL divergence that 4-bit rounding adds per weight on SmolLM2-360M, the most first.
_SENSITIVITY = ("value", "down", "key", "up", "query", "attention_output", "gate")
# These are too small to be worth a rounding error. In a router, an error would send a token to another expert.
_UNQUANTISED = dict.fromkeys(("router", "shared_expert_gate", "classifier"), "F32") | dict.fromkeys(
    (
        "position_embedding",
        "patch_embedding",
        "token_type_embedding",
        "pooler",
        "head_transform",
        "project_in",
        "project_out",
        "time_step",
        "update_rate",
    ),
    "F16",
)


@dataclass(frozen=True)
class Precision:
    label: str  # what the model's weights are called in logs and reports
    encodings: dict[Weight, Encoding]
    below_threshold: int = 0  # matrices left in F16 because they are small


def choose_precision(
    graph: Graph, settings: ModelSettings, default: str, quantization: Quantization | None = None
) -> Precision:
    """`default` is what `auto` means for floats.

    Quantised matrices keep their values, since rounding them again would add a second error to the first. The floats
    beside them stay as they are in a GGUF file, whose maker chose every tensor's type. With a `quantization` they are
    whatever the quantiser passed over, and are treated as in any checkpoint of floats.
    """
    if graph.mtp:  # That layer must have no say in the model's own types, or drafting would change its answers.
        own, of_mtp = (
            choose_precision(each, settings, default, quantization)
            for each in (replace(graph, mtp=None), graph.mtp.graph)
        )
        return replace(own, encodings=of_mtp.encodings | own.encodings)
    matrices = [weight for weight in graph.weights() if len(weight.shape) == 2]
    stored = _quantized_types(graph, matrices, quantization)
    kept = {matrix: held for matrix, dtype in stored.items() if (held := _kept_type(dtype, settings.weights))}
    if kept and not quantization:
        kept = {matrix: matrix.stored.dtype for matrix in matrices}

    rest = [matrix for matrix in matrices if matrix not in kept]
    precision = _for_floats(graph, rest, settings, default)
    encodings = {
        matrix: replace(
            Encoding(kept[matrix]) if matrix in kept else precision.encodings[matrix], stored_type=stored.get(matrix)
        )
        for matrix in matrices
    }
    labels = [_commonest(kept)] if kept else []
    if any(matrix.role in MATRIX_ROLES for matrix in rest) or not kept:
        labels.append(precision.label)
    elif rest:
        labels.append(_commonest({matrix: encodings[matrix].dtype for matrix in rest}))
    return replace(precision, label="+".join(dict.fromkeys(labels)), encodings=encodings)


def _quantized_types(graph: Graph, matrices: list[Weight], quantization: Quantization | None) -> dict[Weight, str]:
    """Finds the matrices that are stored quantised, and their types. Without tensors, it goes by the config."""
    if any(matrix.tensor for matrix in matrices if matrix.role in MATRIX_ROLES) or not quantization:
        return {m: m.tensor.dtype for m in matrices if m.tensor and m.tensor.dtype not in FLOAT_TYPES}
    if quantization.experts_only:
        experts = [expert for op in graph.all_ops() if isinstance(op, Experts) for expert in op.experts]
        matrices = [each.matrix for expert in experts for each in expert.projections]
    return {matrix: quantization.dtype for matrix in matrices if matrix.role in MATRIX_ROLES}


def _kept_type(stored: str, asked: str) -> str | None:
    """Gives the type that keeps a quantised matrix's values, or None if it is to be converted as floats are."""
    if stored == "INT4_ACT_ORDER" and asked == "auto":
        return "F16"  # No packed type can hold it, and F16 is what GPTQ's own kernels unpack it to.
    return None if stored in CONVERTED_TYPES or asked == "F32" else stored


def _commonest(dtypes: dict[Weight, str]) -> str:
    """The attention and feed-forward matrices decide, if there are any."""
    deciding = [matrix for matrix in dtypes if matrix.role in MATRIX_ROLES] or dtypes
    sizes: Counter[str] = Counter()
    for matrix in deciding:
        sizes[dtypes[matrix]] += matrix.size
    return sizes.most_common(1)[0][0]


def _for_floats(graph: Graph, matrices: list[Weight], settings: ModelSettings, default: str) -> Precision:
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
    gains = {
        op.outputs[0]: op.gain for op in ops if isinstance(op, Norm) and op.gain and op.gain.size == op.outputs[0].width
    }
    found: dict[Weight, Weight] = {}
    for op in ops:
        if isinstance(op, Linear) and op.inputs[0] in gains:
            found |= {projection.matrix: gains[op.inputs[0]] for projection in op.projections}
        elif isinstance(op, Experts) and op.inputs[0] in gains:
            found |= {each.matrix: gains[op.inputs[0]] for expert in op.experts for each in expert.widening}
    return found
