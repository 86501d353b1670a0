"""Joins the tensors of AWQ and GPTQ. Both store a matrix transposed, with its codes packed into 32-bit words."""

import numpy as np

from tokenmill.checkpoint.quantized.joined import (
    Integers,
    integer_matrix,
    integer_type,
    read_all,
    read_scales,
    split_codes,
)
from tokenmill.checkpoint.quantized.table import SCALE_TYPES, Settings, TensorTable, UnsupportedError, misshapen
from tokenmill.quant.fields import Bytes
from tokenmill.types.tensor import Quantization, StoredTensor

# AWQ keeps output i of each eight in this place of their word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def join_awq(table: TensorTable, settings: Settings) -> Quantization:
    settings.choice("bits", [4], settings.get("w_bit", 4))
    settings.choice("version", ["gemm"], "gemm")
    settings.choice("format", ["gemm"], "gemm")
    settings.choice("backend", ["autoawq", "auto"], "auto")
    settings.choice("zero_point", [True], True)
    group = settings.group_size()
    declared = Quantization(integer_type(4, group, act_order=False))
    for stem in table.stems(".qweight"):
        table.put(f"{stem}.weight", _awq_matrix(table, stem, group))
    return declared


def _awq_matrix(table: TensorTable, stem: str, group: int | None) -> StoredTensor:
    packed = table.take(f"{stem}.qweight", ["I32"], (None, None))
    columns, words = packed.shape
    scales = table.take(f"{stem}.scales", SCALE_TYPES, (None, 8 * words))
    zeros = table.take(f"{stem}.qzeros", ["I32"], (scales.shape[0], words))

    def outputs(stored: Bytes) -> Bytes:
        """Turns [n, bytes] into [outputs, n]."""
        codes = split_codes(stored, 4).reshape(len(stored), -1, 8)
        return codes.transpose(1, 2, 0)[:, _AWQ_PLACES].reshape(-1, len(stored))

    def read_parts() -> Integers:
        stored = read_all(packed)

        def codes(start: int, stop: int) -> Bytes:
            return outputs(stored[:, start // 8 * 4 : -(-stop // 8) * 4])[start % 8 :][: stop - start]

        return Integers(codes, read_scales(scales).T, outputs(read_all(zeros)))

    return integer_matrix(stem, (8 * words, columns), 4, _group(stem, scales, columns, group), False, read_parts)


def join_gptq(table: TensorTable, settings: Settings) -> Quantization:
    bits, group = settings.choice("bits", [4, 8]), settings.group_size()
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    # The first format stores each zero point less 1.
    zero_offset = int(settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq")
    settings.choice("is_marlin_format", [False], False)
    settings.choice("pack_dtype", ["int32"], "int32")
    # With static groups the columns were quantised in another order, but each group is still a run of neighbours.
    act_order = bool(group and settings.get("desc_act") and not settings.get("static_groups"))
    # AutoGPTQ gives every matrix a bias, which is zeros where the model has none.
    declared = Quantization(integer_type(bits, group, act_order), spare_tensors=("*.bias",))
    for stem in table.stems(".qweight"):
        table.put(f"{stem}.weight", _gptq_matrix(table, stem, group, act_order, zero_offset))
    return declared


def _gptq_matrix(table: TensorTable, stem: str, group: int | None, act_order: bool, zero_offset: int) -> StoredTensor:
    packed = table.take(f"{stem}.qweight", ["I32"], (None, None))
    rows = packed.shape[1]
    scales = table.take(f"{stem}.scales", SCALE_TYPES, (None, rows))
    zeros = table.take(f"{stem}.qzeros", ["I32"], (scales.shape[0], None))
    # The setting `dynamic` may give single matrices other bits than the rest, so the shapes decide.
    if 32 * zeros.shape[1] not in (4 * rows, 8 * rows):
        raise UnsupportedError(f"the codes of {stem!r} have neither 4 nor 8 bits")
    bits = 32 * zeros.shape[1] // rows
    columns = 32 * packed.shape[0] // bits
    groups = table.take_if_present(f"{stem}.g_idx", ["I32"], (columns,))
    if act_order and groups is None:
        raise UnsupportedError(f"desc_act is true, but it has no tensor '{stem}.g_idx'")

    def read_parts() -> Integers:
        words = read_all(packed).view("<u4")
        return Integers(
            codes=lambda start, stop: split_codes(words[:, start:stop].T, bits),
            scales=read_scales(scales).T,
            zeros=((split_codes(read_all(zeros), bits) + zero_offset) & (1 << bits) - 1).astype(np.uint8).T,
            groups=None if groups is None else read_all(groups).view("<i4")[0],
        )

    return integer_matrix(stem, (rows, columns), bits, _group(stem, scales, columns, group), act_order, read_parts)


def _group(stem: str, scales: StoredTensor, columns: int, declared: int | None) -> int:
    """The declared size counts if it gives the right number of groups, the last of which may be cut short."""
    count = scales.shape[0]
    if declared and -(-columns // declared) == count:
        return min(declared, columns)
    if columns % count:
        raise misshapen(f"{stem}.scales", scales)
    return columns // count
