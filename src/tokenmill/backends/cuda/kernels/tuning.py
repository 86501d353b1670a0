"""The kernels' tile sizes and thresholds. They come from arithmetic and the compiler's reports, not from timings."""

from dataclasses import dataclass


@dataclass
class Tuning:
    """`benchmarks/gpu/run.py --tune NAME=VALUE` tries others. Programs are counted per multiprocessor.

    If quantised decoding is slow, first try `product_programs`, `product_stages`, and `product_outputs=128` with
    `product_warps=8`. For quantised steps of 64 to 256 tokens, try `max_unpacking_tokens`. For decoding at long
    contexts, try `decode_stages=5`, `decode_programs` and `attention_keys`. For prefill, try `prefill_queries` and
    `prefill_stages`.
    """

    product_outputs: int = 64  # rows of the matrix in a program's tile
    product_warps: int = 4
    product_stages: int = 4
    product_programs: int = 3  # columns are dealt out to parts until there are so many
    max_product_parts: int = 8
    max_unpacking_tokens: int = 128  # longer steps expand packed weights for cuBLAS

    attention_keys: int = 64  # in one turn of the loop
    decode_programs: int = 2  # keys are dealt out to parts until there are so many
    max_decode_parts: int = 32
    decode_warps: int = 4
    decode_stages: int = 3  # looking up blocks takes half of the stages, so 3 is one buffer and 5 is two
    prefill_queries: int = 128  # for heads of up to 128 in 16 bits; fewer for larger ones
    prefill_stages: int = 5

    sampling_tile: int = 4096  # twice that spills registers


TUNING = Tuning()
