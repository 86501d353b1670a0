"""Models by their Hugging Face name. A model that the cache holds in full opens without the network or its client."""

import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.checkpoint import layout
from tokenmill.checkpoint.files import read_json
from tokenmill.checkpoint.folder import refuse_foreign_quantisation
from tokenmill.checkpoint.hub_cache import RepositoryCache, cache_folder
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubModel:
    repository: str  # OWNER/NAME
    quantisation: str | None  # picks a GGUF file
    weights: bool

    def cached(self) -> Path | None:
        """The model's folder or GGUF file, if nothing of it is left to download."""
        cache = RepositoryCache(self.repository)
        if (commit := cache.main_commit()) is None:
            return None
        # If another program moved to a commit without listing it, our last download shows what it should hold.
        listing = next(filter(None, map(cache.listing, [commit, *cache.listed_commits()])), ())
        return self._found_in(cache.snapshot(commit), listing)

    def download(self) -> Path:
        try:
            return self._download()
        except ModelError as error:
            if error.__cause__ is None:  # the fault lies in the model, not in the way to it
                raise
            for found, what in self._substitutes():
                if found:
                    _log.warning("%s Using %s.", error, what)
                    return found
            raise

    def _substitutes(self) -> Iterator[tuple[Path | None, str]]:
        """What may serve when the hub is out of reach, the best first."""
        cache = RepositoryCache(self.repository)
        for commit in cache.listed_commits():
            if listing := cache.listing(commit):
                yield self._found_in(cache.snapshot(commit), listing), f"the cached revision {commit}"
        if main := cache.main_commit():
            # Another program may have cached all that it needed, but not every optional file.
            found = self._found_in(cache.snapshot(main), (), essentials_only=True)
            yield found, "the cached files, which lack some that the repository has"

    def _found_in(self, snapshot: Path, listing: Collection[str], *, essentials_only: bool = False) -> Path | None:
        try:
            present = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
            wanted = self._wanted(listing or present)
            if not wanted[0].endswith(".gguf") and not listing and not layout.vocabulary_files(present):
                return None  # another program fetched only the weights
            if not (listing or essentials_only) and _may_lack_pooling(snapshot, wanted):
                return None
            if present.issuperset(wanted) and present.issuperset(_shards(snapshot, wanted)):
                return _entry(snapshot, wanted)
        except (OSError, ValueError, ModelError):
            pass  # the download mends the cache, or says what is wrong
        return None

    def _download(self) -> Path:
        cache = RepositoryCache(self.repository)
        with _explained(self.repository):
            commit, listing = self._newest_revision()
            wanted, snapshot = self._wanted(listing), cache.snapshot(commit)
            cache.note_listing(commit, listing)
            # The weights come last, so that a model which cannot be read is refused before the long wait.
            small = [name for name in wanted if not name.endswith((".gguf", ".safetensors", ".bin"))]
            self._fetch(small, snapshot)
            if small and self.weights:
                refuse_foreign_quantisation(read_json(snapshot / layout.CONFIG), self.repository)
            self._fetch([name for name in wanted if name not in small] + _shards(snapshot, wanted), snapshot)
            cache.move_main(commit)
        return _entry(snapshot, wanted)

    def _newest_revision(self) -> tuple[str, list[str]]:
        """Its commit and files. Asked once for a download, since a push or a mirror can change the answer."""
        from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

        # Unlike list_repo_files, this does not retry for half a minute when there is no network.
        info = _client().model_info(self.repository, timeout=HF_HUB_ETAG_TIMEOUT)
        if not (info.sha and re.fullmatch("[0-9a-f]{40}", info.sha)):  # it becomes part of paths
            raise ModelError(f"The hub named no valid commit for {self.repository}. Check HF_ENDPOINT.")
        return info.sha, [file.rfilename for file in info.siblings or ()]

    def _fetch(self, names: list[str], snapshot: Path) -> None:
        """File by file, because snapshot_download needs the commit's tree too, which some mirrors do not serve."""
        from huggingface_hub.utils.tqdm import tqdm

        missing = [name for name in names if not (snapshot / name).is_file()]
        # A file's own bar shows only on a terminal. This one reaches a service's log too.
        with tqdm(missing, desc=f"Fetching {self.repository}", unit="file", disable=not missing) as progress:
            for name in progress:
                _client().hf_hub_download(self.repository, name, revision=snapshot.name, cache_dir=cache_folder())

    def _wanted(self, names: Collection[str]) -> list[str]:
        """What to fetch, shards apart. It begins with config.json or with a GGUF file."""
        weights_file = layout.weights_file(names)
        if self.quantisation or (weights_file is None and layout.gguf_models(names)):
            return self._gguf_files(names)
        if layout.CONFIG not in names or (self.weights and weights_file is None):
            raise ModelError(
                f"{self.repository} holds no model that can be read. It needs a GGUF file, "
                f"or {layout.CONFIG} with safetensors or PyTorch weights."
            )
        wanted = [name for name in (layout.CONFIG, layout.GENERATION_CONFIG) if name in names]
        wanted += layout.tokenizer_files(names) + layout.sentence_files(names)
        return wanted + ([weights_file] if self.weights and weights_file else [])

    def _gguf_files(self, names: Collection[str]) -> list[str]:
        models = layout.gguf_models(names, self.quantisation)
        if len(models) == 1:
            return next(iter(models.values()))
        choices = models or layout.gguf_models(names)
        if not choices:
            raise ModelError(f"{self.repository} has no GGUF files. Leave out ':{self.quantisation}'.")
        fault = "several GGUF models" if models else f"no GGUF file for {self.quantisation}"
        raise ModelError(
            f"{self.repository} has {fault}. Choose one as {self.repository}:NAME, "
            f"where NAME is the type in one of these names, or the whole of it: {', '.join(choices)}."
        )


def _client() -> "HfApi":
    from huggingface_hub import HfApi

    return HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)


def _may_lack_pooling(snapshot: Path, wanted: list[str]) -> bool:
    """A model without a head is served for embeddings, and transformers does not fetch the files that define them."""
    if wanted[0] != layout.CONFIG or layout.SENTENCE_MODULES in wanted:
        return False
    return bool(re.search(r"(?<!Head)Model\b", str(read_json(snapshot / layout.CONFIG).get("architectures"))))


def _shards(snapshot: Path, wanted: list[str]) -> list[str]:
    if not wanted[-1].endswith(layout.INDEX_SUFFIX):
        return []
    shards = set(layout.read_weight_map(snapshot / wanted[-1]).values())
    return sorted(shard.relative_to(snapshot).as_posix() for shard in shards)


def _entry(snapshot: Path, wanted: list[str]) -> Path:
    return snapshot if wanted[0] == layout.CONFIG else snapshot / wanted[0]


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the client lets through the errors of whichever HTTP library it has
        raise ModelError(_explanation(repository, error)) from error


def _explanation(repository: str, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the client reports many failures as a file that is not cached
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repository} is neither a path on this machine nor a model on Hugging Face. "
            f"Check the spelling; for a private model, {log_in}."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repository} is not fully in the cache, and HF_HUB_OFFLINE forbids a download. Unset that variable."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        remedy = "Try again later." if status == 429 or status >= 500 else f"Check the name, or {log_in}."
        return f"Hugging Face answered the request for {repository} with status {status}. {remedy}"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"Cannot store {repository} in {cache_folder()}: {error}. Make room, or set HF_HOME to another folder."
    return (
        f"Cannot download {repository}: {str(error).strip().partition(chr(10))[0] or type(error).__name__}. "
        "Check the network connection, or name a local folder or GGUF file."
    )
