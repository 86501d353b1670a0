"""Starts a private Ray, or joins a cluster."""

import logging
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import ray
from ray._private import utils as ray_utils
from ray._private.node import Node
from ray.exceptions import RayError

from tokenmill.cluster.sizing import Sizing, sizing_of
from tokenmill.config.machine import usable_cores
from tokenmill.config.settings import MAX_REPLICAS, Settings
from tokenmill.errors import EngineError, SettingsError

# This is about the least that Ray accepts, and only request ids and hashes pass through it.
_OBJECT_STORE_BYTES = 80 * 2**20
_CONNECT_TIMEOUT_S = 10


@contextmanager
def running_ray(settings: Settings) -> Iterator[Sizing]:
    _adopt_logs()
    # The default place for temporary files may be too long a path for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="tokenmill-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        try:
            yield _join(settings, settings.ray_address) if settings.ray_address else _start(settings, folder)
        finally:
            ray.shutdown()


def node_address() -> str:
    """Returns the address at which the other nodes reach this one."""
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def leave_out_side_processes() -> None:
    """Keeps a node that this process starts from running more than Serve needs.

    Even with the dashboard and usage statistics off, Ray's API server asks three clouds' metadata services where it
    is, and reports to Ray's makers that statistics are off. There is no switch for that. `check_ray` makes sure
    that these stubs take effect.
    """
    for starter in ("start_api_server", "start_monitor", "start_log_monitor"):
        _stub(Node, starter, None)
    # The node's agent then runs as in a minimal installation: without two ports, and in a fraction of the time.
    _stub(ray_utils, "get_dashboard_dependency_error", ImportError("left out"))


def _stub(owner: object, name: str, result: object) -> None:
    setattr(owner, name, lambda *_, **__: result)


def _start(settings: Settings, folder: str) -> Sizing:
    leave_out_side_processes()
    cores = [usable_cores()]
    try:
        ray.init(
            "local",
            # Ray is told of enough cores for any number of replicas, which then share the real ones.
            num_cpus=sizing_of(settings, cores, has_gpus=False).cores * MAX_REPLICAS,
            resources={"TPU": 0},  # To look for a TPU, Ray may ask a cloud's metadata service.
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            configure_logging=False,
            log_to_driver=False,
            _temp_dir=folder,
        )
    except Exception as error:  # Ray raises a plain Exception here.
        raise EngineError(f"Ray did not start, perhaps because the machine is too busy: {error}") from None
    gpus = _usable_gpus()
    sizing = sizing_of(settings, cores, has_gpus=gpus > 0)
    needed = sizing.gpus * sizing.min_replicas
    if needed > gpus:
        raise SettingsError(
            f"The replicas need {needed} GPUs, and this machine has {gpus} that they can use. "
            "Lower --replicas, choose other --devices, or join a cluster with --ray-address."
        )
    return sizing


def _join(settings: Settings, address: str) -> Sizing:
    try:
        _knock(address)
        ray.init(address, configure_logging=False, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise SettingsError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. --ray-address takes auto or the "
            "head's HOST:PORT, and this machine must be one of the cluster's nodes (`ray start`)."
        ) from None
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    cores_by_node = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    return sizing_of(settings, cores_by_node, has_gpus=_usable_gpus() > 0)


def _knock(address: str) -> None:
    """Fails at once if nothing listens at the address, which Ray would keep trying for minutes."""
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not (host and port.isdigit() and int(port) < 2**16) or "/" in host:
            raise ValueError("it is no address")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()


def _usable_gpus() -> int:
    """Counts the cluster's GPUs, or none if the `cuda` extra is missing here, since all nodes are alike."""
    return int(ray.cluster_resources().get("GPU", 0)) if find_spec("triton") else 0


def _adopt_logs() -> None:
    """Sends Ray's errors to the server's log, so that they come in its format."""
    for name in ("ray", "ray.serve"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.setLevel(logging.ERROR)
        logger.propagate = True
