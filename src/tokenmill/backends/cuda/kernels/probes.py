"""Notes the device's own clock between ops, which works inside a CUDA graph too, with the start of an op's last row."""

import time

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from tokenmill.backends.cuda.kernels.common import FUSED, INTERPRETED, loop

EXCERPT = 8
PROBE_WORDS = 1 + EXCERPT // 2  # of 64 bits: nanoseconds, then the excerpt in float32

_nanoseconds = time.time_ns if INTERPRETED else globaltimer


@triton.jit(do_not_specialize=["part_stride", "stride", "parts", "width"], do_not_specialize_on_alignment=["record"])
def _probe(record, rows, part_stride, stride, parts, width, live_rows, length: tl.constexpr):
    tl.store(record, _nanoseconds())
    if rows is not None:
        last, columns = tl.load(live_rows).to(tl.int64) - 1, tl.arange(0, length)
        excerpt = tl.full((length,), 0, tl.float32)
        if last >= 0:
            for part in loop(0, parts, 1):
                excerpt += tl.load(rows + part * part_stride + last * stride + columns, columns < width, 0.0)
        tl.store((record + 1).to(tl.pointer_type(tl.float32)) + columns, excerpt)


def probe(record: Tensor, rows: Tensor | None = None, live_rows: Tensor | None = None) -> None:
    """`rows` is [parts, rows, width], of which `live_rows[0]` are not padding."""
    layout = (0, 0, 0, 0) if rows is None else (rows.stride(0), rows.stride(1), len(rows), rows.shape[2])
    _probe[(1,)](record, rows, *layout, live_rows, EXCERPT, num_warps=1, **FUSED)
