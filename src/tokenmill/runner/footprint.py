"""The memory that one shard of a model takes."""

from dataclasses import dataclass, replace

from tokenmill.backends.cpu import memory as cpu_memory
from tokenmill.backends.cuda import memory as gpu_memory
from tokenmill.config.devices import HOST, Device
from tokenmill.ops.batch import MAX_EXTRA_OUTPUTS
from tokenmill.ops.weights import Weight
from tokenmill.parallel.shards import Shard
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS

_OUTLIER_BYTES = 4  # An outlier is stored as its column and an F16 value.


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """Describes a model's largest step, besides its prompt tokens."""

    users: int  # It is 0 if the model does not decode.
    source_rows: int  # An encoder's input is never cut, so a step must hold all its rows.
    row_floats: int  # Each row takes this many floats in the buffers between ops.
    logits: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    memory: Device  # This is a GPU, or HOST for all that runs on the CPU.
    weight_bytes: int
    scratch_bytes: int  # This is an upper estimate.
    block_bytes: tuple[int, ...]  # A block of each cache group takes this much.
    host_block_bytes: tuple[int, ...]  # This much of it lies in the host's memory.


def footprint(shard: Shard, step: StepSize) -> Footprint:
    groups, is_gpu = shard.graph.cache_groups, shard.device.is_gpu
    block_bytes = gpu_memory.block_bytes if is_gpu else cpu_memory.block_bytes
    on_host = [replace(group, layers=(*shard.host_cache_layers.intersection(group.layers),)) for group in groups]
    return Footprint(
        memory=shard.device if is_gpu else HOST,
        weight_bytes=sum(weight_bytes(shard, weight) for weight in shard.graph.weights()),
        scratch_bytes=_scratch_bytes(shard, step),
        block_bytes=tuple(block_bytes(group, shard.kv_cache) for group in groups),
        host_block_bytes=tuple(block_bytes(group, shard.kv_cache) for group in (on_host if is_gpu else groups)),
    )


def prompt_rows(device: Device) -> int:
    """Gives the most prompt tokens that a step has on this device."""
    return gpu_memory.STEP_TOKENS if device.is_gpu else MAX_PREFILL_TOKENS


def weight_bytes(shard: Shard, weight: Weight) -> int:
    encoding = shard.encodings.get(weight)
    if encoding is None:
        return 4 * weight.size
    matrix_bytes = gpu_memory.matrix_bytes if shard.device.is_gpu else cpu_memory.matrix_bytes
    return matrix_bytes(weight, encoding.dtype) + int(encoding.delta_ratio * weight.size) * _OUTLIER_BYTES


def _scratch_bytes(shard: Shard, step: StepSize) -> int:
    rows = step.source_rows + (prompt_rows(shard.device) + step.users if step.users else 0)
    if shard.device.is_gpu:
        return gpu_memory.scratch_bytes(shard.graph, shard.encodings, rows, step.users + MAX_EXTRA_OUTPUTS)
    return 4 * (rows * step.row_floats + step.logits)
