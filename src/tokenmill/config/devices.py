"""Parses the value of `--devices` and of Inferflow's `devices` key."""

import re
from dataclasses import dataclass
from typing import Literal

from tokenmill.errors import SettingsError

MAX_DEVICES = 64

_DEVICE = re.compile(r"(?:(cpu|cuda):)?([0-9]{1,4})")


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda", "reference"]
    index: int | None = None  # None means the processor as a whole, instead of one worker's part of it.

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"


# The groups take consecutive layers, and the ranks of one group divide each tensor among them.
DeviceGroups = tuple[tuple[Device, ...], ...]

HOST = Device("cpu")
REFERENCE = Device("reference")

_NAMED_GROUPS: dict[str, DeviceGroups] = {"auto": (), "cpu": ((HOST,),), "reference": ((REFERENCE,),)}


def parse_devices(text: str) -> DeviceGroups:
    """Parses `--devices`, or raises SettingsError. `auto` gives no groups, since the machine then decides."""
    try:
        return read_groups(text)
    except ValueError as error:
        raise SettingsError(f"--devices {error}") from None


def read_groups(text: str) -> DeviceGroups:
    """Parses a list of devices. Its ValueError has a message that is meant to follow the setting's name."""
    shown, text = f"{text!r:.80}", text.strip().lower()
    if text in _NAMED_GROUPS:
        return _NAMED_GROUPS[text]
    written = [re.split("[&|]", group) for group in re.split("[;,]", text) if group.strip()]
    if not written or not all(_DEVICE.fullmatch(member.strip()) for group in written for member in group):
        raise ValueError(
            "must be auto, cpu, reference, or GPU numbers such as 0, 0;1 (by layer), 0&1 (by tensor) or 0&1;2&3, "
            f"with cpu:0 and cpu:1 for CPU workers, not {shown}."
        )
    groups = tuple(tuple(map(_device, group)) for group in written)
    devices = [device for group in groups for device in group]
    if len(devices) > MAX_DEVICES:
        raise ValueError(f"may name at most {MAX_DEVICES} devices, not {len(devices)}.")
    if len({len(group) for group in groups}) > 1:
        raise ValueError(f"groups must be of equal size, as in 0&1;2&3, unlike those of {shown}.")
    if len({device.kind for device in devices}) > 1:
        raise ValueError(f"cannot mix GPUs and CPU workers, as {shown} does. --cpu-layers keeps layers on the CPU.")
    if not devices[0].is_gpu and len(set(devices)) < len(devices):
        raise ValueError(f"must give each CPU worker its own number, as in cpu:0&cpu:1, unlike {shown}.")
    return groups


def format_groups(groups: DeviceGroups) -> str:
    return ";".join("&".join(map(str, group)) for group in groups)


def _device(text: str) -> Device:
    kind, _, index = text.strip().rpartition(":")
    return Device("cpu" if kind == "cpu" else "cuda", int(index))
