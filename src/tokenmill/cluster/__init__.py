"""Serves many replicas behind one address, on Ray Serve. This package is internal.

The serving process becomes a gateway. For each request it has Serve pass only a request id to a replica, because Ray's
own streams cost a remote call per token. The replica then claims the request over its own link to the gateway, and runs
it through the same app as a single server.
"""

import socket
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tokenmill.cluster.ray_serve.environment import prepare_environment
from tokenmill.cluster.ray_serve.internals import check_ray
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError

if TYPE_CHECKING:
    from tokenmill.cluster.launch import OnReady
    from tokenmill.server.reload import Reread

__all__ = ["run_cluster"]


def run_cluster(
    settings: Settings, listener: socket.socket, on_ready: "OnReady", reread: "Reread | None" = None
) -> None:
    """Serves until a graceful shutdown. `on_ready` gets the names and models of the first replicas."""
    if not find_spec("ray"):
        raise SettingsError('--replicas needs Ray. In the source folder, run: pip install ".[cluster]"')
    prepare_environment(local=not settings.ray_address)
    check_ray()
    from tokenmill.cluster.launch import launch

    launch(settings, listener, on_ready, reread)
