"""The rules that say what size an image is scaled to, how it is cut up, and which text stands for it in a prompt.

Their arithmetic rounds where the publishers' image processors do, since one pixel more can mean other tokens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenmill.spec.schema import ModelConfig

if TYPE_CHECKING:
    from PIL.Image import Image

# Qwen's own rule gives a phone's photo 12,000 tokens, and a tower's time grows with the square of that number.
DEFAULT_MAX_TOKENS = 2048

Size = tuple[int, int]  # The width comes first, as in Pillow.
Pixels = list[NDArray[np.uint8]]  # Each view has [height, width, 3].


@dataclass(frozen=True)
class ImageLayout:
    """A view is a tile or the whole image. The tower sees each alone, and each becomes an unbroken run of tokens."""

    text: str  # This replaces the chat template's marker.
    views: tuple[Size, ...]  # These are counted in tokens.
    sizes: tuple[Size, ...]  # The image is scaled to each of these in turn.
    has_axes: bool

    @property
    def num_tokens(self) -> int:
        return sum(columns * rows for columns, rows in self.views)

    @property
    def coordinates(self) -> NDArray[np.int32] | None:
        """Gives each token's frame, row and column, if the decoder turns by those. They add to the first's position."""
        if not self.has_axes:
            return None
        rows, columns = np.divmod(np.arange(self.num_tokens, dtype=np.int32), self.views[0][0])
        return np.stack([np.zeros_like(rows), rows, columns], axis=1)


def lay_out(config: ModelConfig, size: Size, max_tokens: int | None, *, has_axes: bool) -> ImageLayout:
    """No image has fewer tokens than one square or tile, whatever `max_tokens` says."""
    sizes, side = _RULES[config.image_fit](config, size, max_tokens), _token_side(config)
    width, height = sizes[-1]
    view, tiles = (width // side, height // side), []
    if config.image_fit == "tiles":
        view = (config.image_size // side,) * 2
        tiles = _tiles(config, sizes[-1])
    tokens = config.image_token * math.prod(view)
    lines = ("".join(config.tile_text.format(row=y + 1, column=x + 1, tokens=tokens) for x, y in row) for row in tiles)
    text = "".join(f"{line}\n" for line in lines) + "\n" * bool(tiles) + config.image_text.format(tokens=tokens)
    return ImageLayout(text, (view,) * (1 + sum(map(len, tiles))), tuple(sizes), has_axes)


def most_tokens(config: ModelConfig, max_tokens: int | None) -> tuple[int, int]:
    """Gives the most tokens that an image can have, and the most that one of its views can."""
    if config.image_fit.endswith("area"):
        return (_area_tokens(config, max_tokens),) * 2
    square = lay_out(config, (1, 1), max_tokens, has_axes=False)
    view = math.prod(square.views[0])
    every_tile = view * (1 + math.ceil(config.image_longest_edge / config.image_size) ** 2)
    return max(
        square.num_tokens, min(every_tile, max_tokens or DEFAULT_MAX_TOKENS) * (config.image_fit == "tiles")
    ), view


def cut(config: ModelConfig, image: "Image", layout: ImageLayout) -> Pixels:
    from PIL.Image import Resampling

    resampling, side = Resampling[config.image_filter.upper()], config.image_size
    for size in layout.sizes:
        image = image.resize(size, resampling)
    views = [np.asarray(image)]
    if len(layout.views) > 1:
        corners = ((x * side, y * side) for row in _tiles(config, image.size) for x, y in row)
        tiles = [views[0][y : y + side, x : x + side] for x, y in corners]
        views = [*tiles, np.asarray(image.resize((side, side), resampling))]
    width, height = (count * _token_side(config) for count in layout.views[0])
    return [view[:height, :width] for view in views]  # The pixels beyond the last whole patch are never seen.


def _token_side(config: ModelConfig) -> int:
    return config.patch_size * config.merge_size


def _tiles(config: ModelConfig, size: Size) -> list[list[tuple[int, int]]]:
    """Gives each tile's column and row, row by row. An image that fits into one tile has none."""
    columns, rows = (length // config.image_size for length in size)
    return [[(x, y) for x in range(columns)] for y in range(rows)] if columns * rows > 1 else []


def _area_tokens(config: ModelConfig, max_tokens: int | None) -> int:
    own = max(1, config.image_most_pixels // _token_side(config) ** 2)
    if config.image_fit == "fill_area" and max_tokens:  # Gemma 4 is trained for up to 1,120, and defaults to fewer.
        return min(max_tokens, 4 * own)
    return min(own, max_tokens or DEFAULT_MAX_TOKENS)


def _square(config: ModelConfig, size: Size, max_tokens: int | None) -> list[Size]:
    return [(config.image_size, config.image_size)]


def _whole_tiles(config: ModelConfig, size: Size, max_tokens: int | None) -> list[Size]:
    """Scales the longer side to the longest edge, and then stretches both sides to whole tiles."""
    side, edge = config.image_size, config.image_longest_edge
    most_views = (max_tokens or DEFAULT_MAX_TOKENS) // (side // _token_side(config)) ** 2

    def with_longer_side(length: int, size: Size) -> Size:
        ratio = size[0] / size[1]
        return (length, int(length / ratio)) if size[0] >= size[1] else (int(length * ratio), length)

    while True:
        width, height = (max(1, each if each == edge else each + each % 2) for each in with_longer_side(edge, size))
        stretched = with_longer_side(math.ceil(edge / side) * side, (width, height))
        columns, rows = (max(1, math.ceil(each / side)) for each in stretched)
        if edge <= side or columns * rows < most_views:
            return [(width, height), (columns * side, rows * side)]
        edge = (math.ceil(edge / side) - 1) * side


def _within_area(config: ModelConfig, size: Size, max_tokens: int | None) -> list[Size]:
    """Rounds to whole tokens, and scales only if the area then lies outside its range."""
    side, limit = _token_side(config), _area_tokens(config, max_tokens)
    most = config.image_most_pixels if limit == config.image_most_pixels // side**2 else limit * side**2
    least = min(config.image_least_pixels, most)
    columns, rows = (round(each / side) for each in size)
    if columns * rows * side**2 > most:
        columns, rows = (math.floor(each / math.sqrt(math.prod(size) / most) / side) for each in size)
    elif columns * rows * side**2 < least:
        columns, rows = (math.ceil(each * math.sqrt(least / math.prod(size)) / side) for each in size)
    return [_bounded(columns, rows, limit, side)]


def _fill_area(config: ModelConfig, size: Size, max_tokens: int | None) -> list[Size]:
    """Scales up or down to as many whole tokens as are allowed."""
    side, limit = _token_side(config), _area_tokens(config, max_tokens)
    factor = math.sqrt(limit * side**2 / math.prod(size))
    columns, rows = (math.floor(factor * each / side) for each in size)
    if not (columns and rows):
        columns, rows = size[0] // size[1], size[1] // size[0]
    return [_bounded(columns, rows, limit, side)]


def _bounded(columns: int, rows: int, limit: int, side: int) -> Size:
    """A thin strip needs one token across, so its length gives way."""
    shorter = max(1, min(columns, rows, math.isqrt(limit)))
    longer = max(1, min(max(columns, rows), limit // shorter))
    return (longer * side, shorter * side) if columns >= rows else (shorter * side, longer * side)


_RULES: dict[str, Callable[[ModelConfig, Size, int | None], list[Size]]] = {
    "square": _square,
    "tiles": _whole_tiles,
    "within_area": _within_area,
    "fill_area": _fill_area,
}
