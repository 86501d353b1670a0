"""Makes the hub's client and explains its failures. It is slow to import, so the import waits for its first use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tokenmill.checkpoint.hub_cache import cache_folder
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import HfApi


def endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def client() -> "HfApi":
    from huggingface_hub import HfApi

    return HfApi(endpoint=endpoint())


@contextmanager
def explained(repository: str) -> Iterator[None]:
    """Turns any failure of the client into a ModelError that names the cause and the remedy."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # The client lets through the errors of whichever HTTP library it uses.
        raise ModelError(_explanation(repository, error)) from error


def _explanation(repository: str, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The client reports many failures as a file that is not cached.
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
