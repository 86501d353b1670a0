"""A pytest plugin that starts the longest files first, so that no worker is left alone with one at the end."""

LONGEST = (  # by `--durations`
    "tests/model/test_real_models.py",
    "tests/backends/test_arm_kernels.py",
    "tests/cluster/",
    "tests/telemetry/exporters/opensearch/test_real_cluster.py",
    "tests/model/",
    "tests/backends/",
    "tests/parallel/",
    "tests/server/test_soak.py",
    "tests/engine/test_repeatability.py",
    "tests/server/dashboard/",
    "tests/bench/report/",
    "tests/cli/test_bench.py",
)


def pytest_collection_modifyitems(items):
    def rank(item):
        return next((place for place, prefix in enumerate(LONGEST) if item.nodeid.startswith(prefix)), len(LONGEST))

    items.sort(key=rank)
