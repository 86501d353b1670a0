"""Finds the stored documents that have left a folder, and tells that from a folder that is only unmounted."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenmill.errors import SettingsError
from tokenmill.rag.ingesting import Run
from tokenmill.wording import counted

# It takes a folder, and gives the id and the source's path of each stored document that was read from there.
ListSources = Callable[[str], Iterable[tuple[str, str]]]

# A folder that is still there, but has lost this many files for each that it has, is taken for an accident. Smaller
# losses are what people delete or replace by hand.
SUSPICIOUS_LOSS = 10


@dataclass(frozen=True)
class Leftovers:
    """Holds what the store has from a run's folders beyond what the run stored."""

    stale: list[str]  # These are the ids of documents whose file, or whose record in a file, is gone.
    outdated: list[str]  # These are files that could not be read this time, so their earlier version stays.
    doubt: str | None  # This says why a folder looks unmounted, if one does.

    @property
    def summary(self) -> str:
        count = len(self.stale)
        return f"{counted(count, 'stored document')} {'is' if count == 1 else 'are'} stale: no longer in the folder."

    def require_mounted(self) -> None:
        if self.doubt:
            remedy = "Nothing was removed. Mount it, or force the sync (--force) if the files are really gone."
            raise SettingsError(f"{self.doubt} {remedy}")


def require_folder(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Refuses to sync files alone. A path that does not exist is left for `ingest` to report."""
    if all(map(os.path.isfile, paths)):
        raise SettingsError("Only a folder can be kept in step. Name the folder instead of its files.")


def find_leftovers(run: Run, list_sources: ListSources) -> Leftovers:
    """Call it after the run, so that a record that moved to another file has its new source."""
    seen = {result.id for result in run.results}
    skipped = {result.id for result in run.results if result.status == "skipped"}
    stale, outdated, doubts = set[str](), set[str](), []
    for name, folder in run.folders.items():
        sources = dict(list_sources(name))
        is_gone = {path: _is_gone(run.files.get(path, Path(path))) for path in set(sources.values())}
        stale |= {id_ for id_, path in sources.items() if id_ not in seen and (is_gone[path] or path in run.read)}
        outdated |= skipped & is_gone.keys()
        doubts.append(_doubt(name, folder, is_gone))
    return Leftovers(sorted(stale), sorted(outdated), next(filter(None, doubts), None))


def _is_gone(path: Path) -> bool:
    """A file that is merely out of reach, as behind a folder without permission or a broken link, is not gone."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:
        return False
    return os.path.isdir(path)  # noqa: PTH112 - never raises


def _doubt(name: str, folder: Path, is_gone: Mapping[str, bool]) -> str | None:
    """`is_gone` has the files that stored documents came from, including those that this run stored.

    A folder looks unmounted if it is empty. One inside it, or one with a stray file, does so if it has lost many files
    and is left with next to none.
    """
    root, lost, kept = Path(name), Counter[Path](), Counter[Path]()
    for path, gone in is_gone.items():
        (lost if gone else kept).update(parent for parent in Path(path).parents if parent.is_relative_to(root))
    for parent, count in sorted(lost.items()):
        is_emptied = count >= SUSPICIOUS_LOSS * max(kept[parent], 1) or (parent == root and not kept[root])
        if is_emptied and os.path.isdir(folder / parent.relative_to(root)):  # noqa: PTH112 - never raises
            left = f"only {kept[parent]:,}" if kept[parent] else "none"
            return f"{parent} has lost {counted(count, 'file')} and has {left} left, so it may be unmounted."
    return None
