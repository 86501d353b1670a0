"""Sets Ray's environment variables. Ray reads most of them when it is imported, so this must come first."""

import os
import secrets

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, it works everywhere. Off, a new node listens on loopback only, and this process does not look
    # for its address by opening a socket to a public name server. A node that is joined keeps the address it has.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_BY_DEFAULT = {
    # Ray's own metrics would otherwise wake the process ten times a second.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
}
_LOCAL_BY_DEFAULT = {
    "RAY_worker_niceness": "0",  # The replicas are what the machine is there for.
    "RAY_enable_worker_prestart": "false",
    "RAY_prestart_worker_first_driver": "false",
    "RAY_enable_metrics_collection": "false",
    "RAY_worker_register_timeout_seconds": "180",  # A busy machine is slow to start processes.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_AUTH_MODE": "token",
}


def prepare_environment(*, local: bool) -> None:
    """Sets the variables. `local` says that Ray's processes will be children of this one."""
    os.environ.update(_ALWAYS)
    # With a token of its own, a local Ray shuts out the machine's other users and writes none to the home directory.
    local_defaults = _LOCAL_BY_DEFAULT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    for name, value in (_BY_DEFAULT | local_defaults if local else _BY_DEFAULT).items():
        os.environ.setdefault(name, value)
