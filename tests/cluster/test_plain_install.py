"""Without the extras, the server needs neither Ray nor PyTorch. With them, it still imports neither."""

import re
import sys
import tomllib
from pathlib import Path

from support.server import run_tokenmill, running_server


def test_neither_is_a_dependency():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert not [each for each in project["dependencies"] if re.match(r"ray|torch|triton|psycopg", each)]


def test_a_single_server_imports_neither(tiny_model):
    command = (sys.executable, "-X", "importtime", "-m", "tokenmill", "serve")
    with running_server(tiny_model, "--threads", 1, "--devices", "cpu", command=command) as server:
        assert server.post("/v1/completions", {"prompt": "Hi", "max_tokens": 2}).status_code == 200
        assert server.get("/metrics").status_code == server.get("/stats").status_code == 200
        imported = set(re.findall(r"^import time:.*\| +(\w+)", server.log(), re.MULTILINE))
    assert "uvicorn" in imported
    assert not imported & {"ray", "torch", "triton"}


def test_replicas_without_ray_name_the_extra(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None\n")
    result = run_tokenmill("serve", "any", "--replicas", 2, "--port", 0, env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode != 0
    assert 'pip install ".[cluster]"' in result.stderr
