"""Checks an image's file by its header, and decodes it within a budget of memory that the whole process shares."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.images.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, check_bytes, refusal
from tokenmill.types.image import ImageFile

if TYPE_CHECKING:
    from PIL import Image

# Pillow keeps 4 bytes for a pixel. WebP needs the most copies at once, which is four.
_BYTES_PER_PIXEL = 16
DECODING_BYTES = MAX_IMAGE_PIXELS * _BYTES_PER_PIXEL


class MemoryBudget:
    """Threads get their share in the order of asking, so that small images cannot starve a large one."""

    def __init__(self, num_bytes: int) -> None:
        self._free = num_bytes
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def taken(self, num_bytes: int) -> Iterator[None]:
        with self._changed:
            self._waiting.append(place := object())
            try:
                self._changed.wait_for(lambda: self._waiting[0] is place and self._free >= num_bytes)
                self._free -= num_bytes
            finally:
                self._waiting.remove(place)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += num_bytes
                self._changed.notify_all()


_BUDGET = MemoryBudget(DECODING_BYTES)
_ONE_HEADER = threading.Lock()  # Opening an animation fills a canvas, which is outside the budget.


def read_header(data: bytes, name: str) -> ImageFile:
    """Refuses a file that is of another kind, past a limit or damaged in its header. It decodes no pixel."""
    from tokenmill.images.codecs import OpenImage

    check_bytes(len(data), name)
    with _ONE_HEADER:
        width, height = OpenImage(data, name).size
    return ImageFile(data, name, width, height, hashlib.sha256(data).digest())


def read_path(path: os.PathLike[str]) -> ImageFile:
    """Serves commands and programs. Nothing that a request names may come here."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise refusal(os.fspath(path), f"cannot be read: {error.strerror}.") from None
    return read_header(data, os.fspath(path))


@contextmanager
def decoded(image: ImageFile) -> Iterator["Image.Image"]:
    """Waits for memory, and gives the upright image in 8-bit RGB. The pixels are freed when the block ends."""
    from tokenmill.images.codecs import OpenImage

    with _BUDGET.taken(image.width * image.height * _BYTES_PER_PIXEL):
        pixels = OpenImage(image.data, image.name).decode()
        try:
            yield pixels
        finally:
            pixels.close()
