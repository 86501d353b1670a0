"""`tokenmill doctor` passes a sound device, and names one that computes wrongly or fails."""

import re

import pytest
import typer
from typer.testing import CliRunner

from support.graphs import cuda
from tokenmill.cli.doctor import doctor
from tokenmill.errors import SettingsError
from tokenmill.llm.doctor import TRIALS


def run_doctor():
    app = typer.Typer()
    app.command()(doctor)
    result = CliRunner().invoke(app, [], catch_exceptions=False)
    return result.exit_code, re.findall(r"^(cpu|cuda:0) +(ok|FAILED)", result.stdout, re.MULTILINE), result.stdout


def test_a_machine_without_a_gpu_passes_and_is_told_why_it_has_none(monkeypatch):
    def find_gpus():
        raise SettingsError("The driver is too old.")

    monkeypatch.setattr("tokenmill.config.gpus.find_gpus", find_gpus)
    status, verdicts, text = run_doctor()
    assert (status, verdicts) == (0, [("cpu", "ok")] * len(TRIALS))
    assert "None can be used. The driver is too old." in text


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_faulty_gpu_is_named(monkeypatch, fault):
    """The wrong one leaves out the rotation of queries and keys, under the widest tolerance."""

    def turns(*_):
        if fault == "raises":
            raise RuntimeError("CUDA error: no kernel image")

    cuda()
    monkeypatch.setattr("tokenmill.llm.doctor.TRIALS", TRIALS[1:2])
    monkeypatch.setattr("tokenmill.backends.cuda.nodes.attention.Attention._turns", turns)
    status, verdicts, text = run_doctor()
    assert (status, verdicts) == (1, [("cpu", "ok"), ("cuda:0", "FAILED")])
    assert ("no kernel image" in text) == (fault == "raises")
    assert "Do not serve on cuda:0" in text
