"""Reads parts of a file on the hub by HTTP range requests, without downloading it."""

from pathlib import Path

import numpy as np
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff
from numpy.typing import NDArray

from tokenmill.checkpoint.files import ReadableFile
from tokenmill.checkpoint.hub_client import endpoint, explained

# Nearly every safetensors header is shorter, so that one request reads it.
_FIRST_BYTES = 128 << 10
_RETRIES = 2


class HubFile(ReadableFile):
    """Serves headers and other small reads. Its `path` exists on no disk, and only names the file in messages."""

    def __init__(self, repository: str, commit: str, name: str) -> None:
        self.path = Path(repository, name)
        self._repository = repository
        with explained(repository):
            self._url = hf_hub_url(repository, name, revision=commit, endpoint=endpoint())
            size = get_hf_file_metadata(self._url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size
            if size is None:
                raise ConnectionError(f"the server did not give the size of {name}")
        self.size = size
        self._first_bytes = self._fetch(0, min(size, _FIRST_BYTES))

    def read_array(self, offset: int, count: int) -> NDArray[np.uint8]:
        known = self._first_bytes[offset : offset + count]
        return np.frombuffer(known + self._fetch(offset + len(known), count - len(known)), np.uint8)

    def _fetch(self, offset: int, count: int) -> bytearray:
        data = bytearray()
        if count == 0:
            return data
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
        timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            explained(self._repository),
            http_stream_backoff("GET", self._url, headers=headers, timeout=timeout_s, max_retries=_RETRIES) as response,
        ):
            hf_raise_for_status(response)
            # A mirror that ignores ranges sends the whole file. Hanging up early spares the rest of it.
            unwanted = 0 if response.status_code == 206 else offset
            for chunk in response.iter_bytes():
                data += chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)
                if len(data) >= count:
                    return data[:count]
            raise ConnectionError(f"the answer for {self.path.name} ended early")
