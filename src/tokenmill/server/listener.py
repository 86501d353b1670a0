"""The listening socket. It needs nothing heavy, so a busy port or a bad certificate is reported before loading."""

import errno
import resource
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.config.settings import ServerSettings
from tokenmill.errors import SettingsError

if TYPE_CHECKING:
    import ssl

BACKLOG = 2048
_SPARE_FILES = 256  # A quarter is for connections that are being refused, and the rest for logs, databases and models.
_STALLED_CLIENT_MS = 120_000
_REMEDIES = {
    errno.EADDRINUSE: "the port is already in use. Stop the program that holds it, or choose another with --port.",
    errno.EACCES: "permission denied. Choose a --port above 1023.",
    errno.EADDRNOTAVAIL: "this machine has no such address. Try --host 127.0.0.1, or 0.0.0.0 for every interface.",
}


@dataclass(frozen=True)
class Room:
    """Says how the limit on open files is divided."""

    connections: int
    refusals: int  # A connection past the limit needs a descriptor too, for as long as it takes to send it a 503.
    first_reserved_descriptor: int  # No connection keeps a descriptor from this one up.


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect while the models load wait in the backlog and are answered as soon as they can be."""
    try:
        listener = _bind(host, port)
    except (OSError, UnicodeError) as error:
        remedy = _REMEDIES.get(getattr(error, "errno", 0), f"{error}. Check --host and --port.")
        raise SettingsError(f"Cannot listen on {host}:{port}: {remedy}") from None
    # Connections inherit both options. The second drops a client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_MS)
    return listener


def url_of(listener: socket.socket, *, tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def tls_context(settings: ServerSettings) -> "ssl.SSLContext | None":
    if settings.tls_cert is None:
        return None
    import ssl

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without the empty password, OpenSSL would prompt for one.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = " and ".join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
        unusable = "they must be a PEM certificate and its own key, without a passphrase"
        reason = unusable if isinstance(error, ssl.SSLError) else error.strerror
        raise SettingsError(f"Cannot use {files} for --tls-cert and --tls-key: {reason}.") from None
    return context


def make_room_for(connections: int) -> Room:
    """Raises the limit on open files as far as is needed and allowed, and gives what fits under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        soft = sys.maxsize
    wanted = 2 * connections + _SPARE_FILES  # This lets as many be refused at once as are served.
    raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if raised > soft:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    spare = min(_SPARE_FILES, soft // 2)
    for_sockets = soft - spare * 3 // 4
    fitting = min(connections, soft - spare)
    return Room(fitting, for_sockets - fitting, first_reserved_descriptor=for_sockets)


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    every_interface = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=every_interface)
