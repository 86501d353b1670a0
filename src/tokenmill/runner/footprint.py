"""The memory that one share of a model takes."""

from dataclasses import dataclass, replace

from tokenmill.backends.cpu import memory as cpu_memory
from tokenmill.backends.cuda import memory as gpu_memory
from tokenmill.config.devices import HOST, Device
from tokenmill.ops.backend import BLOCK_TOKENS
from tokenmill.ops.weights import Weight
from tokenmill.parallel.shares import Share
from tokenmill.scheduler.pacing import MAX_EXTRA_OUTPUTS, MAX_PREFILL_TOKENS

_OUTLIER_BYTES = 4  # a column and an F16 value


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """Of a model's largest step, besides its prompt tokens."""

    users: int  # 0 if it does not decode
    source_rows: int  # an encoder's input is never cut
    row_floats: int  # in the buffers between ops
    logits: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    memory: Device  # a GPU, or HOST for all that runs on the CPU
    weight_bytes: int
    scratch_bytes: int  # an upper estimate
    kv_bytes_per_token: int
    host_kv_bytes_per_token: int  # those of them that lie in the host's memory


def footprint(share: Share, step: StepSize) -> Footprint:
    shape, is_gpu = share.graph.kv_shape, share.device.is_gpu
    payload_bytes = gpu_memory.kv_payload_bytes if is_gpu else cpu_memory.kv_payload_bytes
    on_host = replace(shape, layers=share.host_kv_layers) if is_gpu else shape
    return Footprint(
        memory=share.device if is_gpu else HOST,
        weight_bytes=sum(weight_bytes(share, weight) for weight in share.graph.weights()),
        scratch_bytes=_scratch_bytes(share, step),
        kv_bytes_per_token=payload_bytes(shape, share.kv_cache) // BLOCK_TOKENS,
        host_kv_bytes_per_token=payload_bytes(on_host, share.kv_cache) // BLOCK_TOKENS,
    )


def weight_bytes(share: Share, weight: Weight) -> int:
    encoding = share.encodings.get(weight)
    if encoding is None:
        return 4 * weight.size
    matrix_bytes = gpu_memory.matrix_bytes if share.device.is_gpu else cpu_memory.matrix_bytes
    return matrix_bytes(weight, encoding.dtype) + int(encoding.delta_ratio * weight.size) * _OUTLIER_BYTES


def _scratch_bytes(share: Share, step: StepSize) -> int:
    prompt_rows = gpu_memory.STEP_TOKENS if share.device.is_gpu else MAX_PREFILL_TOKENS
    rows = step.source_rows + (prompt_rows + step.users if step.users else 0)
    if share.device.is_gpu:
        return gpu_memory.scratch_bytes(share.graph, share.encodings, rows, step.users + MAX_EXTRA_OUTPUTS)
    return 4 * (rows * step.row_floats + step.logits)
