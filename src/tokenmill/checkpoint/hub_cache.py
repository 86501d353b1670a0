"""One repository's folder in the Hugging Face cache, read without the client, whose import would slow every start."""

import json
import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import ModelError

_LISTING_VERSION = 1


def cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser()


class RepositoryCache:
    """Other programs share it, so a snapshot may hold any part of its commit. A listing tells what is missing."""

    def __init__(self, repository: str) -> None:
        self._root = cache_folder() / ("models--" + repository.replace("/", "--"))
        self._main = self._root / "refs" / "main"
        self._our_listings = self._root / "tokenmill"
        self._client_listings = self._root / "trees"  # written by recent clients, and only for whole snapshots

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def main_commit(self) -> str | None:
        try:
            return self._main.read_text().strip() or None
        except (OSError, ValueError):
            return None

    def move_main(self, commit: str) -> None:
        if self.main_commit() != commit:
            _write_atomically(self._main, commit)

    def listed_commits(self) -> list[str]:
        """The commits of our own downloads, the latest first."""
        try:
            listings = sorted(self._our_listings.glob("*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
        except OSError:
            return []
        return [path.stem for path in listings]

    def listing(self, commit: str) -> Collection[str]:
        """The files that the repository has at this commit. Empty if nobody noted them."""
        for folder in (self._our_listings, self._client_listings):
            with suppress(ModelError):
                noted = read_json(folder / f"{commit}.json")
                if noted.get("format_version") == _LISTING_VERSION and isinstance(noted.get("files"), list | dict):
                    return [name for name in noted["files"] if isinstance(name, str)]
        return ()

    def note_listing(self, commit: str, names: list[str]) -> None:
        noted = {"format_version": _LISTING_VERSION, "files": names}
        _write_atomically(self._our_listings / f"{commit}.json", json.dumps(noted))


def _write_atomically(path: Path, text: str) -> None:
    """Replicas that start together read and write the same files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
