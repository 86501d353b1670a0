"""Adds images to prompts. Each has pixels of its own, so that no server can answer from a cache."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from tokenmill.bench.workload.files import FilePrompts
from tokenmill.bench.workload.prompt import Prompt
from tokenmill.bench.workload.synthetic import SyntheticPrompts

_FIELDS = (16, 12)  # An image is a grid of so many colours, which is quick to make while other streams are timed.


def random_jpeg(size: tuple[int, int], random: Random) -> str:
    """Gives the file in base64."""
    from PIL import Image

    colours = Image.frombytes("RGB", _FIELDS, random.randbytes(3 * _FIELDS[0] * _FIELDS[1]))
    file = io.BytesIO()
    colours.resize(size, Image.Resampling.NEAREST).save(file, "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()


class PromptsWithImages:
    """A conversation has its images in its first turn."""

    def __init__(self, source: FilePrompts | SyntheticPrompts, count: int, size: tuple[int, int], seed: int) -> None:
        self._source, self._count, self._size = source, count, size
        self._random = Random(f"{seed} images")

    def next(self) -> Prompt:
        return self._with_images(self._source.next())

    def next_script(self) -> Iterator[Prompt]:
        script = self._source.next_script()
        yield self._with_images(next(script))
        yield from script

    def _with_images(self, prompt: Prompt) -> Prompt:
        """Only the server knows how many tokens an image makes."""
        images = tuple(random_jpeg(self._size, self._random) for _ in range(self._count))
        return replace(prompt, images=images, input_tokens=None, repeated=False)
