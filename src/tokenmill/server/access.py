"""Who may do what. A route makes one of these checks first; they raise HttpError."""

import ipaddress
from hmac import compare_digest
from urllib.parse import urlsplit

from starlette.requests import Request

from tokenmill.config.settings import ServerSettings
from tokenmill.server.failures import HttpError


async def require_key(request: Request) -> None:
    """For every route but /health and the dashboard's static files. The admin key counts as an API key."""
    settings = _settings(request)
    if settings.api_key and not _presents(request, *settings.api_keys, *settings.admin_keys):
        raise _unauthorised("API key")


async def require_admin(request: Request) -> None:
    """For changing documents and seeing single requests: the strongest key there is, or with none a local client."""
    settings = _settings(request)
    if not settings.admin_key:
        require_reader(request)
    elif not _presents(request, *settings.admin_keys):
        if _presents(request, *settings.api_keys):
            raise HttpError(403, "admin_key_required", "This needs the admin key, not the API key.")
        raise _unauthorised("admin key")


def require_reader(request: Request) -> None:
    """For reading documents: either key, or a local client if there is no API key. Any thread may call it."""
    settings = _settings(request)
    if _presents(request, *settings.api_keys, *settings.admin_keys):
        return
    if settings.api_key:
        raise _unauthorised("API key")
    if not _is_local(request):
        message = "Without a key, this answers only on the server's own machine. See --api-key and --admin-key."
        raise HttpError(403, "local_clients_only", message)


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _settings(request: Request) -> ServerSettings:
    settings: ServerSettings = request.app.state.settings.server
    return settings


def _unauthorised(key_name: str) -> HttpError:
    message = f"The {key_name} is missing or wrong. Send it as the header 'Authorization: Bearer KEY'."
    return HttpError(401, "invalid_api_key", message)


def _presents(request: Request, *keys: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = token.strip().encode("latin-1")
    return scheme.lower() == "bearer" and any(compare_digest(offered, key.encode()) for key in keys)


def _is_local(request: Request) -> bool:
    """A web page can make the user's browser call loopback; then Host or Origin names the page's site."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    try:
        host_name = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    from_loopback = request.client is not None and is_loopback(request.client.host)
    return from_loopback and is_loopback(host_name) and origin in (None, f"http://{host}", f"https://{host}")
