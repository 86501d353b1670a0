"""The listening socket. It needs nothing heavy, so a busy port is reported before any model is loaded."""

import errno
import socket

from tokenmill.errors import SettingsError

BACKLOG = 2048
_STALLED_CLIENT_MS = 120_000
_REMEDIES = {
    errno.EADDRINUSE: "the port is already in use. Stop the program that holds it, or choose another with --port.",
    errno.EACCES: "permission denied. Choose a --port above 1023.",
    errno.EADDRNOTAVAIL: "this machine has no such address. Try --host 127.0.0.1, or 0.0.0.0 for every interface.",
}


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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    every_interface = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=every_interface)
