"""Runs a tower's segments over an image, one bounded piece at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenmill.model.vision.layout import Pixels
from tokenmill.model.vision.segments import Floats, Segment
from tokenmill.model.vision.tensors import read_values
from tokenmill.ops.backend import Backend, CompilingRunner
from tokenmill.ops.batch import EncoderBatch, ImageInputs
from tokenmill.ops.cache import PoolSizes, blocks_for
from tokenmill.quant import dequantize

if TYPE_CHECKING:
    from tokenmill.model.vision.tower import Tower

Piece = Callable[[], None]


class ImageEncoding:
    """One image on its way through a tower. How the steps are spread over time has no effect on the features."""

    def __init__(self, features: Floats, pieces: Iterator[Piece], num_pieces: int) -> None:
        self.features = features  # It is [tokens, the tower's feature_width], and complete once `is_done`.
        self._pieces, self._total, self._left = pieces, num_pieces, num_pieces

    @property
    def is_done(self) -> bool:
        return not self._left

    @property
    def progress(self) -> float:
        return 1 - self._left / self._total

    def step(self) -> None:
        next(self._pieces)()
        self._left -= 1
        if self.is_done:
            self._pieces = iter(())  # This frees the pixels and the hidden state.


class LoadedTower:
    def __init__(self, tower: "Tower", backend: Backend, most_patches: int) -> None:
        self._tower, self._config, self._segments = tower, tower.config, tower.segments
        self._runners = {}
        for segment in self._segments.all():
            encodings = {
                weight: tower.encodings[weight] for weight in segment.graph.weights() if len(weight.shape) == 2
            }
            blocks = (blocks_for(most_patches),) if segment.graph.cache_groups else ()
            pools = PoolSizes(dtype=tower.key_dtype, tokens=0, blocks=blocks, swap_blocks=(0,) * len(blocks))
            self._runners[segment] = runner = backend.load(segment.graph, encodings, pools)
            if isinstance(runner, CompilingRunner):
                runner.warm_up(1)
        self._standard = [read_values(weight.stored) for weight in tower.standardization]
        self._grid = read_values(tower.positions.stored) if self._config.patch_positions == "grid" else None
        # A patch's values are the three colours of one pixel after another, and each has its factor and offset.
        mean, deviation = (
            np.tile(each, self._config.patch_size**2)
            for each in (self._config.image_mean, self._config.image_deviation)
        )
        self._factor, self._offset = (1 / 255 / deviation).astype(np.float32), (mean / deviation).astype(np.float32)

    @property
    def weight_bytes(self) -> int:
        table_bytes = 0 if self._grid is None else self._grid.nbytes
        return table_bytes + sum(runner.weight_bytes for runner in self._runners.values())

    @property
    def scratch_bytes(self) -> int:
        sizes = [runner.scratch_bytes for runner in self._runners.values()]
        return max(sizes) if self._tower.shares_buffers else sum(sizes)

    def encode(self, pixels: Pixels) -> ImageEncoding:
        """Nothing is computed until the result is stepped."""
        side = self._config.patch_size * self._config.merge_size
        counts = [view.shape[0] * view.shape[1] // side**2 for view in pixels]
        features = np.empty((sum(counts), self._tower.feature_width), np.float32)
        views = [*zip(pixels, np.split(features, np.cumsum(counts)[:-1]), strict=True)]
        # All views have one size. Counting a view's pieces neither runs them nor touches their memory.
        num_pieces = len(views) * sum(1 for _ in self._pieces(*views[0]))
        return ImageEncoding(features, (piece for view in views for piece in self._pieces(*view)), num_pieces)

    def _pieces(self, view: NDArray[np.uint8], features: Floats) -> Iterator[Piece]:
        config, segments, step = self._config, self._segments, self._tower.piece_rows
        places = _places(view.shape[0] // config.patch_size, view.shape[1] // config.patch_size, config.merge_size)
        widths = [
            config.width,
            *(heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)),
        ]
        state = x, query, *_ = [np.empty((len(places), width), np.float32) for width in widths]
        slices = [slice(start, start + step) for start in range(0, len(places), step)]
        outputs = iter(np.split(features, 1 + len(segments.deepstack), axis=1))
        projected = next(outputs)

        for rows in slices:
            yield partial(self._embed, view, places[rows], [each[rows] for each in state])
        for layer, segment in enumerate(segments.between[1:]):
            for heads in zip(*(np.split(each, segments.attention_parts, axis=1) for each in state[1:]), strict=True):
                yield partial(self._run, segments.attention, heads, heads[:1], places)  # The result replaces the query.
            results = [x] if segment is segments.between[-1] else state
            for rows in slices:
                yield partial(self._run, segment, [x[rows], query[rows]], [each[rows] for each in results])
            if layer in segments.deepstack:
                yield from self._projections(segments.deepstack[layer], x, next(outputs))
        if segments.output_norm:
            for rows in slices:
                yield partial(self._run, segments.output_norm, [x[rows]], [x[rows]])
        yield from self._projections(segments.projector, x, projected)

    def _projections(self, segment: Segment, x: Floats, features: Floats) -> Iterator[Piece]:
        squares = x.reshape(len(features), -1, x.shape[1])
        step = max(1, self._tower.piece_rows // 4)  # A merged row is wider than a patch's, and so costs more.
        for start in range(0, len(features), step):
            yield partial(self._project, segment, squares[start : start + step], features[start : start + step])

    def _project(self, segment: Segment, squares: Floats, features: Floats) -> None:
        merged = squares.mean(axis=1) if self._config.merge == "average" else squares.reshape(len(squares), -1)
        merged = merged * np.float32(self._config.merge_scale)
        if self._standard:
            merged = (merged - self._standard[0]) * self._standard[1]
        self._run(segment, [merged], [features])

    def _embed(self, view: NDArray[np.uint8], places: NDArray[np.int32], state: Sequence[Floats]) -> None:
        size, (_, rows, columns) = self._config.patch_size, places.T
        grid = view.reshape(view.shape[0] // size, size, view.shape[1] // size, size, 3)
        patches = grid[rows, :, columns].reshape(len(places), -1) * self._factor - self._offset
        if self._grid is None:
            positions = self._along_axis(0, columns) + self._along_axis(1, rows)
        else:
            positions = _stretched(self._grid, (rows, grid.shape[0]), (columns, grid.shape[2]))
        self._run(self._segments.between[0], [patches, positions], state)

    def _along_axis(self, axis: int, indices: NDArray[np.int32]) -> Floats:
        """The tables are far longer than an image needs, so they stay in their file."""
        table = self._tower.positions.stored
        indices = indices.clip(max=table.shape[1] - 1) + axis * table.shape[1]
        first = int(indices.min())
        rows = dequantize(table.read_rows(first, int(indices.max()) + 1), table.dtype)
        return np.asarray(rows[indices - first])

    def _run(
        self,
        segment: Segment,
        sources: Sequence[Floats],
        targets: Sequence[Floats],
        places: NDArray[np.int32] | None = None,
    ) -> None:
        """Only attention takes the patches' `places`."""
        rows = len(sources[0])
        batch = EncoderBatch(np.zeros(rows, np.int32), np.array([rows], np.int32))
        if places is not None:
            batch.block_table = np.arange(blocks_for(rows), dtype=np.int32)
            batch.images = ImageInputs(coordinates=places, lookahead=np.arange(rows - 1, -1, -1, dtype=np.int32))
        segment.sources, segment.targets = sources, targets
        try:
            self._runners[segment].encode(batch)
        finally:
            segment.sources = segment.targets = ()


def _places(rows: int, columns: int, merge_size: int) -> NDArray[np.int32]:
    """Gives each patch's frame, row and column. The patches that merge into one token follow each other."""
    order = np.arange(rows * columns, dtype=np.int32).reshape(-1, merge_size, columns // merge_size, merge_size)
    row, column = np.divmod(order.swapaxes(1, 2).ravel(), columns)
    return np.stack([np.zeros_like(row), row, column], axis=1)


def _stretched(table: Floats, *axes: tuple[NDArray[np.int32], int]) -> Floats:
    """Interpolates a square table whose corners lie on the image's. An axis is the patches' indices and a length."""
    side, taps = math.isqrt(len(table)), []
    for indices, length in axes:
        places = indices * (side - 1) / max(length - 1, 1)
        below, share = places.astype(int), (places % 1).astype(np.float32)[:, None]
        taps.append([(below, 1 - share), *([(np.minimum(below + 1, side - 1), share)] if share.any() else [])])
    return np.asarray(sum(table[y * side + x] * (tall * wide) for y, tall in taps[0] for x, wide in taps[1]))
