"""Makes our two calls to an OpenSearch cluster. No message from here holds the URL's user or password."""

import json
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from tokenmill.errors import SettingsError
from tokenmill.telemetry.exporters.opensearch.indices import TEMPLATE, TEMPLATE_NAME

if TYPE_CHECKING:
    import httpx

TIMEOUT_S = 30.0
MAX_REPLY_BYTES = 8 * 2**20

_BULK_PATH = "/_bulk?filter_path=items.*.status,items.*.error.type,items.*.error.reason"
_PLAIN_ADDRESS = re.compile(r"[\w.:\[\]-]+(/[\w./%~-]*)?", re.ASCII)
_HINTS = {
    401: "check the user and password in --opensearch",
    403: "the user needs the right to create and write tokenmill-* indices",
}


class ClusterError(Exception):
    """The call failed as a whole, and may succeed later."""


@dataclass(frozen=True)
class Verdict:
    """Holds the cluster's answer for one document."""

    status: int
    reason: str = ""

    @property
    def stored(self) -> bool:
        """Says whether the cluster has the document.

        A conflict counts, because it means that an earlier attempt arrived although its answer did not.
        """
        return self.status in (HTTPStatus.OK, HTTPStatus.CREATED, HTTPStatus.CONFLICT)

    @property
    def worth_retrying(self) -> bool:
        return self.status == HTTPStatus.TOO_MANY_REQUESTS or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class Cluster:
    """Keeps a connection to the cluster between calls. Only one thread may use it."""

    def __init__(self, url: str) -> None:
        self._url = _parse(url)
        host = self._url.netloc.rpartition("@")[2]
        self.address = f"{self._url.scheme}://{host}{self._url.path.rstrip('/')}"  # This is safe to log.
        self._client: httpx.Client | None = None

    def close(self) -> None:
        """Drops the connection. A later call opens a new one."""
        if self._client:
            self._client.close()
            self._client = None

    def install_template(self) -> bool:
        """Installs the index template, and returns False if this user may not manage templates."""
        body = json.dumps(TEMPLATE).encode()
        status, _ = self._call("PUT", f"/_index_template/{TEMPLATE_NAME}", "application/json", body)
        if status not in (HTTPStatus.OK, HTTPStatus.FORBIDDEN):
            raise _unexpected(status, "the index template")
        return status == HTTPStatus.OK

    def bulk(self, entries: Sequence[bytes]) -> list[Verdict]:
        status, reply = self._call("POST", _BULK_PATH, "application/x-ndjson", b"".join(entries))
        # Such a batch can never succeed, and retrying it would block all later ones.
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            return [Verdict(status, "the whole batch was refused")] * len(entries)
        if status != HTTPStatus.OK:
            raise _unexpected(status, "a bulk request")
        verdicts = _verdicts(reply)
        if len(verdicts) != len(entries):
            raise ClusterError("its answer is not OpenSearch's; check that --opensearch names the cluster's HTTP port")
        return verdicts

    def _call(self, method: str, path: str, content_type: str, body: bytes) -> tuple[int, bytes]:
        # The import waits for the first call, which keeps httpx out of the start-up time.
        import httpx

        try:
            self._client = self._client or _new_client(self._url)
            headers = {"Content-Type": content_type}
            with self._client.stream(method, self.address + path, content=body, headers=headers) as response:
                return response.status_code, _read_within_limit(response)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            self.close()  # The next call then reads the certificate authorities again, which may have been mended.
            raise ClusterError(f"{type(error).__name__}: {str(error)[:200]}") from None


def _new_client(url: SplitResult) -> "httpx.Client":
    """Returns a client that uses no proxy and follows no redirect, so the password goes to the named host alone."""
    import httpx

    user, password = unquote_to_bytes(url.username or ""), unquote_to_bytes(url.password or "")
    return httpx.Client(
        auth=(user, password) if user or password else None,
        headers={"Accept-Encoding": "identity"},  # A compressed reply could grow far beyond MAX_REPLY_BYTES.
        timeout=TIMEOUT_S,
        follow_redirects=False,
        trust_env=False,
        # Python's default context trusts the system's authorities and SSL_CERT_FILE. httpx's would trust neither here.
        verify=ssl.create_default_context(),
    )


def _read_within_limit(response: "httpx.Response") -> bytes:
    reply = bytearray()
    for chunk in response.iter_raw():
        reply += chunk
        if len(reply) >= MAX_REPLY_BYTES:
            break
    return bytes(reply)


def _parse(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        # An unescaped "/", "?" or "#" in a password would move the rest of it into the address, which gets logged.
        plain = _PLAIN_ADDRESS.fullmatch(parts.netloc.rpartition("@")[2] + parts.path)
        usable = plain and parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
        if usable and parts.scheme in ("http", "https") and url.isprintable():
            return parts
    except ValueError:
        pass
    raise SettingsError(
        "--opensearch must look like http://HOST:9200 or https://USER:PASSWORD@HOST:9200. "
        "In a password, write / as %2F, ? as %3F, # as %23, [ as %5B, ] as %5D and % as %25."
    )


def _unexpected(status: int, what: str) -> ClusterError:
    hint = f"; {_HINTS[status]}" if status in _HINTS else ""
    return ClusterError(f"it answered {what} with HTTP {status}{hint}")


def _verdicts(reply: bytes) -> list[Verdict]:
    """Returns a verdict for each item of a bulk reply, or none if the reply is something else."""
    try:
        items = [item["create"] for item in json.loads(reply)["items"]]
        return [Verdict(int(item["status"]), str(item.get("error", ""))[:300]) for item in items]
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return []
