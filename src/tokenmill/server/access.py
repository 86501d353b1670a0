"""Who may do what. Each operation names one of these checks, which raise HttpError. Any thread may call them."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request as RawRequest

from tokenmill.server.failures import HttpError
from tokenmill.server.keys import NO_KEY, Key, KeyTable
from tokenmill.telemetry.viewer import ADMIN, Viewer


def require_key(raw: RawRequest) -> Key:
    """Guards every route but /health and the dashboard's static files, and gives the key that the request shows."""
    if (key := _shown_key(raw)) is None:
        raise _unauthorised("API key")
    return key


def require_admin(raw: RawRequest) -> None:
    """Guards changes to documents and the records of single requests.

    It takes --admin-key, or else --api-key, or a local client if the server has no key at all. A named key is never
    enough.
    """
    key = _shown_key(raw)
    if key and key.is_admin:
        return
    has_admin_key = bool(raw.app.state.settings.server.admin_keys)
    if key and key != NO_KEY:
        advice = "not the API key" if has_admin_key else "which the operator sets with --admin-key"
        raise HttpError(403, "admin_key_required", f"This needs the admin key, {advice}.")
    if has_admin_key or key is None:
        raise _unauthorised("admin key")
    require_reader(raw)


def require_reader(raw: RawRequest) -> None:
    """Guards stored documents. It takes any key, or a local client if the server needs none."""
    if require_key(raw) == NO_KEY and not _is_local(raw):
        message = "Without a key, this answers only on the server's own machine. See --api-key and --admin-key."
        raise HttpError(403, "local_clients_only", message)


def viewer_of(raw: RawRequest) -> Viewer:
    """Says how much of the telemetry the client may see. Only an admin sees the usage of other keys."""
    key = require_key(raw)
    try:
        require_admin(raw)
    except HttpError:
        return Viewer(key.name, sees_others_requests=not key.is_named, models=key.models)
    return ADMIN


def client_of(raw: RawRequest) -> str:
    """Tells apart the clients that are one caller: by the secret that they show, or without one by their address."""
    key = require_key(raw)
    return raw.client.host if key == NO_KEY and raw.client else key.sha256


def offered_secrets(headers: Headers) -> list[bytes]:
    """Anthropic's clients send `x-api-key`, and some fill both headers, only one of them with the key."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [secret.encode("latin-1") for secret in offered if secret]


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _shown_key(raw: RawRequest) -> Key | None:
    """Looks the key up once, so that a reload cannot change it in mid-request. In a cluster the gateway has done so."""
    if not hasattr(raw.state, "key"):
        table: KeyTable = raw.app.state.keys
        raw.state.key = table.find(offered_secrets(raw.headers))
    key: Key | None = raw.state.key
    return key


def _unauthorised(key_name: str) -> HttpError:
    message = f"The {key_name} is missing or wrong. Send it as the header 'Authorization: Bearer KEY'."
    return HttpError(401, "invalid_api_key", message)


def _is_local(raw: RawRequest) -> bool:
    """A web page can make the user's browser call loopback; then Host or Origin names the page's site."""
    host, origin = raw.headers.get("host", ""), raw.headers.get("origin")
    try:
        host_name = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    from_loopback = raw.client is not None and is_loopback(raw.client.host)
    return from_loopback and is_loopback(host_name) and origin in (None, f"http://{host}", f"https://{host}")
