"""`tokenmill predict` as a user runs it, on a folder that holds only a config."""

import json
import sys

import pytest

from support.server import run_tokenmill
from tokenmill.bench.results import load_results
from tokenmill.cli.programs import run_tokenmill as run_here
from tokenmill.config.settings_file import read_settings_file
from tokenmill.predict import calibration


def test_it_times_tunes_and_writes_a_report_that_is_marked(config_only, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calibration, "TIMING_S", 0)
    flags = (
        "--threads 1 --replicas 1 --max-context 64 --users 1,2 --requests 4 --input-tokens 16 --output-tokens 4 --json"
    )
    arguments = [f"small={config_only}", *flags.split(), "--slo", "ttft.mean<1h", "--tune", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["tokenmill", "predict", *arguments])
    with pytest.raises(SystemExit) as ending:
        run_here()
    printed = capsys.readouterr()
    assert ending.value.code == 0, printed.err

    results = load_results(tmp_path)
    assert json.loads(printed.out)["answer"]["users"] == results.answer.users == 2
    assert "random Q8 weights" in results.prediction.measured[0]
    assert any("--acceptance-rate" in sentence for sentence in results.prediction.assumed)
    assert len(list(tmp_path.glob("*.png"))) >= 5
    for file in tmp_path.iterdir():
        assert file.suffix == ".png" or "predict" in file.read_text(encoding="utf-8").lower(), file.name
    assert f"tokenmill serve small={config_only} " in printed.err
    assert "--weights Q4: 2 users" in printed.err
    assert read_settings_file(tmp_path / "tuned.toml").models[0].max_context == 64


@pytest.mark.parametrize(
    ("flags", "message"), [(["--tune"], "needs an objective"), (["--slo", "soon"], "--slo 'soon'")]
)
def test_a_mistake_is_reported_before_any_timing(config_only, tmp_path, flags, message):
    done = run_tokenmill("predict", config_only, *flags, cwd=tmp_path)
    assert done.returncode
    assert message in done.stderr
    assert "Timing" not in done.stderr
