"""The memory that one shard of a model takes."""

from dataclasses import dataclass, replace

from tokenmill.backends.cpu import memory as cpu_memory
from tokenmill.backends.cuda import memory as gpu_memory
from tokenmill.config.devices import HOST, Device
from tokenmill.ops.backend import BLOCK_TOKENS
from tokenmill.ops.weights import Weight
from tokenmill.parallel.shards import Shard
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


def footprint(shard: Shard, step: StepSize) -> Footprint:
    shape, is_gpu = shard.graph.kv_shape, shard.device.is_gpu
    payload_bytes = gpu_memory.kv_payload_bytes if is_gpu else cpu_memory.kv_payload_bytes
    on_host = replace(shape, layers=shard.host_kv_layers) if is_gpu else shape
    return Footprint(
        memory=shard.device if is_gpu else HOST,
        weight_bytes=sum(weight_bytes(shard, weight) for weight in shard.graph.weights()),
        scratch_bytes=_scratch_bytes(shard, step),
        kv_bytes_per_token=payload_bytes(shape, shard.kv_cache) // BLOCK_TOKENS,
        host_kv_bytes_per_token=payload_bytes(on_host, shard.kv_cache) // BLOCK_TOKENS,
    )


def weight_bytes(shard: Shard, weight: Weight) -> int:
    encoding = shard.encodings.get(weight)
    if encoding is None:
        return 4 * weight.size
    matrix_bytes = gpu_memory.matrix_bytes if shard.device.is_gpu else cpu_memory.matrix_bytes
    return matrix_bytes(weight, encoding.dtype) + int(encoding.delta_ratio * weight.size) * _OUTLIER_BYTES


def _scratch_bytes(shard: Shard, step: StepSize) -> int:
    prompt_rows = gpu_memory.STEP_TOKENS if shard.device.is_gpu else MAX_PREFILL_TOKENS
    rows = step.source_rows + (prompt_rows + step.users if step.users else 0)
    if shard.device.is_gpu:
        return gpu_memory.scratch_bytes(shard.graph, shard.encodings, rows, step.users + MAX_EXTRA_OUTPUTS)
    return 4 * (rows * step.row_floats + step.logits)
