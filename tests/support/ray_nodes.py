"""A Ray cluster on loopback, whose nodes are children of one process. Run as a script, this is that process."""

import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil


@dataclass
class RayNodes:
    process: psutil.Process
    address: str
    environment: dict  # what a process needs to join


def replica_processes(root):
    """The replicas below a process, oldest first."""
    found = []
    for child in root.children(recursive=True):
        with suppress(psutil.Error):
            if "ServeReplica" in " ".join(child.cmdline()):
                found.append(child)
    return sorted(found, key=lambda child: child.create_time())


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def ray_nodes(count):
    """Each node has one core, and so room for one replica."""
    from support.server import PATIENCE_S, environment

    shared = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-P", __file__, str(count), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, env=environment(shared), **pipes) as process:
            try:
                address = process.stdout.readline().strip()
                assert address, "the Ray cluster did not start"
                yield RayNodes(psutil.Process(process.pid), address, shared)
            finally:
                process.stdin.close()
                process.wait(PATIENCE_S)


def _run_nodes(count, folder):
    from tokenmill.cluster.ray_serve.environment import prepare_environment
    from tokenmill.cluster.ray_serve.internals import check_ray

    prepare_environment(local=True)
    check_ray()
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from tokenmill.cluster.ray_serve.runtime import leave_out_side_processes

    leave_out_side_processes()

    def start(tries=3, **options):
        resources = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 * 2**20}
        ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
        try:
            return Node(RayParams(temp_dir=folder, **resources, **ports, **options), head=not options)
        except Exception:  # Ray gives a node a fixed 30 s to start, which a crowded machine can miss
            if tries == 1:
                raise
            return start(tries - 1, **options)

    nodes = [start()]
    nodes += [start(gcs_address=nodes[0].gcs_address) for _ in range(count - 1)]
    print(nodes[0].gcs_address, flush=True)
    sys.stdin.read()
    for child in psutil.Process().children(recursive=True):  # Ray's own clean-up leaves its agents for a minute
        with suppress(psutil.NoSuchProcess):
            child.kill()


if __name__ == "__main__":
    _run_nodes(int(sys.argv[1]), sys.argv[2])
