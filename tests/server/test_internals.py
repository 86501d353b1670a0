"""A library whose internals have changed is refused, rather than patched to no effect."""

import asyncio
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import uvicorn
from packaging.requirements import Requirement
from packaging.version import Version
from uvicorn.protocols.http.h11_impl import H11Protocol

from support.server import PATIENCE_S, environment
from tokenmill.config.settings import ServerSettings
from tokenmill.errors import SettingsError
from tokenmill.server import lifecycle
from tokenmill.server.connection import Connection

# Only the check runs, or the command as far as the check: no changed Ray is ever started.
_CHANGED_RAY = """
import sys
from unittest.mock import patch
from tokenmill.cluster import run_cluster
from tokenmill.cluster.ray_serve.environment import prepare_environment
from tokenmill.cluster.ray_serve.internals import check_ray
from tokenmill.config.settings import Settings

prepare_environment(local=True)
check_ray()
sys.modules["tokenmill.cluster.launch"] = None
for target, value in [
    ("ray.serve._private.replica.Replica._on_initialized", lambda self: self.bind_another_way()),
    ("ray._private.node.Node.start_api_server", None),
    ("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
]:
    with patch(target, value):
        try:
            run_cluster(Settings(models=()), None, None)
        except Exception as error:
            print(type(error).__name__, error)
"""


@pytest.mark.parametrize("package", ["uvicorn", "ray"])
def test_the_next_minor_version_is_not_installed_untried(package):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cluster"])
    (allowed,) = [each.specifier for each in requirements if each.name == package]
    tested = Version(version(package))
    assert tested in allowed
    assert f"{tested.major}.{tested.minor + 1}.0" not in allowed


def test_a_changed_uvicorn_is_refused_with_all_that_has_changed(monkeypatch):
    monkeypatch.setattr(H11Protocol, "handle_events", lambda self: (self.conn, self.cycle, self.loop, self.send_400()))
    monkeypatch.delattr(uvicorn.Server, "capture_signals")
    with pytest.raises(SettingsError) as raised:
        lifecycle.serve_until_stopped(None, None, ServerSettings(), None, None, None)
    assert f"uvicorn {uvicorn.__version__} is not supported" in str(raised.value)
    assert "handle_events no longer uses _should_upgrade, send_400_response;" in str(raised.value)
    assert "Server.capture_signals is gone" in str(raised.value)


def test_every_method_of_uvicorn_s_that_is_overridden_is_checked():
    checked = {name for names in lifecycle.UVICORN_USES.values() for name in names}
    for ours, theirs in ((Connection, H11Protocol), (lifecycle._Server, uvicorn.Server)):
        overridden = vars(ours).keys() & vars(theirs).keys()
        assert overridden - checked <= {*dir(asyncio.Protocol), "__module__"}


def test_a_changed_ray_is_refused_before_it_is_started():
    command = [sys.executable, "-c", _CHANGED_RAY]
    run = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=PATIENCE_S)
    assert run.returncode == 0, run.stderr
    changes = ("no longer uses add_port_to_grpc_server", "Node.start_api_server is gone", "staying on loopback")
    for line, change in zip(run.stdout.splitlines(), changes, strict=True):
        assert line.startswith(f"SettingsError ray {version('ray')} is not supported")
        assert change in line
