"""What a report says of a prediction, a conversation, the server's diagnosis and a run of the first release."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest

from support.load_tests import WORKLOAD, level, record, results
from tokenmill.bench.commands import compare_runs, write_report
from tokenmill.bench.report.folder import Folder
from tokenmill.bench.results import Finding, Prediction, ServerView, dump_results, load_results
from tokenmill.errors import SettingsError

VERSION_1 = Path(__file__).with_name("results-version-1.json")


@pytest.fixture
def charts(monkeypatch):
    """Collects the charts instead of drawing them, which is slow and tested elsewhere."""
    drawn = []
    monkeypatch.setattr(Folder, "write_images", lambda _, some: drawn.extend(some))
    return drawn


def report(run, path):
    write_report(run, Folder(path, "", overwrite=False), as_json=False)
    return (path / "report.html").read_text(encoding="utf-8")


def test_a_prediction_is_marked_everywhere_and_compares_with_a_run_of_the_first_release(tmp_path, capsys, charts):
    run = results([level([record(), record(user=1)], users=2)])
    run.prediction = Prediction(measured=["The steps."], assumed=["The network."])
    run.levels[0].server_view = ServerView(requests=2, stages_s={})
    page = report(run, folder := tmp_path / "guess")
    for text in (page, capsys.readouterr().out):
        assert all(words in text for words in ("Predicted:", "Measured: The steps.", "Assumed: The network."))
        assert "nothing amiss" not in text
    assert [chart.title.endswith("(predicted)") for chart in charts] == [True] * 5
    for name in ("levels.csv", "requests.csv"):
        assert {row["predicted"] for row in csv.DictReader((folder / name).read_text().splitlines())} == {"True"}
    assert load_results(folder) == run

    compare_runs([VERSION_1, folder], tmp_path / "both", overwrite=False, as_json=True)
    (comparison,) = json.loads(capsys.readouterr().out)["comparisons"]
    assert comparison["predicted"] == [comparison["other"]] == ["guess (predicted)"]
    first_token = next(ratio for ratio in comparison["ratios"] if ratio["key"] == "ttft_s")
    assert first_token["ratio"] == pytest.approx(0.1 / load_results(VERSION_1).levels[0].ttft_s.p50)
    assert all("predicted" in chart.title for chart in charts[5:])


def test_turns_and_the_diagnosis_are_in_the_terminal_as_in_the_page(tmp_path, capsys, charts):
    workload = replace(WORKLOAD, turns=2, think_time_s=9)
    levels = [level([record(0, 0.25, turn=1), record(9, 0.75, turn=2)], users, workload=workload) for users in (1, 2)]
    finding = Finding(title="The cache is full", evidence="It held 99%.", advice="Raise --kv-cache-tokens.")
    for each in levels:
        each.server_view = ServerView(requests=2, stages_s={"queue": 0.125}, diagnosis=[finding])
    page = report(results(levels, workload), tmp_path)
    for text in (page, capsys.readouterr().out):
        assert all(words in text for words in ("Turn 2", "750 ms", "125 ms", *vars(finding).values()))
    assert [[point.y for point in line.points] for line in charts[-1].series] == [[0.25, 0.75]] * 2


def test_a_replay_compares_only_with_a_replay(tmp_path, charts):
    (path := tmp_path / "a.json").write_text(dump_results(results([level([record(user=None)], speed=2)])))
    with pytest.raises(SettingsError, match="by --users and a run by --speed"):
        compare_runs([VERSION_1, path], tmp_path / "both", overwrite=False, as_json=True)
