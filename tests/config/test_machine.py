"""Container limits, on a made-up /proc and /sys."""

import pytest

from tokenmill.config.machine import available_memory, usable_cores, worker_cores

V1_QUOTA, V1_PERIOD = "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "sys/fs/cgroup/cpu/cpu.cfs_period_us"
TOPOLOGY = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


def root_with(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    return folder


@pytest.mark.parametrize(
    ("visible", "files", "expected"),
    [
        (64, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        (64, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        (64, {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (64, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (64, {"proc/self/cgroup": "3:cpu,cpuacct:/docker/a", V1_QUOTA: "2000", V1_PERIOD: "1000"}, 2),
        (8, {"proc/self/cgroup": "3:cpu:/", V1_QUOTA: "-1", V1_PERIOD: "1000"}, 8),
        (3, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "800000 100000"}, 3),
        (4, {TOPOLOGY.format(cpu): f"{cpu % 2},{cpu % 2 + 2}" for cpu in range(4)}, 2),
    ],
)  # fmt: skip
def test_threads_follow_the_quota_the_affinity_mask_and_physical_cores(tmp_path, monkeypatch, visible, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(visible)), raising=False)
    assert usable_cores(root_with(tmp_path, files)) == expected


def test_workers_get_whole_cores_within_a_numa_node_and_share_when_they_must(tmp_path, monkeypatch):
    """Four cores of two threads each, numbered across two nodes in turn."""
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {TOPOLOGY.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    root = root_with(tmp_path, files | {f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}": "" for cpu in range(8)})
    assert [worker_cores(index, 2, root) for index in range(2)] == [[{0, 4}, {2, 6}], [{1, 5}, {3, 7}]]
    assert [worker_cores(index, 5, root) for index in (0, 3, 4)] == [[{0, 4}], [{3, 7}], [{0, 4}]]


def test_memory_is_the_containers_limit_less_what_it_cannot_give_up(tmp_path):
    files = {"sys/fs/cgroup/memory.max": "1000000", "sys/fs/cgroup/memory.stat": "anon 300000\nfile 600000"}
    assert available_memory(root_with(tmp_path, {"proc/self/cgroup": "0::/", **files})) == 700000
