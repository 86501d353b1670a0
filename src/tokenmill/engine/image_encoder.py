"""Runs the vision tower between a model's steps, a piece at a time, and holds the features that prompts need next."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tokenmill.images.recent import Key, RecentImages
from tokenmill.model.vision import ImageEncoding, Pixels
from tokenmill.ops.batch import NO_IMAGES, ImageInputs
from tokenmill.runner.image_inputs import Features, image_inputs
from tokenmill.runner.vision import LazyTower, feature_cache_bytes
from tokenmill.scheduler import Sequence, Step
from tokenmill.types.timeline import now


class EncodingError(Exception):
    """The tower failed on an image of this sequence, which is no reason for the engine to stop."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence


@dataclass(slots=True)
class _Images:
    """Holds one sequence's images by their keys. The pixels stay, since a preemption may need them encoded again."""

    pixels: Mapping[bytes, Pixels]
    features: dict[bytes, Features] = field(default_factory=dict)
    waiting_since: float | None = None


class ImageEncoder:
    """It encodes one image at a time, which bounds its memory, and only images that the prefix cache does not cover.

    A cached prefix ends at a block's border, and so mostly inside an image. That is why recent features are kept.
    """

    def __init__(self, tower: LazyTower, max_image_tokens: int | None) -> None:
        self._tower, self._max_image_tokens = tower, max_image_tokens
        self._sequences: dict[Sequence, _Images] = {}
        self._recent: RecentImages[Features] | None = None  # Its size is known once the tower is.
        self._current: tuple[Key, ImageEncoding] | None = None

    @property
    def has_images(self) -> bool:
        return bool(self._sequences)

    @property
    def weight_bytes(self) -> int:
        return tower.weight_bytes if (tower := self._tower.loaded) else 0

    @property
    def scratch_bytes(self) -> int:
        tower, recent = self._tower.loaded, self._recent
        return (tower.scratch_bytes if tower else 0) + (recent.used_bytes if recent else 0)

    def add(self, sequence: Sequence, pixels: Mapping[bytes, Pixels]) -> None:
        """The tower has been loaded, on the thread that prepared the pixels."""
        self._recent = self._recent or RecentImages(feature_cache_bytes(self._tower.open(), self._max_image_tokens))
        self._sequences[sequence] = images = _Images(pixels)
        sequence.encoded = images.features

    def remove(self, sequence: Sequence) -> None:
        if images := self._sequences.pop(sequence, None):
            images.features.clear()
            if not self._sequences:
                self._current = None

    def refresh(self, running: Iterable[Sequence]) -> None:
        """Gives each sequence the features that are known, lets go of those that it has passed, and times its wait."""
        time = now()
        for sequence in (each for each in running if each.images):
            assert self._recent is not None
            images, wanted = self._sequences[sequence], {image.key for image in sequence.next_images}
            for key in images.features.keys() - wanted:
                del images.features[key]
            for key in wanted - images.features.keys():
                if (features := self._recent.get((sequence.caller.cache_salt, key))) is not None:
                    images.features[key] = features
            timeline = sequence.progress.timeline
            if images.waiting_since is not None and not timeline.tokens:
                timeline.image_encoding_s += time - images.waiting_since
            images.waiting_since = time if sequence.awaits_images else None

    def encode(self, waiting: list[Sequence], allowed_s: float) -> None:
        """Works on one image of these sequences, which are in the order of their turns, for at least one piece."""
        sequence, key = self._choose(waiting)
        images, started = self._sequences[sequence], now()
        try:
            if self._current is None or self._current[0] != key:
                self._current = None  # The buffers of an abandoned image go before the next are made.
                self._current = key, self._tower.load().encode(images.pixels[key[1]])
            _advance(encoding := self._current[1], started + allowed_s)
        except Exception as error:
            self._current = None
            raise EncodingError(sequence) from error
        sequence.progress.engine_s += now() - started
        if encoding.is_done:
            assert self._recent is not None
            self._current, images.features[key[1]] = None, encoding.features
            self._recent.put(key, encoding.features, encoding.features.nbytes)

    def inputs(self, step: Step) -> ImageInputs:
        if not any(chunk.sequence.images for chunk in step.chunks):
            return NO_IMAGES
        features = [self._sequences[c.sequence].features if c.sequence.images else {} for c in step.chunks]
        return image_inputs(step.chunks, features)

    def _choose(self, waiting: list[Sequence]) -> tuple[Sequence, Key]:
        """An image that is half done is finished first, unless its request has gone or has to stand back."""
        missing = [
            (sequence, (sequence.caller.cache_salt, image.key))
            for sequence in waiting
            for image in sequence.next_images
            if image.key not in sequence.encoded
        ]
        return next((each for each in missing if self._current and each[1] == self._current[0]), missing[0])


def _advance(encoding: ImageEncoding, deadline: float) -> None:
    """Stops before a piece that would pass the deadline, if it were as long as the longest so far."""
    time, longest_s = now(), 0.0
    while not encoding.is_done:
        encoding.step()
        longest_s, time = max(longest_s, now() - time), now()
        if time + longest_s > deadline:
            break
