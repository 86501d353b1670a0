"""A model's vision tower: what it will cost, and loading it when the first image comes."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.backends.cpu import memory as cpu_memory
from tokenmill.backends.cuda import memory as gpu_memory
from tokenmill.config.devices import HOST, Device
from tokenmill.errors import EngineError, ModelError
from tokenmill.model.vision import LoadedTower, Tower
from tokenmill.ops.backend import Backend
from tokenmill.types.timeline import now

if TYPE_CHECKING:
    from tokenmill.runner.blueprint import Blueprint

_log = logging.getLogger("tokenmill.engine")

PIXEL_CACHE_BYTES = 64 << 20  # This keeps the latest resized images, since a chat sends its images with every turn.
_LEAST_FEATURE_CACHE_BYTES = 32 << 20
_CACHED_IMAGES = 2  # The features of this many of the largest images are kept, at least.


@dataclass(frozen=True, kw_only=True)
class TowerFootprint:
    memory: Device
    weight_bytes: int
    scratch_bytes: int  # This is for encoding the largest image.
    cache_bytes: int  # The latest images' pixels and features take this much, always of the host's memory.


def tower_footprint(tower: Tower, device: Device, max_image_tokens: int | None) -> TowerFootprint:
    matrix_bytes = gpu_memory.matrix_bytes if device.is_gpu else cpu_memory.matrix_bytes
    encodings = tower.encodings
    sizes = (matrix_bytes(w, encodings[w].dtype) if w in encodings else 4 * w.size for w in tower.weights())
    return TowerFootprint(
        memory=device if device.is_gpu else HOST,
        weight_bytes=sum(sizes),
        scratch_bytes=tower.scratch_bytes(max_image_tokens),
        cache_bytes=PIXEL_CACHE_BYTES + feature_cache_bytes(tower, max_image_tokens),
    )


def feature_cache_bytes(tower: Tower, max_image_tokens: int | None) -> int:
    largest = 4 * tower.feature_width * tower.most_tokens(max_image_tokens)
    return max(_LEAST_FEATURE_CACHE_BYTES, _CACHED_IMAGES * largest)


class LazyTower:
    """Any thread may use it. If opening or loading fails, only that request does, and the next one tries again."""

    def __init__(self, blueprint: "Blueprint", backend: Callable[[], Backend]) -> None:
        self._blueprint, self._backend = blueprint, backend
        self._lock = threading.RLock()
        self._tower: Tower | None = None
        self.loaded: LoadedTower | None = None

    def open(self) -> Tower:
        """Reads no weights, but may have to download them."""
        if self._tower is None:
            with self._lock:
                try:
                    self._tower = self._tower or self._blueprint.open_tower(download=True)
                except ModelError as error:
                    raise self._failure(error) from error
        return self._tower

    def load(self) -> LoadedTower:
        with self._lock:
            if self.loaded is None:
                started = now()
                try:
                    self.loaded = self.open().load(self._backend(), self._blueprint.settings.max_image_tokens)
                except (ModelError, MemoryError, OSError) as error:
                    raise self._failure(error) from error
                _log.info("Loaded the vision tower of %s in %.1f s.", self._blueprint.name, now() - started)
            return self.loaded

    def _failure(self, error: Exception) -> EngineError:
        message = f"The vision tower of {self._blueprint.name} could not be loaded. {str(error) or 'Memory is short.'}"
        _log.warning("%s", message)
        return EngineError(message)
