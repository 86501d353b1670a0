"""The two calls that we make to a cluster. No message from here holds the URL's user or password."""

import http.client
import json
import re
from base64 import b64encode
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from tokenmill.errors import SettingsError
from tokenmill.telemetry.exporters.opensearch.indices import TEMPLATE, TEMPLATE_NAME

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
    """The cluster's answer for one document."""

    status: int
    reason: str = ""

    @property
    def stored(self) -> bool:
        """A conflict means that an earlier attempt arrived, although its answer did not."""
        return self.status in (HTTPStatus.OK, HTTPStatus.CREATED, HTTPStatus.CONFLICT)

    @property
    def worth_retrying(self) -> bool:
        return self.status == HTTPStatus.TOO_MANY_REQUESTS or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class Cluster:
    """Uses http.client, which follows no redirect and no proxy: the password goes to the named host alone."""

    def __init__(self, url: str) -> None:
        self._url = _parse(url)
        credentials, _, self._host = self._url.netloc.rpartition("@")
        self._prefix = self._url.path.rstrip("/")
        self.address = f"{self._url.scheme}://{self._host}{self._prefix}"  # safe to log
        self._headers = {}
        if credentials:
            pair = unquote_to_bytes(f"{self._url.username}:{self._url.password or ''}")
            self._headers["Authorization"] = f"Basic {b64encode(pair).decode()}"

    def install_template(self) -> bool:
        """False if this user may not manage templates."""
        body = json.dumps(TEMPLATE).encode()
        status, _ = self._call("PUT", f"/_index_template/{TEMPLATE_NAME}", "application/json", body)
        if status not in (HTTPStatus.OK, HTTPStatus.FORBIDDEN):
            raise _unexpected(status, "the index template")
        return status == HTTPStatus.OK

    def bulk(self, entries: Sequence[bytes]) -> list[Verdict]:
        status, reply = self._call("POST", _BULK_PATH, "application/x-ndjson", b"".join(entries))
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):  # a retry would block all others
            return [Verdict(status, "the whole batch was refused")] * len(entries)
        if status != HTTPStatus.OK:
            raise _unexpected(status, "a bulk request")
        verdicts = _verdicts(reply)
        if len(verdicts) != len(entries):
            raise ClusterError("its answer is not OpenSearch's; check that --opensearch names the cluster's HTTP port")
        return verdicts

    def _call(self, method: str, path: str, content_type: str, body: bytes) -> tuple[int, bytes]:
        connect = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(connect(self._host, timeout=TIMEOUT_S)) as connection:
                connection.request(method, self._prefix + path, body, self._headers | {"Content-Type": content_type})
                with connection.getresponse() as response:
                    return response.status, response.read(MAX_REPLY_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise ClusterError(f"{type(error).__name__}: {str(error)[:200]}") from None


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
    """Empty if the reply is not a bulk reply."""
    try:
        items = [item["create"] for item in json.loads(reply)["items"]]
        return [Verdict(int(item["status"]), str(item.get("error", ""))[:300]) for item in items]
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return []
