"""Talks to a running server for `ingest`, `ask` and `documents`, and puts its errors in plain words."""

import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from tokenmill.bench.client.target import ServerError, Target
from tokenmill.cli.output import printable
from tokenmill.config.collections import check_collection
from tokenmill.errors import InvalidRequestError, SettingsError, quoted

if TYPE_CHECKING:
    import httpx


def strongest_key(text: str) -> Any:
    """Gives the option for a command that can do more with the admin key, and so prefers that variable."""
    variables = ["TOKENMILL_ADMIN_KEY", "TOKENMILL_API_KEY"]
    return typer.Option("--admin-key", "--api-key", metavar="KEY", envvar=variables, help=text)


DEFAULT_URL = "http://127.0.0.1:8080"
Url = Annotated[str, typer.Option("--url", metavar="URL", envvar="TOKENMILL_URL", help="The running server.")]
Collection = Annotated[
    str | None,
    typer.Option(
        "--collection", metavar="NAME", envvar="TOKENMILL_COLLECTION", help="The collection, if it is not `default`."
    ),
]
WriterKey = Annotated[
    str | None,
    strongest_key("The server's admin key, its API key if it has no other, or a named key for the collection."),
]

_PAGE_DOCUMENTS = 1000
_CONNECT_TIMEOUT_S = 10
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class MissingDocumentError(ServerError):
    """The server has no document with that id."""


class Remote:
    """Keeps the connections to one server. Several threads may use it at once."""

    def __init__(self, url: str, key: str | None, collection: str | None = None) -> None:
        """Every request is about `collection`."""
        import httpx

        self._target = target = Target(url, key)
        self._client = httpx.Client(
            base_url=target.root,
            headers=target.headers,
            params={} if collection is None else {"collection": check_collection(collection)},
            # Only connecting is limited, since a long document takes minutes to embed.
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            trust_env=target.host not in _LOOPBACK,  # A proxy cannot reach our loopback.
            verify=target.secure,  # Without TLS, loading the certificates is time lost.
        )

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        with self._posting(path, body) as response:
            return self._parse(response.read())

    def get(self, path: str, params: dict[str, Any] | None = None) -> dict[str, Any]:
        with self._asking("GET", path, params=params) as response:
            return self._parse(response.read())

    def document(self, document_id: str) -> dict[str, Any]:
        return self.get(_path_of(document_id))

    def documents(self, folder: str | None = None) -> Iterator[dict[str, Any]]:
        """Lists the documents, or those that were ingested from `folder`, which is an absolute path without links."""
        params = {"limit": _PAGE_DOCUMENTS} | ({} if folder is None else {"folder": folder})
        page = self.get("/v1/documents", params)
        yield from page["data"]
        while page["has_more"]:
            page = self.get("/v1/documents", params | {"after": page["data"][-1]["id"]})
            yield from page["data"]

    def delete(self, document_id: str) -> None:
        with self._asking("DELETE", _path_of(document_id)) as response:
            response.read()

    def has_document(self, document_id: str) -> bool:
        """Returns whether the server has the document. A failure counts as no, and the next request reports it."""
        import httpx

        try:
            path = _path_of(document_id)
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

    def _posting(self, path: str, body: dict[str, Any]) -> AbstractContextManager["httpx.Response"]:
        content = json.dumps(body, ensure_ascii=False).encode(errors="replace")
        return self._asking("POST", path, content=content, headers={"content-type": "application/json"})

    @contextmanager
    def _asking(self, method: str, path: str, **options: Any) -> Iterator["httpx.Response"]:
        import httpx

        try:
            with self._client.stream(method, path, **options) as response:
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
            error = json.loads(response.read())["error"]
            message = printable(error["message"])
        except (ValueError, LookupError, TypeError):
            message = f"{self._target.root} answered with status {response.status_code}. Is it a Tokenmill server?"
            return InvalidRequestError(message) if response.status_code == 413 else ServerError(message)
        if response.status_code == 401:
            return ServerError("The server's key is missing or wrong. Give it with --api-key.")
        if error.get("code") == "document_not_found":
            return MissingDocumentError(message)
        return InvalidRequestError(message) if response.status_code in (400, 413) else ServerError(message)

    def _parse(self, text: str | bytes) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = json.loads(text)
        except ValueError:
            raise ServerError(f"{self._target.root} did not answer with JSON. Is it a Tokenmill server?") from None
        return reply


def parse_pairs(given: list[str], flag: str) -> dict[str, Any]:
    """Reads options that are each KEY=VALUE or a JSON object. A key that is repeated gets the list of its values.

    A value is read as JSON if it is JSON, so year=2030 is a number and year='"2030"' a string.
    """
    values: dict[str, list[Any]] = {}
    for text in given:
        key, equals, value = text.partition("=")
        if isinstance(whole := _json_or_text(text), dict):
            pairs = whole
        elif key and equals and not text.startswith("{"):
            pairs = {key: _json_or_text(value)}
        else:
            raise SettingsError(f"{flag} takes KEY=VALUE or a JSON object, not {quoted(text)}.")
        for name, each in pairs.items():
            values.setdefault(name, []).append(each)
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()}


def _json_or_text(text: str) -> Any:
    """Takes a number only if it reads back as it was typed, since 1.10 and 12e3 are more often a version and a code."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_other_number = isinstance(value, float) and (not math.isfinite(value) or repr(value) != text)
    return text if is_other_number else value


def _path_of(document_id: str) -> str:
    """Escapes dots too, because a client would resolve an id such as ".." as a step in the path."""
    return f"/v1/documents/{quote(document_id, safe='', errors='replace').replace('.', '%2E')}"
