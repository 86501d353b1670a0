"""A batch as the kernels read it: checked, padded to a bucket if it has one, and in one array for a single copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cuda.kernels.attention import SHORT_TILE, TILE_FIELDS
from tokenmill.backends.cuda.kernels.common import ceil_div
from tokenmill.backends.cuda.kernels.recurrent import CHUNK_FIELDS
from tokenmill.ops.backend import whole_chunks
from tokenmill.ops.batch import Batch, EncoderBatch, ImageInputs
from tokenmill.ops.cache import BLOCK_TOKENS, JOURNAL_TOKENS, NO_BLOCK
from tokenmill.ops.graph import Index

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
SHORT_CHUNK = 17  # a decoding token with the longest draft
_ALIGNMENT = 4  # in words: Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes

Indices = NDArray[np.int32]
_Array = TypeVar("_Array", Indices, Tensor)
_NOTHING = np.empty(0, np.int32)


class GroupSections(NamedTuple, Generic[_Array]):
    """What the attention of one cache group reads. Its places in the block table point into the group's own row."""

    slots: _Array  # as kernels/heads.py has them
    short_tiles: _Array
    tall_tiles: _Array


class Sections(NamedTuple, Generic[_Array]):
    """All int32. Up to the table, their sizes depend on the bucket alone, so a CUDA graph finds each in its place."""

    groups: Mapping[int, GroupSections[_Array]]
    live_tokens: _Array  # [1]: those that are not padding
    live_outputs: _Array
    token: _Array  # these three are an Embed's indices
    position: _Array
    token_type: _Array
    output_rows: _Array
    coordinates: _Array  # These two are as ImageInputs has them. A program that reads one has it in every step.
    lookahead: _Array
    stateful_chunks: _Array  # as kernels/recurrent.py has them
    table: _Array
    image_rows: _Array  # A step that has any goes without a CUDA graph.
    features: _Array  # These are the bits of float32 values.
    sampling_rows: _Array
    adjustments: _Array
    masked_outputs: _Array
    masks: _Array


@dataclass(frozen=True)
class GroupDemands:
    sharing_heads: int  # This many query heads share each KV head. It is 0 for a group that is only written.
    tall_tile: int
    window: int


@dataclass(frozen=True)
class Demands:
    """What a program needs of its inputs."""

    index_ranges: Sequence[tuple[Index, range]]
    groups: Mapping[int, GroupDemands]  # An encoder's attention counts as group 0.
    uses_pool: bool
    uses_sources: bool
    recurrent_group: int | None
    uses_coordinates: bool
    looks_ahead: bool
    feature_columns: int


class Inputs:
    def __init__(
        self, batch: Batch | EncoderBatch, demands: Demands, pool_blocks: Sequence[int], buckets: Sequence[int] = ()
    ) -> None:
        """A wrong index would be a fault that takes the whole GPU down, so it raises ValueError here.

        A step of short chunks is padded to the first of the `buckets` that holds it, unless it has image rows.
        Without padding, `bucket` is 0.
        """
        tokens, outputs = len(batch.token_ids), len(batch.output_rows)
        chunks = batch.chunks if isinstance(batch, Batch) else whole_chunks(batch)
        firsts, counts, starts = chunks.T
        _require(counts.sum() == tokens and (counts > 0).all() and (firsts >= 0).all(), "the chunks miss the tokens")
        _require(_within(batch.output_rows, range(tokens)), "no such output row")
        first_rows = counts.cumsum() - counts
        positions = np.arange(tokens) + np.repeat(firsts - first_rows, counts)
        indices = {"token": batch.token_ids, "position": positions, "token_type": _token_types(batch)}
        _check_indices(indices, demands, carried=isinstance(batch, Batch))
        sources = _sources(batch) if demands.uses_sources else np.zeros_like(chunks[:, :2])
        table = np.atleast_2d(batch.block_table)
        if demands.uses_pool:
            _require(_has_blocks(batch, starts, firsts + counts), "a chunk is outside its block table")
            for group, own in demands.groups.items():
                _require(group < len(table), "the block table lacks a group")
                seen = _entries_seen(table.shape[1], chunks, own.window)
                _require(_within(table[group, seen], range(pool_blocks[group])), "a block is outside the cache")

        image_rows, features = _image_rows(batch.images, tokens, demands.feature_columns)
        is_short = counts <= SHORT_CHUNK
        may_replay = is_short.all() and not len(image_rows)
        self.bucket = next((each for each in buckets if may_replay and each >= max(tokens, outputs)), 0)
        self.blocks = int((starts + -(-(firsts + counts) // BLOCK_TOKENS)).max(initial=0))  # that the slots reach
        rows, groups = self.bucket, {}
        for group, own in demands.groups.items():
            own_starts, sharing = starts + group * table.shape[1], own.sharing_heads
            fields = first_rows, counts, firsts, firsts, own_starts, firsts + counts, *sources.T[::-1]
            sequences, most_tiles = np.stack(fields, axis=1), rows * ceil_div(sharing, SHORT_TILE)
            groups[group] = GroupSections(
                _padded(positions + np.repeat(own_starts * BLOCK_TOKENS, counts), rows, -1),
                _padded(_tiles(sequences[is_short], sharing, SHORT_TILE), most_tiles * TILE_FIELDS),
                _tiles(sequences[~is_short], sharing, own.tall_tile),
            )
        stateful_chunks = _NOTHING
        if (recurrent := demands.recurrent_group) is not None:
            states = _states(batch, recurrent, pool_blocks[recurrent])
            places = first_rows, firsts, firsts + counts, starts + recurrent * table.shape[1]
            stateful_chunks = _padded(np.column_stack([*places, states]).ravel(), rows * CHUNK_FIELDS)
        self._groups = [*groups]
        self._sections = [
            *(section for sections in groups.values() for section in sections),
            np.array([tokens], np.int32),
            np.array([outputs], np.int32),
            _padded(indices["token"], rows),
            _padded(indices["position"], rows),
            _padded(indices["token_type"], rows),
            _padded(batch.output_rows, rows),
            _padded(_coordinates(batch.images, positions), 3 * rows) if demands.uses_coordinates else _NOTHING,
            _padded(_lookahead(batch.images, counts), rows) if demands.looks_ahead else _NOTHING,
            stateful_chunks,
            _padded(table.ravel(), 1),
            image_rows,
            features,
            *_sampling(batch),
        ]
        self._starts = np.cumsum([0, *(ceil_div(len(each), _ALIGNMENT) * _ALIGNMENT for each in self._sections)])
        self.words = int(self._starts[-1])

    def write(self, words: Indices) -> None:
        for start, section in zip(self._starts, self._sections, strict=False):
            words[start : start + len(section)] = section

    def views(self, words: Tensor) -> Sections[Tensor]:
        places = zip(self._starts.tolist(), self._sections, strict=False)
        views = (words[start : start + len(section)] for start, section in places)
        groups = {group: GroupSections(*islice(views, len(GroupSections._fields))) for group in self._groups}
        return Sections(groups, *views)


def _tiles(sequences: NDArray[Any], sharing_heads: int, height: int) -> Indices:
    """Each sequence's fields once for each of its tiles, with the tile's first query put in."""
    counts = -(-sequences[:, 1] * sharing_heads // height)
    tiles = np.repeat(sequences, counts, axis=0)
    tiles[:, 3] = (np.arange(len(tiles)) - np.repeat(counts.cumsum() - counts, counts)) * height
    return tiles.astype(np.int32).ravel()


def _padded(values: NDArray[Any], length: int, filler: int = 0) -> Indices:
    padded = np.full(max(length, len(values)), filler, np.int32)
    padded[: len(values)] = values
    return padded


def _sampling(batch: Batch | EncoderBatch) -> list[Indices]:
    if isinstance(batch, EncoderBatch):
        return [_NOTHING] * 4
    arrays = batch.sampling_rows, batch.adjustments, batch.masked_outputs, batch.masks
    return [np.ascontiguousarray(each).ravel().view(np.int32) for each in arrays]


def _image_rows(images: ImageInputs, tokens: int, columns: int) -> tuple[Indices, Indices]:
    """Gives the rows and the bits of their features, if the program reads any."""
    rows, features = images.rows, images.features
    if not (columns and len(rows)):
        return _NOTHING, _NOTHING
    _require(_within(rows, range(tokens)) and (np.diff(rows) > 0).all(), "no such image row")
    _require(len(features) == len(rows) and features.shape[1] >= columns, "the features do not match the image rows")
    return rows, np.ascontiguousarray(features[:, :columns], np.float32).ravel().view(np.int32)


def _coordinates(images: ImageInputs, positions: NDArray[Any]) -> NDArray[Any]:
    if not len(images.coordinates):
        return positions.repeat(3)
    _require(images.coordinates.shape == (len(positions), 3), "the coordinates do not match the tokens")
    return images.coordinates.ravel()


def _lookahead(images: ImageInputs, counts: Indices) -> Indices:
    tokens = counts.sum()
    if not len(images.lookahead):
        return np.zeros(tokens, np.int32)
    _require(len(images.lookahead) == tokens, "the lookahead does not match the tokens")
    last_seen = np.arange(tokens) + images.lookahead
    is_within_chunks = (images.lookahead >= 0).all() and (last_seen < counts.cumsum().repeat(counts)).all()
    _require(is_within_chunks and (np.diff(last_seen) >= 0).all(), "a token looks too far ahead")
    return images.lookahead


def _token_types(batch: Batch | EncoderBatch) -> Indices:
    if isinstance(batch, Batch) or not len(batch.token_types):
        return np.zeros_like(batch.token_ids)
    _require(len(batch.token_types) == len(batch.token_ids), "the token types do not match the tokens")
    return batch.token_types


def _sources(batch: Batch | EncoderBatch) -> Indices:
    assert isinstance(batch, Batch), "an encoder has no source"
    sources = batch.sources.reshape(-1, 2)
    _require(len(sources) == len(batch.chunks), "a chunk has no source")
    _require(_has_blocks(batch, sources[:, 1], sources[:, 0]), "a source is outside its block table")
    return sources


def _states(batch: Batch | EncoderBatch, group: int, pool_blocks: int) -> Indices:
    assert isinstance(batch, Batch), "an encoder has no recurrent state"
    states, table = batch.states.reshape(-1, 3), np.atleast_2d(batch.block_table)
    _require(len(states) == len(batch.chunks), "a recurrent layer needs a state for every chunk")
    _require(group < len(table), "the block table lacks a group")
    (firsts, counts, starts), (blocks, settled, to_settle) = batch.chunks.T, states.T
    gaps = np.concatenate([firsts - settled, firsts + counts - to_settle])
    is_in_order = ((settled >= 0) & (settled <= to_settle)).all()
    _require(is_in_order and _within(gaps, range(JOURNAL_TOKENS + 1)), "a state's journal does not reach its chunk")
    _require(_within(blocks, range(pool_blocks)), "a block is outside the cache")
    due = starts[:, None] + states[:, 1:] // BLOCK_TOKENS
    for start, stop in due[due[:, 0] < due[:, 1]].tolist():
        _require(_within(table[group, start:stop], range(NO_BLOCK, pool_blocks)), "a block is outside the cache")
    return states


def _check_indices(indices: dict[str, NDArray[Any]], demands: Demands, carried: bool) -> None:
    for index, allowed in demands.index_ranges:
        values = indices[index].clip(0) if carried and index == "token" else indices[index]
        _require(_within(values, allowed), "an index is outside its embedding table")


def _entries_seen(length: int, chunks: Indices, window: int) -> NDArray[np.bool_]:
    """Marks the entries of a table's row that a window has not passed."""
    seen = np.ones(length, np.bool_)
    for first, _, start in chunks.tolist() if window else ():
        seen[start : start + max(0, first + 1 - window) // BLOCK_TOKENS] = False
    return seen


def _has_blocks(batch: Batch | EncoderBatch, starts: Indices, tokens: Indices) -> bool:
    room = (batch.block_table.shape[-1] - starts) * BLOCK_TOKENS
    return bool(((starts >= 0) & (tokens > 0) & (tokens <= room)).all())


def _within(values: NDArray[Any], allowed: range) -> bool:
    return not len(values) or bool(allowed.start <= values.min() and values.max() < allowed.stop)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
