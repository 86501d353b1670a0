"""The short form of benchmarks/soak."""

import subprocess
import sys

from support.models import write_tiny_llama
from support.server import environment


def test_overload_loses_and_leaks_nothing(tiny_model, tmp_path, pytestconfig):
    soak, other_model = pytestconfig.rootpath / "benchmarks" / "soak", write_tiny_llama(tmp_path, seed=1)
    command = [sys.executable, soak, tiny_model, other_model, "--seconds", "10", "--threads", "1"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| pass |" in result.stdout
