"""Who may do what. Each operation names one of these checks, which raise HttpError."""

import ipaddress
from hmac import compare_digest
from urllib.parse import urlsplit

from starlette.requests import Request as RawRequest

from tokenmill.config.settings import ServerSettings
from tokenmill.server.failures import HttpError


async def require_key(raw: RawRequest) -> None:
    """Guards every route but /health and the dashboard's static files. The admin key counts as an API key."""
    settings = _settings(raw)
    if settings.api_key and not _presents(raw, *settings.api_keys, *settings.admin_keys):
        raise _unauthorised("API key")


async def require_admin(raw: RawRequest) -> None:
    """Guards changes to documents and the records of single requests.

    It takes the strongest key that the server has, or a local client if the server has none.
    """
    settings = _settings(raw)
    if not settings.admin_key:
        require_reader(raw)
    elif not _presents(raw, *settings.admin_keys):
        if _presents(raw, *settings.api_keys):
            raise HttpError(403, "admin_key_required", "This needs the admin key, not the API key.")
        raise _unauthorised("admin key")


def require_reader(raw: RawRequest) -> None:
    """Guards stored documents. It takes either key, or a local client if there is no API key. It is thread-safe."""
    settings = _settings(raw)
    if _presents(raw, *settings.api_keys, *settings.admin_keys):
        return
    if settings.api_key:
        raise _unauthorised("API key")
    if not _is_local(raw):
        message = "Without a key, this answers only on the server's own machine. See --api-key and --admin-key."
        raise HttpError(403, "local_clients_only", message)


def caller_of(raw: RawRequest) -> str | None:
    """Tells callers apart: by the server's key that they present, or else by their address."""
    settings = _settings(raw)
    keys = (key for key in (*settings.api_keys, *settings.admin_keys) if _presents(raw, key))
    return next(keys, raw.client.host if raw.client else None)


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _settings(raw: RawRequest) -> ServerSettings:
    settings: ServerSettings = raw.app.state.settings.server
    return settings


def _unauthorised(key_name: str) -> HttpError:
    message = f"The {key_name} is missing or wrong. Send it as the header 'Authorization: Bearer KEY'."
    return HttpError(401, "invalid_api_key", message)


def _presents(raw: RawRequest, *keys: str) -> bool:
    return any(compare_digest(offered, key.encode()) for offered in _offered_keys(raw) for key in keys)


def _offered_keys(raw: RawRequest) -> list[bytes]:
    """Anthropic's clients send `x-api-key`, and some fill both headers, only one of them with the key."""
    scheme, _, token = raw.headers.get("authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", raw.headers.get("x-api-key", ""))
    return [key.encode("latin-1") for key in offered if key]


def _is_local(raw: RawRequest) -> bool:
    """A web page can make the user's browser call loopback; then Host or Origin names the page's site."""
    host, origin = raw.headers.get("host", ""), raw.headers.get("origin")
    try:
        host_name = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    from_loopback = raw.client is not None and is_loopback(raw.client.host)
    return from_loopback and is_loopback(host_name) and origin in (None, f"http://{host}", f"https://{host}")
