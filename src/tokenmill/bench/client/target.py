"""Holds the server's address and the API key, and keeps the key out of everything that is shown or stored."""

import re
from typing import Any
from urllib.parse import urlsplit

from tokenmill.errors import SettingsError, TokenmillError

MAX_MESSAGE_CHARS = 300
_ROUTE = re.compile(r"/(chat/completions|completions|messages|api/chat|models|layar/gpt/generate|generate)$")
_VERSIONED = re.compile(r"/v\d+[a-z\d]*(/|$)")
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


class ServerError(TokenmillError):
    """The server cannot be tested as things stand."""


class Target:
    """Accepts an address with or without its scheme, `/v1` or route."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._key = (api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SettingsError("The API key holds characters that no HTTP header can carry. Check how it was copied.")
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        url = url.strip()
        expected = "Give the server as http://HOST:PORT, such as http://localhost:8080."
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.port = parts.port or (443 if parts.scheme == "https" else 80)
            self.host = (parts.hostname or "").encode("idna").decode()
        except ValueError:
            raise SettingsError(f"The URL's host or port is not valid. {expected}") from None
        if parts.username is not None or parts.query:
            raise SettingsError("The URL must hold no password or query, as it is stored in the report. Use --api-key.")
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", self.host):
            raise SettingsError(f"{self.clean(url)!r} is not an HTTP address. {expected}")
        path = _ROUTE.sub("", parts.path.rstrip("/"))
        self.secure = parts.scheme == "https"
        self.authority = (f"[{self.host}]" if ":" in self.host else self.host) + (
            f":{parts.port}" if parts.port else ""
        )
        origin = f"{parts.scheme}://{self.authority}"
        self.root = origin + path.removesuffix("/v1")
        self.api = origin + (path if _VERSIONED.search(path) else f"{path}/v1")

    def clean(self, text: object) -> str:
        """Turns text from outside into one short line, without the key or a terminal's control codes."""
        line = _UNPRINTABLE.sub(" ", self.redact(str(text))).strip()
        return line if len(line) <= MAX_MESSAGE_CHARS else line[:MAX_MESSAGE_CHARS] + "…"

    def redact(self, value: Any) -> Any:
        """Returns a JSON value with the key blanked out. Servers do echo it, as in "Incorrect API key: ..."."""
        if isinstance(value, dict):
            return {name: self.redact(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.redact(item) for item in value]
        if isinstance(value, str) and self._key:
            # A placeholder such as "x" or "test" is also a piece of ordinary words, so it counts only on its own.
            pattern = re.escape(self._key) if len(self._key) >= 8 else rf"(?<!\w){re.escape(self._key)}(?!\w)"
            return re.sub(pattern, "[API key]", value)
        return value
