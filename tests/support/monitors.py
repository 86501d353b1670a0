"""A real Prometheus and a real OpenSearch on loopback, and a reader for the text of /metrics."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.programs import require
from support.server import Endpoint, wait_for

# A small heap and only the quick compiler: the node lives for seconds.
_JVM_OPTIONS = """
-Xms256m
-Xmx256m
-XX:+UseSerialGC
-XX:TieredStopAtLevel=1
-XX:-UsePerfData
-javaagent:agent/opensearch-agent.jar
-Djava.io.tmpdir=${OPENSEARCH_TMPDIR}
"""
_LOG_TO_CONSOLE = """
appender.console.type = Console
appender.console.name = console
rootLogger.level = warn
rootLogger.appenderRef.console.ref = console
"""


class Scrape:
    """`scrape(name, **labels)` is the value of the one series that has those labels."""

    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        (sample,) = self.select(name, **labels)
        return sample.value

    def select(self, name, **labels):
        return [sample for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()]

    def series(self):
        return {(sample.name, frozenset(sample.labels.items())) for sample in self.samples}


class Prometheus(Endpoint):
    def query(self, expression):
        """(labels, value) of each series in the result."""
        reply = self.get("/api/v1/query", params={"query": expression}).json()
        assert reply["status"] == "success", reply
        return [(series["metric"], float(series["value"][1])) for series in reply["data"]["result"]]


@contextmanager
def running_prometheus(target_port, api_key):
    program = require("prometheus")
    job = {
        "job_name": "tokenmill",
        "scrape_interval": "1s",
        "authorization": {"credentials": api_key},
        "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
        with _running([program, *flags], folder) as (process, until):
            prometheus = Prometheus()
            listeners = until(lambda: [each for each in process.net_connections() if each.status == "LISTEN"])
            prometheus.port = listeners[0].laddr.port
            until(lambda: prometheus.get("/-/ready").is_success)
            yield prometheus


@contextmanager
def running_opensearch():
    program = require("opensearch")
    # Not under pytest's folder, which only its owner may enter: OpenSearch refuses to run as root.
    account = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _configure_opensearch(folder)
        for path in [folder, *folder.rglob("*")] if account else []:
            shutil.chown(path, "nobody")
        variables = {"OPENSEARCH_PATH_CONF": str(folder / "config"), "OPENSEARCH_TMPDIR": name}
        with _running([program], folder, env=os.environ | variables, **account) as (_, until):
            ports_file = folder / "logs/http.ports"
            until(ports_file.exists)
            cluster = Endpoint()
            cluster.port = int(ports_file.read_text().strip().rpartition(":")[2])
            until(lambda: cluster.get("/_cluster/health", params={"wait_for_status": "green"}).is_success)
            yield cluster


def _configure_opensearch(folder):
    settings = {
        "discovery.type": "single-node",
        "network.host": "127.0.0.1",
        "http.port": 0,
        "transport.port": 0,
        "node.portsfile": True,
        "path.data": str(folder / "data"),
        "path.logs": str(folder / "logs"),
        "cluster.routing.allocation.disk.threshold_enabled": False,  # a nearly full disk would make it read-only
    }
    config = folder / "config"
    config.mkdir()
    (config / "opensearch.yml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in settings.items()))
    (config / "jvm.options").write_text(_JVM_OPTIONS)
    (config / "log4j2.properties").write_text(_LOG_TO_CONSOLE)


@contextmanager
def _running(command, folder, **options):
    """Gives the process, and a `wait_for` that fails with the program's output as soon as it exits."""
    log_path = folder / "output.log"
    with log_path.open("w") as log:
        process = psutil.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    def until(condition):
        def check():
            assert process.poll() is None, f"{command[0]} exited:\n{log_path.read_text()}"
            return condition()

        return wait_for(check, f"{command[0]} to start")

    try:
        yield process, until
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()
