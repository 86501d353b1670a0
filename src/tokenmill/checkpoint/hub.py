"""Opens models by their Hugging Face name. A model that the cache holds in full opens without the network."""

import logging
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tokenmill.checkpoint import filenames
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import ModelFile, ReadableFile, read_json
from tokenmill.checkpoint.folder import open_folder
from tokenmill.checkpoint.gguf import open_gguf
from tokenmill.checkpoint.hub_cache import RepositoryCache, cache_folder
from tokenmill.checkpoint.hub_client import client, explained
from tokenmill.errors import ModelError

_WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".bin")
_PARALLEL_HEADERS = 8  # A large model has over a hundred files of weights.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubModel:
    repository: str  # This has the form OWNER/NAME.
    quantisation: str | None  # This picks one of the repository's GGUF files.

    def cached(self) -> Checkpoint | None:
        """Returns the model if nothing of it is left to download, and otherwise None."""
        found = self.cached_path()
        return _open(found) if found else None

    def cached_path(self) -> Path | None:
        """Returns the model's folder or GGUF file if nothing of it is left to download, and otherwise None."""
        cache = RepositoryCache(self.repository)
        if (commit := cache.main_commit()) is None:
            return None
        # If another program moved to a commit without listing it, our last download shows what it should hold.
        listings = (cache.listing(each) for each in [commit, *cache.listed_commits()])
        listing = next((each for each in listings if each), ())
        return self._found_in(cache.snapshot(commit), listing)

    def remove(self) -> None:
        """Deletes one GGUF type, or without a type all that the cache holds of the repository."""
        cache = RepositoryCache(self.repository)
        if self.quantisation:
            cache.remove_files(self._gguf_files(cache.files(), where="The download of "))
        else:
            cache.remove()

    def fetch(self, *, weights: bool) -> Checkpoint:
        """Downloads the model, or falls back on the cache if the hub is out of reach.

        Without `weights`, only the small files are downloaded, and the weights' headers are read by range requests.
        """
        try:
            return self._download() if weights else self._preview()
        except ModelError as error:
            if error.__cause__ is None:  # The fault lies in the model itself, so an older copy must not hide it.
                raise
            for found, what in self._substitutes(weights=True):
                if found:
                    _log.warning("%s Using %s.", error, what)
                    return _open(found)
            if weights:
                raise
            for found, _ in self._substitutes(weights=False):
                if found:
                    return replace(open_folder(found, weights=False), missing_weights=str(error))
            raise

    def _substitutes(self, *, weights: bool) -> Iterator[tuple[Path | None, str]]:
        """Yields the cached copies that may serve when the hub is out of reach, the best first.

        Each comes with a description for the log. A copy that is incomplete is None.
        """
        cache = RepositoryCache(self.repository)
        for commit in cache.listed_commits():
            if listing := cache.listing(commit):
                yield self._found_in(cache.snapshot(commit), listing, weights=weights), f"the cached revision {commit}"
        if main := cache.main_commit():
            # Another program may have cached all that it needed, but not every optional file.
            found = self._found_in(cache.snapshot(main), (), essentials_only=True, weights=weights)
            yield found, "the cached files, which lack some that the repository has"

    def _found_in(
        self, snapshot: Path, listing: Collection[str], *, essentials_only: bool = False, weights: bool = True
    ) -> Path | None:
        """Returns the model's folder or GGUF file if the snapshot holds all of the model, and otherwise None."""
        try:
            present = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
            wanted = self._wanted(listing or present, weights=weights)
            if not wanted[0].endswith(".gguf") and not listing and not filenames.vocabulary_files(present):
                return None  # Another program fetched only the weights.
            if not (listing or essentials_only) and _may_lack_pooling(self.repository, snapshot, wanted):
                return None
            if present.issuperset(wanted) and present.issuperset(_shards(snapshot, wanted)):
                return _entry(snapshot, wanted)
        except (OSError, ValueError, ModelError):
            pass  # The download that follows will mend the cache, or say what is wrong.
        return None

    def _download(self) -> Checkpoint:
        with explained(self.repository):
            snapshot, wanted, large = self._fetch_small_files()
            self._fetch(large, snapshot)
            RepositoryCache(self.repository).move_main(snapshot.name)
        return _open(_entry(snapshot, wanted))

    def _preview(self) -> Checkpoint:
        with explained(self.repository):
            snapshot, wanted, large = self._fetch_small_files()
        # A PyTorch file has no header: what describes its tensors is scattered all over it.
        if large[0].endswith(".bin"):
            checkpoint = open_folder(snapshot, weights=False, weights_file=wanted[-1])
            return replace(checkpoint, weights_on_hub=True, missing_weights=None)
        with ThreadPoolExecutor(_PARALLEL_HEADERS) as pool:
            opened = pool.map(partial(self._open_in_place, snapshot), large)
            open_file = {snapshot / name: file for name, file in zip(large, opened, strict=True)}.__getitem__
        if wanted[0] == filenames.CONFIG:
            checkpoint = open_folder(snapshot, weights=True, weights_file=wanted[-1], open_file=open_file)
        else:
            checkpoint = open_gguf(snapshot / wanted[0], open_file)
        return replace(checkpoint, weights_on_hub=True)

    def _open_in_place(self, snapshot: Path, name: str) -> ReadableFile:
        from tokenmill.checkpoint.hub_files import HubFile  # This import is slow, since it brings in the hub's client.

        path = snapshot / name
        return ModelFile(path) if path.is_file() else HubFile(self.repository, snapshot.name, name)

    def _fetch_small_files(self) -> tuple[Path, list[str], list[str]]:
        """Downloads all but the weights of the newest revision.

        It returns the snapshot's folder, all files that are wanted of it, and those of them that hold the weights.
        """
        cache = RepositoryCache(self.repository)
        commit, listing = self._newest_revision()
        wanted, snapshot = self._wanted(listing), cache.snapshot(commit)
        cache.note_listing(commit, listing)
        modules = filenames.sentence_files(listing)  # A Dense module's weights count as small.
        large = [name for name in wanted if name.lower().endswith(_WEIGHT_SUFFIXES) and name not in modules]
        self._fetch([name for name in wanted if name not in large], snapshot)
        return snapshot, wanted, large + _shards(snapshot, wanted)

    def _newest_revision(self) -> tuple[str, list[str]]:
        """Returns the newest commit and its files.

        A download asks only once, since a push or a mirror can change the answer while it runs.
        """
        from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

        # Unlike list_repo_files, this does not retry for half a minute when there is no network.
        info = client().model_info(self.repository, timeout=HF_HUB_ETAG_TIMEOUT)
        # The commit becomes part of paths, so it must be nothing but a hash.
        if not (info.sha and re.fullmatch("[0-9a-f]{40}", info.sha)):
            raise ModelError(f"The hub named no valid commit for {self.repository}. Check HF_ENDPOINT.")
        return info.sha, [file.rfilename for file in info.siblings or ()]

    def _fetch(self, names: list[str], snapshot: Path) -> None:
        """Downloads file by file, because snapshot_download needs the commit's tree, which some mirrors lack."""
        from huggingface_hub.utils.tqdm import tqdm

        missing = [name for name in names if not (snapshot / name).is_file()]
        # A file's own bar shows only on a terminal. This one reaches a service's log too.
        with tqdm(missing, desc=f"Fetching {self.repository}", unit="file", disable=not missing) as progress:
            for name in progress:
                client().hf_hub_download(self.repository, name, revision=snapshot.name, cache_dir=cache_folder())

    def _wanted(self, names: Collection[str], *, weights: bool = True) -> list[str]:
        """Returns the files to fetch, beginning with config.json or a GGUF file.

        If the weights are split over several files, the list has only their index, and `_shards` names the rest.
        """
        weights_file = filenames.weights_file(names)
        if self.quantisation or (weights_file is None and filenames.gguf_models(names)):
            return self._gguf_files(names)
        if filenames.CONFIG not in names or (weights and weights_file is None):
            raise ModelError(
                f"{self.repository} holds no model that can be read. It needs a GGUF file, "
                f"or {filenames.CONFIG} with safetensors or PyTorch weights."
            )
        wanted = [name for name in (filenames.CONFIG, filenames.GENERATION_CONFIG) if name in names]
        wanted += filenames.tokenizer_files(names) + filenames.sentence_files(names)
        return wanted + ([weights_file] if weights and weights_file else [])

    def _gguf_files(self, names: Collection[str], where: str = "") -> list[str]:
        models = filenames.gguf_models(names, self.quantisation)
        if len(models) == 1:
            return next(iter(models.values()))
        choices = models or filenames.gguf_models(names)
        if not choices:
            raise ModelError(f"{where}{self.repository} has no GGUF files. Leave out ':{self.quantisation}'.")
        fault = "several GGUF models" if models else f"no GGUF file for {self.quantisation}"
        raise ModelError(
            f"{where}{self.repository} has {fault}. Choose one as {self.repository}:NAME, "
            f"where NAME is the type in one of these names, or the whole of it: {', '.join(choices)}."
        )


def _may_lack_pooling(repository: str, snapshot: Path, wanted: list[str]) -> bool:
    """Returns whether the model looks like an embedding model whose pooling files were never fetched.

    A model without a head is served for embeddings, and transformers does not fetch the files that define them.
    """
    if wanted[0] != filenames.CONFIG or filenames.SENTENCE_MODULES in wanted:
        return False
    if "embed" in repository.lower():  # Qwen3-Embedding's config names a head that it does not use.
        return True
    return bool(re.search(r"(?<!Head)Model\b", str(read_json(snapshot / filenames.CONFIG).get("architectures"))))


def _shards(snapshot: Path, wanted: list[str]) -> list[str]:
    if not wanted[-1].endswith(filenames.INDEX_SUFFIX):
        return []
    shards = set(filenames.read_weight_map(snapshot / wanted[-1]).values())
    return sorted(shard.relative_to(snapshot).as_posix() for shard in shards)


def _open(entry: Path) -> Checkpoint:
    return open_folder(entry, weights=True) if entry.is_dir() else open_gguf(entry)


def _entry(snapshot: Path, wanted: list[str]) -> Path:
    return snapshot if wanted[0] == filenames.CONFIG else snapshot / wanted[0]
