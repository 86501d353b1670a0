"""Finds what a model needs for images: its image processor's settings, or the mmproj file of a GGUF model.

A model on the hub downloads its mmproj file with its first image. Until then, only the header is needed.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint import filenames
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import ModelFile, ReadableFile, file_inside, read_json
from tokenmill.checkpoint.folder import file_names
from tokenmill.checkpoint.gguf import open_gguf
from tokenmill.checkpoint.hub_cache import RepositoryCache, cache_folder
from tokenmill.checkpoint.hub_client import client, explained
from tokenmill.checkpoint.source import hub_model
from tokenmill.errors import ModelError
from tokenmill.types.tensor import StoredTensor

_HEADER_BYTES = 1 << 20  # An mmproj file has no vocabulary, and its header takes about 100 kB.


class _Header(ReadableFile):
    """Stands for a file on the hub, of which only the start is at hand."""

    def __init__(self, path: Path, size: int, start: bytes) -> None:
        self.path, self.size, self._start = path, size, start

    def read_array(self, offset: int, count: int) -> NDArray[np.uint8]:
        if offset + count > len(self._start):
            raise ModelError(f"{self.path.name} cannot be read before it is downloaded. Run `tokenmill models pull`.")
        return np.frombuffer(self._start, np.uint8, count, offset)


class _Neighbours:
    """Lists the files that lie with a checkpoint, which for a model on the hub need not be downloaded yet."""

    def __init__(self, checkpoint: Checkpoint, path: Path) -> None:
        self.folder = path.parent if checkpoint.convention == "gguf" else path
        self.repository: str | None = None
        self.names: set[str] = set()
        if model := hub_model(checkpoint.name):
            cache = RepositoryCache(model.repository)
            snapshots = (each for each in (self.folder, *self.folder.parents) if each == cache.snapshot(each.name))
            self.repository, self.folder = model.repository, next(snapshots, self.folder)
            self.names.update(cache.listing(self.folder.name))
        # A snapshot has no folder before its first download, and a readable file may lie in one that cannot be listed.
        with suppress(ModelError):
            self.names |= file_names(self.folder)

    def fetch(self, name: str) -> Path:
        if self.repository and not (self.folder / name).is_file():
            with explained(self.repository):
                client().hf_hub_download(self.repository, name, revision=self.folder.name, cache_dir=cache_folder())
        return self.folder / name

    def open(self, name: str, *, download: bool) -> ReadableFile:
        path = file_inside(self.folder, name, self.folder)
        if download or not self.repository or path.is_file():
            return ModelFile(self.fetch(name))
        cache, commit = RepositoryCache(self.repository), self.folder.name
        if not (header := cache.header(commit, name)):  # With this note, later starts need no network.
            from tokenmill.checkpoint.hub_files import HubFile  # This import is slow: it brings in the hub's client.

            file = HubFile(self.repository, commit, name)
            header = file.size, file.read(0, min(file.size, _HEADER_BYTES))
            cache.note_header(commit, name, *header)
        return _Header(path, *header)

    def mmproj(self, model: Path) -> str | None:
        return filenames.mmproj_file(self.names, model.name, is_one_model=self.repository is not None)


def has_mmproj(checkpoint: Checkpoint) -> bool:
    path = checkpoint.path
    return path is not None and _Neighbours(checkpoint, path).mmproj(path) is not None


def fetch_vision(checkpoint: Checkpoint) -> None:
    """Downloads now what the first image would."""
    if path := checkpoint.path:
        files = _Neighbours(checkpoint, path)
        wanted = [files.mmproj(path)] if checkpoint.convention == "gguf" else filenames.PROCESSOR_SETTINGS
        for name in files.names.intersection(wanted):
            files.fetch(name)


def open_vision(checkpoint: Checkpoint, *, mmproj: Path | None = None, download: bool = True) -> Checkpoint:
    """Gives the checkpoint that holds the tower. Without `download`, only the header of one on the hub is read."""
    if mmproj:
        return _as_tower(open_gguf(mmproj))
    if checkpoint.path is None:
        raise ModelError(f"{checkpoint.name} has no vision tower.")
    files = _Neighbours(checkpoint, checkpoint.path)
    if checkpoint.convention == "hf":
        settings: dict[str, object] = {}
        for name in filenames.PROCESSOR_SETTINGS:
            found = read_json(files.fetch(name)) if name in files.names else {}
            settings |= inner if isinstance(inner := found.get("image_processor"), dict) else found
        return replace(checkpoint, config={**checkpoint.config, "processor": settings})
    if not (found_name := files.mmproj(checkpoint.path)):
        raise ModelError(f"{checkpoint.name} has no mmproj file beside it. Put one there, or name it with --mmproj.")
    file = files.open(found_name, download=download)
    return _as_tower(open_gguf(files.folder / found_name, lambda _: file))


def _as_tower(mmproj: Checkpoint) -> Checkpoint:
    kind = mmproj.config.get("clip.vision.projector_type") or mmproj.config.get("clip.projector_type")
    if not isinstance(kind, str) or not mmproj.config.get("clip.has_vision_encoder"):
        raise ModelError(f"{mmproj.path} holds no vision tower. Use the mmproj file that came with the model.")
    width = mmproj.config.get("clip.vision.embedding_length")
    return replace(mmproj, architecture=kind, tensors=_with_feed_forward_in_order(mmproj.tensors, width))


def _with_feed_forward_in_order(tensors: Mapping[str, StoredTensor], width: object) -> Mapping[str, StoredTensor]:
    """Earlier converters gave the two matrices of a tower's MLP each other's names, and such files are still in use."""
    up = tensors.get("v.blk.0.ffn_up.weight")
    if not up or up.shape[0] != width or up.shape[-1] == width:
        return tensors
    others = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_up|ffn_down", lambda found: others[found[0]], name): each for name, each in tensors.items()}
