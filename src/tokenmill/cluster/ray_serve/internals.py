"""Lists the internals of Ray that this package patches or overrides, and checks that Ray still uses them.

Some of the patches keep ports and requests off the network, so one that silently stopped working would do harm. The
gateway checks for the replicas too, since Ray refuses a node of another version.
"""

from importlib import import_module

from tokenmill.server.internals import Uses, require_uses, unsupported

_INSTALL_TARGET = ".[cluster]"
_SERVE_ROUTER = "ray.serve._private.router:AsyncioRouter"
_POLICY = "ray.serve.request_router:RequestRouter"

USES: Uses = {
    # environment.py
    "ray._private.services:get_node_ip_address": ["ENABLE_RAY_CLUSTER"],
    # runtime.py
    "ray._private.node:Node.start_head_processes": ["start_api_server", "start_monitor"],
    "ray._private.node:Node.start_ray_processes": ["start_log_monitor"],
    "ray._private.services:start_raylet": ["get_dashboard_dependency_error"],
    # Each of those must also still be where it is replaced.
    "ray._private.node:Node.start_api_server": [],
    "ray._private.node:Node.start_monitor": [],
    "ray._private.node:Node.start_log_monitor": [],
    "ray._private.utils:get_dashboard_dependency_error": [],
    # actor.py
    "ray.serve._private.replica:Replica._on_initialized": ["add_port_to_grpc_server"],
    "ray.serve._private.replica:add_port_to_grpc_server": [],
    "ray._common.tls_utils:add_port_to_grpc_server": [],
    # router.py
    f"{_SERVE_ROUTER}._route_and_send_request_once": ["on_request_routed", "on_request_completed"],
    f"{_SERVE_ROUTER}._process_finished_request": ["on_request_completed"],
    f"{_POLICY}._probe_queue_lens": ["queue_len_response_deadline_s"],
    f"{_POLICY}._choose_replicas_with_backoff": ["should_backoff"],
}


def check_ray() -> None:
    """Raises SettingsError if Ray has changed. Call it after `prepare_environment`, before Ray starts anything."""
    require_uses("ray", USES, _INSTALL_TARGET)
    if getattr(import_module("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", True):
        raise unsupported("ray", "its switch for staying on loopback has no effect", _INSTALL_TARGET)
