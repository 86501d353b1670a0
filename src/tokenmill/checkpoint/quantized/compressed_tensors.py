"""Joins the tensors of compressed-tensors checkpoints, which llm-compressor writes for vLLM.

Its config has groups of modules, each with a scheme for the weights. The names and types of a matrix's tensors tell
which format it is in, and only integers need their scheme, for the number of bits.
"""

import re
from dataclasses import dataclass

import numpy as np

from tokenmill.checkpoint.quantized.float_methods import join_fp8_matrices, join_nvfp4
from tokenmill.checkpoint.quantized.joined import (
    Integers,
    integer_matrix,
    integer_type,
    mxfp4_matrix,
    read_all,
    read_scales,
    split_codes,
)
from tokenmill.checkpoint.quantized.table import SCALE_TYPES, Settings, TensorTable, UnsupportedError, misshapen
from tokenmill.errors import ModelError
from tokenmill.quant.fields import Bytes
from tokenmill.types.tensor import Quantization, StoredTensor

_FORMATS = [
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
]


@dataclass(frozen=True)
class _Scheme:
    targets: list[str]  # Each is a module's name, "re:" and a pattern of names, or a class such as Linear.
    dtype: str
    bits: int
    is_symmetric: bool
    block: tuple[int, int] | None


def join_compressed_tensors(table: TensorTable, settings: Settings) -> Quantization:
    settings.choice("format", _FORMATS)
    # A transform rotates the weights, and some of them must be undone on the activations as the model runs.
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            raise settings.refuse(key, "empty")
    if (sparsity := Settings(settings.get("sparsity_config") or {})).get("format", "dense") != "dense":
        raise UnsupportedError(f"its weights are stored sparse, as {sparsity.get('format')!r:.40}")
    schemes = _schemes(settings)

    table.drop_activation_scales()
    for stem in table.stems(".weight_packed", "U8"):
        _join_fp4(table, f"{stem}.weight")
    for stem in table.stems(".weight_packed") + table.stems(".weight", "I8"):
        matrix = _integer_matrix(table, f"{stem}.weight", _integer_scheme(stem, schemes))
        table.put(f"{stem}.weight", matrix)
    blocks = {scheme.block for scheme in schemes if scheme.block}
    join_fp8_matrices(table, blocks.pop() if len(blocks) == 1 else None)
    return Quantization(schemes[0].dtype)


def _schemes(settings: Settings) -> list[_Scheme]:
    groups = settings.get("config_groups")
    given = [Settings(group) for group in groups.values()] if isinstance(groups, dict) else []
    if schemes := [_scheme(group) for group in given if group.get("weights")]:
        return schemes
    raise settings.refuse("config_groups", "an object in which some group has `weights`")


def _scheme(group: Settings) -> _Scheme:
    group.choice("format", _FORMATS, _FORMATS[0])
    if not isinstance(targets := group.get("targets", []), list):
        raise group.refuse("targets", "a list")
    weights = Settings(group.get("weights"))
    bits, size = weights.choice("num_bits", [4, 8], 8), weights.group_size()
    if weights.choice("type", ["int", "float"], "int") == "int":
        weights.choice("strategy", ["group", "channel", "tensor"], "group")
        dtype = integer_type(bits, size, weights.get("actorder") in ("group", "dynamic", True))
        is_symmetric = weights.choice("symmetric", [True, False], True)
    else:
        is_symmetric = weights.choice("symmetric", [True], True)
        dtype = "FP8" if bits == 8 else {16: "NVFP4_SCALED", 32: "MXFP4"}[weights.choice("group_size", [16, 32])]
    return _Scheme([*map(str, targets)], dtype, bits, is_symmetric, weights.block_size("block_structure"))


def _integer_scheme(module: str, schemes: list[_Scheme]) -> _Scheme:
    """As in the library, a module's own name counts before a pattern, and a pattern before a class."""
    ranked = []
    for scheme in schemes:
        for target in scheme.targets if scheme.dtype.startswith("INT") else ():
            if target == module:
                return scheme
            if target.startswith("re:"):
                ranked += [(0, scheme)] if _matches(target.removeprefix("re:"), module) else []
            elif target.isidentifier() and target[0].isupper():
                ranked.append((1, scheme))
    if not ranked:
        raise UnsupportedError(f"{module!r} holds integers, but no group of config_groups says so")
    return min(ranked, key=lambda each: each[0])[1]


def _matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise UnsupportedError(f"the target {pattern!r:.60} is no regular expression ({error})") from None


def _join_fp4(table: TensorTable, name: str) -> None:
    if f"{name}_global_scale" in table.tensors:
        join_nvfp4(table, name, f"{name}_packed", f"{name}_global_scale", divides=True)
        return
    scales = table.take(f"{name}_scale", ["U8", "F8_E8M0"], (None, None))
    codes = table.take(f"{name}_packed", ["U8"], (scales.shape[0], 16 * scales.shape[1]))
    table.put(name, mxfp4_matrix(codes, scales))


def _integer_matrix(table: TensorTable, name: str, scheme: _Scheme) -> StoredTensor:
    """Codes and zero points are either packed into words, or signed with a byte each."""
    bits, is_packed = scheme.bits, f"{name}_packed" in table.tensors
    stored = table.take(f"{name}_packed" if is_packed else name, ["I32" if is_packed else "I8"], (None, None))
    rows, columns = stored.shape[0], stored.shape[1] * (32 // bits if is_packed else 1)
    table.take_if_present(f"{name}_shape", ["I64", "I32"], (2,))
    scales = table.take(f"{name}_scale", SCALE_TYPES)
    height, count = (*scales.shape, 1, 1)[:2]
    if len(scales.shape) > 2 or height not in (1, rows) or columns % count:
        raise misshapen(f"{name}_scale", scales)
    take_zeros = table.take_if_present if scheme.is_symmetric else table.take
    zeros = take_zeros(f"{name}_zero_point", ["I32", "I8"])
    if zeros and zeros.shape != ((-(-rows * bits // 32), count) if zeros.dtype == "I32" else scales.shape):
        raise misshapen(f"{name}_zero_point", zeros)
    groups = table.take_if_present(f"{name}_g_idx", ["I32"], (columns,))

    def unsigned(signed: Bytes) -> Bytes:
        codes = signed + np.uint8(1 << bits - 1)
        if codes.max() >= 1 << bits:
            raise ModelError(f"{name!r} has values that do not fit its {bits} bits. Download or quantise it again.")
        return codes

    def codes(start: int, stop: int) -> Bytes:
        raw = stored.read_rows(start, stop)
        return split_codes(raw, bits) if is_packed else unsigned(raw)

    def read_zeros() -> Bytes:
        if zeros is None:
            return np.full((1, 1), 1 << bits - 1, np.uint8)
        if zeros.dtype == "I8":
            return unsigned(read_all(zeros)).reshape(height, count)
        return split_codes(read_all(zeros).view("<u4").T, bits).T[:rows]  # They are packed down the columns.

    def read_parts() -> Integers:
        return Integers(
            codes=codes,
            scales=np.broadcast_to(read_scales(scales).reshape(height, count), (rows, count)),
            zeros=np.broadcast_to(read_zeros(), (rows, count)),
            groups=None if groups is None else read_all(groups).view("<i4")[0],
        )

    return integer_matrix(name, (rows, columns), bits, columns // count, groups is not None, read_parts)
