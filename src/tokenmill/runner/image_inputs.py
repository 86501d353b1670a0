"""Works out what the images of a step's sequences add to its batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.batch import NO_IMAGES, ImageInputs
from tokenmill.scheduler import Chunk
from tokenmill.types.request import PromptImage

Features = NDArray[np.float32]  # It has a row for each token of an image.


def image_inputs(chunks: Sequence[Chunk], features: Sequence[Mapping[bytes, Features]]) -> ImageInputs:
    """For each chunk, `features` holds those of the images that it reaches, by their keys."""
    sizes = [chunk.num_tokens + len(chunk.draft) for chunk in chunks]
    rows, pieces, lookahead = [], [], np.zeros(sum(sizes), np.int32)
    first_row = 0
    for chunk, size, at_hand in zip(chunks, sizes, features, strict=True):
        first = chunk.sequence.computed
        for image in (each for each in chunk.sequence.images if first < each.stop):
            for positions, own_rows in _overlaps(image, first, first + size):
                rows.append(np.arange(positions.start, positions.stop, dtype=np.int32) + (first_row - first))
                pieces.append(at_hand[image.key][own_rows])
                if image.looks_ahead:
                    lookahead[rows[-1]] = np.arange(len(positions))[::-1]
        first_row += size
    inputs = ImageInputs(np.concatenate(rows), np.concatenate(pieces)) if rows else NO_IMAGES
    if lookahead.any():
        inputs = replace(inputs, lookahead=lookahead)
    if any(image.coordinates is not None for chunk in chunks for image in chunk.sequence.images):
        each_chunks = [_coordinates(chunk, size) for chunk, size in zip(chunks, sizes, strict=True)]
        inputs = replace(inputs, coordinates=np.concatenate(each_chunks))
    return inputs


def _overlaps(image: PromptImage, first: int, end: int) -> list[tuple[range, slice]]:
    """Gives the positions of each run that lie in a chunk, and the rows of the image's features that belong there."""
    found, row = [], 0
    for run in image.runs:
        if positions := range(max(run.start, first), min(run.stop, end)):
            start = row + positions.start - run.start
            found.append((positions, slice(start, start + len(positions))))
        row += len(run)
    return found


def _coordinates(chunk: Chunk, size: int) -> NDArray[np.int32]:
    """An image takes only as many coordinates as its longer side has tokens, so all later tokens are shifted back."""
    first, shift = chunk.sequence.computed, 0
    coordinates = np.repeat(np.arange(first, first + size, dtype=np.int32)[:, None], 3, axis=1)
    for image in chunk.sequence.images:
        if image.coordinates is None or image.start >= first + size:
            continue
        for positions, own_rows in _overlaps(image, first, first + size):
            origin = image.start - shift
            coordinates[positions.start - first : positions.stop - first] = origin + image.coordinates[own_rows]
        saved = image.num_tokens - image.extent
        coordinates[max(0, image.stop - first) :] -= saved
        shift += saved
    return coordinates
