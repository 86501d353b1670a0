import gguf
import numpy as np
import pytest

from tokenmill.errors import ModelError
from tokenmill.quant import dequantize, row_bytes

TYPES = ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"]
TYPES += ["Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "MXFP4", "NVFP4"]
TYPES += ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (370, 3)])
def test_random_bytes_have_the_values_that_the_gguf_package_gives_them(dtype, rows, blocks):
    kind = gguf.GGMLQuantizationType[dtype]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    assert row_bytes(dtype, blocks * block_values) == blocks * block_bytes
    raw = np.random.default_rng(0).integers(0, 256, (rows, blocks * block_bytes), np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):  # a random scale may be infinite
        values, expected = dequantize(raw, dtype), gguf.dequantize(raw, kind)
    assert values.dtype == np.float32
    np.testing.assert_array_equal(values, expected, strict=True)


def test_rows_need_not_be_contiguous_and_may_be_absent():
    raw = gguf.quantize(np.random.default_rng(0).standard_normal((6, 64), np.float32), gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(dequantize(raw[::2, 34:], "Q8_0"), dequantize(raw, "Q8_0")[::2, 32:])
    assert dequantize(raw[:0], "Q8_0").shape == (0, 64)


def test_an_unknown_type_is_refused_by_name():
    with pytest.raises(ModelError, match="TQ2_0"):
        dequantize(np.zeros((1, 66), np.uint8), "TQ2_0")


def test_a_row_must_be_whole_blocks():
    with pytest.raises(ModelError, match="576 values"):
        row_bytes("Q6_K", 576)
    with pytest.raises(ModelError, match="35 bytes"):
        dequantize(np.zeros((1, 35), np.uint8), "Q8_0")
