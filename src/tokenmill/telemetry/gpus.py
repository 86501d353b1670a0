"""Reads the memory use and utilisation of NVIDIA cards through NVML, which needs no CUDA context."""

import logging
from collections.abc import Sequence
from typing import Any

from tokenmill.types.observation import GpuReading

_logger = logging.getLogger(__name__)


class GpuMeter:
    """Reads the cards of one model. Serving does not depend on the readings, so a failure only logs one warning."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self._uuids = tuple(dict.fromkeys(uuids))  # Several workers may share a card.
        self._nvml: Any = None
        self._has_warned = False

    def read(self) -> tuple[GpuReading, ...]:
        try:
            return tuple(self._read_card(uuid) for uuid in self._uuids)
        except Exception as error:  # NVML's own error class cannot be named here, because its import may fail.
            if not self._has_warned:
                _logger.warning("Cannot read the GPU's memory and utilisation: %s", error)
            self._has_warned = True
            return ()

    def _read_card(self, uuid: str) -> GpuReading:
        nvml = self._nvml = self._nvml or _start_nvml()
        card = nvml.nvmlDeviceGetHandleByUUID(uuid)
        memory = nvml.nvmlDeviceGetMemoryInfo(card)
        try:
            utilization = float(nvml.nvmlDeviceGetUtilizationRates(card).gpu)
        except nvml.NVMLError_NotSupported:
            utilization = None
        return GpuReading(
            uuid=uuid,
            name=nvml.nvmlDeviceGetName(card),
            used_bytes=memory.used,
            total_bytes=memory.total,
            utilization_percent=utilization,
        )


def _start_nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml
