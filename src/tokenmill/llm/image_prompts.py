"""Turns messages with images into a prompt, and its images into the pixels that the vision tower takes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenmill.errors import EngineError
from tokenmill.images.files import decoded
from tokenmill.images.recent import RecentImages
from tokenmill.model.vision import ImageLayout, Pixels
from tokenmill.runner.fingerprint import digest
from tokenmill.runner.vision import PIXEL_CACHE_BYTES, LazyTower
from tokenmill.text import Tokenizer
from tokenmill.text.image_marks import ImageMarks, ImageTemplate
from tokenmill.types.image import ImageFile
from tokenmill.types.request import Prompt, PromptImage


class ImagePrompts:
    """A model that takes images has one. It runs on the requests' own threads, never on the engine's."""

    def __init__(self, tower: LazyTower, tokenizer: Tokenizer, max_image_tokens: int | None) -> None:
        self.tower, self._tokenizer, self._max_image_tokens = tower, tokenizer, max_image_tokens
        self._recent = RecentImages[Pixels](PIXEL_CACHE_BYTES)

    def prompt(
        self, messages: Sequence[Mapping[str, Any]], marks: ImageMarks, variables: Mapping[str, Any], continues: bool
    ) -> Prompt:
        """It needs only the images' sizes, so a prompt that is too long is refused before any is decoded."""
        parts, placed = [""], []
        for index, part in enumerate(self._template.render(messages, marks, variables, continues=continues)):
            if isinstance(part, ImageFile):
                placed.append((part, layout := self._layout(part)))
                # The whole is encoded in one piece, because line breaks around an image merge with their neighbours.
                first, *rest = self._tokenizer.split_controls(layout.text)
                parts[-1] += first
                parts += rest
            elif index % 2:
                parts += [part, ""]
            else:
                parts[-1] += part
        return self._with_images(self._tokenizer.encode_parts(parts), placed)

    def pixels(self, prompt: Prompt, cache_salt: bytes, check_wanted: Callable[[], None]) -> dict[bytes, Pixels]:
        """Decodes and resizes each image, unless that was done recently. Gives them by their keys."""
        found: dict[bytes, Pixels] = {}
        for image in prompt.images:
            check_wanted()
            if (pixels := found.get(image.key) or self._recent.get((cache_salt, image.key))) is None:
                with decoded(image.file) as rgb:
                    pixels = self.tower.open().prepare(rgb, self._layout(image.file))
                self._recent.put((cache_salt, image.key), pixels, sum(view.nbytes for view in pixels))
            found[image.key] = pixels
        return found

    @cached_property
    def _template(self) -> ImageTemplate:
        return ImageTemplate.probe(self._tokenizer, self.tower.open().marker)

    @cached_property
    def _fingerprint(self) -> bytes:
        return digest(self.tower.open().fingerprint, self._max_image_tokens)

    def _layout(self, image: ImageFile) -> ImageLayout:
        return self.tower.open().layout(image.width, image.height, self._max_image_tokens)

    def _with_images(self, ids: list[int], placed: list[tuple[ImageFile, ImageLayout]]) -> Prompt:
        tower = self.tower.open()
        token_id = self._tokenizer.token_id(tower.token)
        positions = [position for position, each in enumerate(ids) if each == token_id]
        is_control = self._tokenizer.split_controls(tower.token)[1::2] == [tower.token]
        if not is_control or len(positions) != sum(layout.num_tokens for _, layout in placed):
            raise EngineError(f"The model's tokenizer does not keep {tower.token} as a control token for images alone.")
        images, taken = [], 0
        for file, layout in placed:
            runs = []
            for columns, rows in layout.views:
                runs.append(range(positions[taken], positions[taken] + columns * rows))
                taken += columns * rows
            key = digest(self._fingerprint, file.digest, layout.views)
            images.append(PromptImage(file, key, tuple(runs), tower.looks_ahead, layout.coordinates))
        if tower.filler_token is not None:
            ids = [tower.filler_token if each == token_id else each for each in ids]
        return Prompt(ids, images=images)
