"""Finds the cores and memory that this process may really use, which in a container is less than it can see."""

import math
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# A server's engine waits at most this long for a busy Python thread to give up the GIL. The default is 5 ms.
GIL_SWITCH_S = 0.001


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the physical cores within the affinity mask and the CPU quota.

    The count must not be too high, because one thread too many makes all the others wait for it.
    """
    cores = len(_physical_cores(root)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count(logical=False) or 1
    for group in _control_groups(root, "cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def worker_cores(index: int, workers: int, root: Path = Path("/")) -> list[set[int]]:
    """Returns the physical cores of one of several workers, each as the set of its hardware threads.

    Workers get neighbouring cores, so each stays within a NUMA node if their number allows. If there are fewer cores
    than workers, the workers share them.
    """
    cores = sorted(_physical_cores(root), key=lambda core: (_numa_node(root, min(core)), min(core)))
    if workers > len(cores):
        return [cores[index % len(cores)]]
    return cores[len(cores) * index // workers : len(cores) * (index + 1) // workers]


def available_memory(root: Path = Path("/")) -> int:
    """Returns how many more bytes can be allocated, within the container's limit and `ulimit -v`."""
    available = physical_memory(root)
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        available = min(available, address_space - psutil.Process().memory_info().vms)
    return max(0, available)


def physical_memory(root: Path = Path("/")) -> int:
    """Returns how many more bytes can be touched before the kernel kills a process, within the container's limit."""
    available: int = psutil.virtual_memory().available
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # The group's own usage figure includes file pages, which it would give up on demand.
            usage = dict(line.split()[:2] for line in _read(group / "memory.stat").splitlines())
            available = min(available, int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(0, available)


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _physical_cores(root: Path) -> list[set[int]]:
    cores: dict[str | int, set[int]] = {}
    for cpu in os.sched_getaffinity(0):
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, set()).add(cpu)
    return list(cores.values())


def _numa_node(root: Path, cpu: int) -> int:
    nodes = (root / f"sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*")
    return next((int(node.name.removeprefix("node")) for node in nodes), 0)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, any of which may set the limit, in cgroups v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
