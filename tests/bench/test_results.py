import json
from pathlib import Path

import pytest

from support.load_tests import level, record, results
from tokenmill.bench.analysis.figures import measure_level
from tokenmill.bench.report.folder import Folder
from tokenmill.bench.results import dump_results, load_results
from tokenmill.errors import SettingsError

# Written by the first release. Never regenerate them: every later release must open them.
VERSION_1 = Path(__file__).with_name("results-version-1.json")
VERSION_1_DOCUMENTS = Path(__file__).with_name("results-version-1-documents.json")


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def test_results_come_back_as_they_were_written(tmp_path):
    written = results([level([record(), record(1, error="timeout", error_message="[\n 1, 2\n]")])])
    (tmp_path / "results.json").write_text(dump_results(written), encoding="utf-8")
    assert load_results(tmp_path) == written


def test_a_first_version_file_opens_and_its_figures_follow_from_its_raw_times():
    (stored,) = load_results(VERSION_1).levels
    again = measure_level(stored.raw_requests, users=2, rate_per_s=None, ended_by="requests", client=stored.client)
    assert (stored.requests, stored.errors["overload"], stored.slo.outcome) == (4, 1, "missed")
    for key in ("ttft_s", "total_s", "latency_s", "itl_s", "system_tokens_per_s", "output_tokens_per_s"):
        assert getattr(again, key) == getattr(stored, key)


@pytest.mark.parametrize("file", [VERSION_1, VERSION_1_DOCUMENTS], ids=["chat", "documents"])
def test_every_key_of_the_first_version_is_still_read_and_written(file):
    """A key that was renamed would be passed over without a word, and its field would get the default."""
    again = json.loads(dump_results(load_results(file)))
    assert dict(leaves(json.loads(file.read_bytes()))).items() <= dict(leaves(again)).items()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 3', "Upgrade"),
        ('"version": 1', '"version": null', "damaged at version"),
        ('"tokenmill-bench"', '"other"', "not the results"),
        ('"levels": [', '"levels": [{},', "damaged at levels.0"),
        ('"users": 2', '"users": null', "damaged at levels.0.*users or a rate"),
        ('"timeout_s": 600.0', '"timeout_s": NaN', "damaged at workload.timeout_s"),
        ("\n}", "", "damaged, or not"),
    ],
)
def test_other_files_are_refused(tmp_path, old, new, words):
    (tmp_path / "results.json").write_text(VERSION_1.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(SettingsError, match=words):
        load_results(tmp_path)


def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    folder = Folder(tmp_path, "bench", overwrite=False)
    folder.write({"results.json": "first"})

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(SettingsError, match="No space left"):
        folder.write({"results.json": "second"})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"results.json": "first"}
