"""Adds to the Hugging Face cache what `huggingface_hub` has no public function for.

The library says where the cache lies, stores every download and reads its own file listings. It notes a listing and
moves `refs/main` only in a download by branch, whereas we download file by file from one commit, so we do both here.
Its lookup functions also import its whole HTTP client, which a model that we have cached must open without.
"""

import base64
import json
import os
import shutil
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import ModelError

_LISTING_VERSION = 1
_HEADER_VERSION = 1


def cache_folder() -> Path:
    from huggingface_hub import constants  # Unlike the rest of the library, this module is quick to import.

    return Path(constants.HF_HUB_CACHE)


def cached_repositories() -> list[str]:
    """Names the models' repositories that have a folder in the cache, whichever program made it."""
    folders = (path.name for path in cache_folder().glob("models--*--*") if path.is_dir())
    return sorted((name.removeprefix("models--").replace("--", "/", 1) for name in folders), key=str.lower)


class RepositoryCache:
    """Reads and writes one repository's folder in the cache.

    Other programs share the folder, so a snapshot may hold any part of its commit. Only a listing of the commit's files
    tells what is missing.
    """

    def __init__(self, repository: str) -> None:
        self._repository = repository
        self._root = cache_folder() / ("models--" + repository.replace("/", "--"))
        self._main = self._root / "refs" / "main"
        self._our_listings = self._root / "tokenmill"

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
        """Returns the commits for which we have noted a listing, the latest first."""
        try:
            listings = sorted(self._our_listings.glob("*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
        except OSError:
            return []
        return [path.stem for path in listings]

    def listing(self, commit: str) -> Collection[str]:
        """Returns the files that the repository has at this commit, or none if nobody has noted them."""
        return self._our_listing(commit) or self._librarys_listing(commit)

    def note_listing(self, commit: str, names: list[str]) -> None:
        noted = {"format_version": _LISTING_VERSION, "files": names}
        _write_atomically(self._our_listings / f"{commit}.json", json.dumps(noted))

    def header(self, commit: str, name: str) -> tuple[int, bytes] | None:
        """Returns the size and the first bytes of a file that is not downloaded, if they have been noted."""
        with suppress(ModelError, ValueError):
            match read_json(self._our_listings / "headers" / commit / f"{name}.json"):
                case {"format_version": version, "size": int(size), "start": str(start)} if version == _HEADER_VERSION:
                    return size, base64.b64decode(start)
        return None

    def note_header(self, commit: str, name: str, size: int, start: bytes) -> None:
        noted = {"format_version": _HEADER_VERSION, "size": size, "start": base64.b64encode(start).decode()}
        with suppress(OSError):  # The cache may be mounted read-only.
            _write_atomically(self._our_listings / "headers" / commit / f"{name}.json", json.dumps(noted))

    def files(self) -> list[str]:
        """Names the files that have been downloaded, of any commit."""
        return sorted({name for name, _ in self._downloads()})

    def size_bytes(self) -> int:
        """Counts unfinished downloads too, and a file that several commits share only once."""
        return sum(path.stat().st_size for path in {each.resolve() for each in self._root.rglob("*") if each.is_file()})

    def remove(self) -> None:
        shutil.rmtree(self._root)

    def remove_files(self, names: Collection[str]) -> None:
        """Removes these files from every commit, and their contents unless a file of another name has the same."""
        downloads = self._downloads()
        kept = {path.resolve() for name, path in downloads if name not in names}
        for path in (path for name, path in downloads if name in names):
            blob = path.resolve()
            path.unlink()
            if blob not in kept and blob.is_relative_to(self._root.resolve()):
                blob.unlink(missing_ok=True)

    def _downloads(self) -> list[tuple[str, Path]]:
        paths = ((snapshot, path) for snapshot in self._root.glob("snapshots/*") for path in snapshot.rglob("*"))
        return [(path.relative_to(snapshot).as_posix(), path) for snapshot, path in paths if path.is_file()]

    def _our_listing(self, commit: str) -> list[str]:
        with suppress(ModelError):
            noted = read_json(self._our_listings / f"{commit}.json")
            if noted.get("format_version") == _LISTING_VERSION and isinstance(noted.get("files"), list):
                return [name for name in noted["files"] if isinstance(name, str)]
        return []

    def _librarys_listing(self, commit: str) -> list[str]:
        """Returns the listing that another program's `snapshot_download` left, and notes it as ours.

        The next start is then spared the slow import, as is any start for which the library has no listing.
        """
        if not os.path.isfile(self._root / "trees" / f"{commit}.json"):  # noqa: PTH113 - Path's may raise
            return []
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            files = get_cached_repo_tree(self._repository, revision=commit, cache_dir=cache_folder())
        except (errors.CachedRepoTreeNotFoundError, ValueError, TypeError, AttributeError):  # The file is damaged.
            return []
        names = [file.path for file in files]
        with suppress(OSError):  # The cache may be mounted read-only.
            self.note_listing(commit, names)
        return names


def _write_atomically(path: Path, text: str) -> None:
    """Never leaves half a file to be read, because replicas that start together read and write the same files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
