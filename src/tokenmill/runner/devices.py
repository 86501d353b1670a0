"""Which devices a setting means on this machine, and how much memory they have."""

import logging
from functools import cache
from pathlib import Path

from tokenmill.config.devices import HOST, Device, DeviceGroups, parse_devices
from tokenmill.config.gpus import Gpu, find_gpus
from tokenmill.config.machine import available_memory
from tokenmill.errors import SettingsError

_log = logging.getLogger("tokenmill.engine")

_NVIDIA_DEVICE = Path("/dev/nvidiactl")


def choose_devices(text: str) -> DeviceGroups:
    """`auto` is the first GPU, or else the CPU. Named GPUs need not exist: a plan may be for another machine."""
    if groups := parse_devices(text):
        return groups
    try:
        if not (gpu := find_gpus()[0]).is_interpreted:
            return ((Device("cuda", gpu.index),),)
    except SettingsError as error:
        if _NVIDIA_DEVICE.exists():
            _warn_once(f"This machine has an NVIDIA GPU, but the CPU will be used. {error}")
    return ((HOST,),)


def gpus_among(groups: DeviceGroups) -> list[Gpu]:
    """Lists each GPU of the groups once. Raises a SettingsError if one cannot be used."""
    return [_find_gpu(device) for device in dict.fromkeys(sum(groups, ())) if device.is_gpu]


def available_bytes(memory: Device, gpu_cap: int | None = None) -> int:
    if not memory.is_gpu:
        return available_memory()
    free = _find_gpu(memory).free_bytes
    return min(free, gpu_cap or free)


def _find_gpu(device: Device) -> Gpu:
    gpus = {gpu.index: gpu for gpu in find_gpus()}
    if device.index not in gpus:
        usable = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus.values())
        raise SettingsError(
            f"There is no usable GPU {device.index}. This machine has {usable}; name that in --devices, or cpu."
        )
    return gpus[device.index]


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
