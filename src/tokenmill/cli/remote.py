"""Talks to a running server for `ingest` and `ask`, and puts its errors in plain words."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from tokenmill.bench.client.target import ServerError, Target
from tokenmill.cli.output import printable
from tokenmill.errors import InvalidRequestError

if TYPE_CHECKING:
    import httpx

DEFAULT_URL = "http://127.0.0.1:8080"
Url = Annotated[str, typer.Option("--url", metavar="URL", envvar="TOKENMILL_URL", help="The running server.")]

_CONNECT_TIMEOUT_S = 10
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Remote:
    """Keeps the connections to one server. Several threads may use it at once."""

    def __init__(self, url: str, key: str | None) -> None:
        import httpx

        self._target = target = Target(url, key)
        self._client = httpx.Client(
            base_url=target.root,
            headers=target.headers,
            # Only connecting is limited, since a long document takes minutes to embed.
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            trust_env=target.host not in _LOOPBACK,  # A proxy cannot reach our loopback.
            verify=target.secure,  # Without TLS, loading the certificates is time lost.
        )

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        with self._posting(path, body) as response:
            return self._parse(response.read())

    def has_document(self, document_id: str) -> bool:
        """Returns whether the server has the document. A failure counts as no, and the next request reports it."""
        import httpx

        try:
            path = f"/v1/documents/{quote(document_id, safe='', errors='replace')}"
            with self._client.stream("GET", path) as response:  # Streaming avoids downloading the document's text.
                return response.status_code == 200
        except httpx.HTTPError:
            return False

    def events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._posting(path, body) as response:
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    event = self._parse(line.removeprefix("data: "))
                    if "error" in event:
                        raise ServerError(printable(event["error"]["message"]))
                    yield event
        raise ServerError(f"The answer from {self._target.root} broke off.")

    @contextmanager
    def _posting(self, path: str, body: dict[str, Any]) -> Iterator["httpx.Response"]:
        import httpx

        try:
            content = json.dumps(body, ensure_ascii=False).encode(errors="replace")
            headers = {"content-type": "application/json"}
            with self._client.stream("POST", path, content=content, headers=headers) as response:
                if response.status_code != 200:
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            remedy = "Start one with `tokenmill serve MODEL --data-dir DIR`, or give its --url."
            raise ServerError(f"No server answers at {self._target.root} ({error}). {remedy}") from None
        except httpx.HTTPError as error:
            raise ServerError(f"The connection to {self._target.root} broke: {error}") from None

    def _refusal(self, response: "httpx.Response") -> Exception:
        try:
            message = printable(json.loads(response.read())["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = f"{self._target.root} answered with status {response.status_code}. Is it a Tokenmill server?"
            return InvalidRequestError(message) if response.status_code == 413 else ServerError(message)
        if response.status_code == 401:
            return ServerError("The server's key is missing or wrong. Give it with --api-key.")
        return InvalidRequestError(message) if response.status_code in (400, 413) else ServerError(message)

    def _parse(self, text: str | bytes) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = json.loads(text)
        except ValueError:
            raise ServerError(f"{self._target.root} did not answer with JSON. Is it a Tokenmill server?") from None
        return reply
