"""Tells the user where quantised weights take more memory than in their file, or change their type."""

from collections.abc import Iterable, Mapping

from tokenmill.backends.cpu import memory as cpu_memory
from tokenmill.backends.cuda import memory as gpu_memory
from tokenmill.config.devices import Device
from tokenmill.ops.weights import Encoding, Weight
from tokenmill.quant import file_bits

_TOLERATED_GROWTH = 1.15
# No type pads a matrix of this shape, so its size shows what the type itself costs.
_SAMPLE = Weight("sample", None, (32, 256))


def describe_conversions(placed: Iterable[tuple[Device, Mapping[Weight, Encoding]]]) -> list[str]:
    """Takes the encodings on each device, and gives a sentence for each stored type that is not held as it is."""
    held = {
        (encoding.stored_type, encoding.dtype, device.is_gpu)
        for device, encodings in placed
        for encoding in encodings.values()
        if encoding.stored_type
    }
    sentences = []
    for stored, dtype, on_gpu in sorted(held):
        matrix_bytes = gpu_memory.matrix_bytes if on_gpu else cpu_memory.matrix_bytes
        before, after = file_bits(stored), 8 * matrix_bytes(_SAMPLE, dtype) / _SAMPLE.size
        is_widened = after > _TOLERATED_GROWTH * before
        if is_widened or dtype != stored:
            sentences.append(
                f"{stored} weights are {'widened' if is_widened else 'converted'}"
                f"{'' if dtype == stored else f' to {dtype}'} on the {'GPU' if on_gpu else 'CPU'}, "
                f"where each takes {after:.2f} bits against {before:.2f} in the file."
            )
    return sentences
