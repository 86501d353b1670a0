import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from support.telemetry import answer_from_documents, finished_request, still_model
from tokenmill.telemetry import history
from tokenmill.telemetry.reports import Scope
from tokenmill.telemetry.uplink import Dispatch
from tokenmill.types.sampling import SamplingParams

DAY_S = 86_400
WEEK = Scope(window_s=7 * DAY_S)


def ids(telemetry, scope=WEEK, order="recent", outcome=None, limit=1000):
    return [request["id"] for request in telemetry.reports.requests(scope, order, outcome, limit)["requests"]]


def problem(telemetry):
    return telemetry.reports.stats(Scope())["history"]["problem"]


def test_after_a_restart_yesterday_s_slow_request_is_found_in_every_way(start_telemetry, tmp_path):
    before = start_telemetry(data_dir=tmp_path / "new" / "folder")
    before.record(finished_request(id="slow", ago_s=DAY_S, gaps_s=[0.02, 30.0]))
    before.record(finished_request(id="failed", ago_s=60, outcome="timeout"))
    before.record(finished_request(id="fresh"))
    before.close()

    after = start_telemetry(data_dir=tmp_path / "new" / "folder")
    assert after.reports.request("slow")["gaps_ms"] == [20, 30_000]
    assert ids(after, order="slowest", limit=1) == ["slow"]
    assert ids(after, Scope(window_s=600, until_unix=time.time() - DAY_S + 300)) == ["slow"]
    assert ids(after, outcome="timeout") == ["failed"]
    assert ids(after) == ["fresh", "failed", "slow"]
    assert after.reports.request("never") is None


def test_a_model_that_is_no_longer_served_keeps_its_history_and_its_setup(start_telemetry, tmp_path):
    before = start_telemetry(still_model("old", weights="F32"), data_dir=tmp_path)
    before.record(finished_request(model_name="old"))
    before.close()

    after = start_telemetry(data_dir=tmp_path)
    stats = after.reports.stats(Scope("old"))
    assert (stats["model_names"], stats["requests"]["ok"], stats["models"]) == (["mill", "old"], 1, [])
    assert stats["workload"]["setups"][0]["weights"] == "F32"
    assert after.reports.series(Scope("old"))["series"][0]["points"]["samples"]


def test_a_model_that_is_replaced_while_serving_has_both_setups(start_telemetry):
    model = still_model(weights="F32")
    telemetry = start_telemetry(model)
    model.info = still_model(weights="Q4").info
    telemetry.receive(Dispatch("", ((model.info, model.state),), ()))
    assert [setup["weights"] for setup in telemetry.reports.stats(Scope())["workload"]["setups"]] == ["F32", "Q4"]


def test_without_a_data_dir_nothing_is_written(start_telemetry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    telemetry = start_telemetry()
    telemetry.record(finished_request(id="kept"))
    assert ids(telemetry) == ["kept"]
    assert not list(tmp_path.iterdir())


def test_records_older_than_the_retention_go(start_telemetry):
    telemetry = start_telemetry(retention_days=1)
    telemetry.record(finished_request(id="expired", ago_s=2 * DAY_S))
    telemetry.record(finished_request(id="kept", ago_s=DAY_S / 2))
    assert ids(telemetry) == ["kept"]


def test_past_the_size_bound_the_oldest_records_go_and_the_file_stops_growing(start_telemetry, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_FILE_BYTES", 300_000)
    telemetry = start_telemetry(data_dir=tmp_path)
    for age in range(400, 0, -1):
        telemetry.record(finished_request(id=str(age), ago_s=100 * age, gaps_s=[0.001] * 1000))
        if age % 10 == 1:
            kept = ids(telemetry)
    telemetry.close()
    assert 30 < len(kept) < 75
    assert kept == [str(age) for age in range(1, len(kept) + 1)]
    assert (tmp_path / history.FILE_NAME).stat().st_size < 400_000


def test_huge_numbers_from_a_client_do_not_break_the_store(start_telemetry):
    telemetry = start_telemetry()
    telemetry.record(finished_request(id="huge", params=SamplingParams(max_tokens=10**40, top_k=10**40)))
    assert telemetry.reports.request("huge")["max_tokens"] == 2**31 - 1


@pytest.mark.parametrize(
    ("param", "kept"),
    [("messages[0].größe", "messages[0].größe"), ("x" * 10**6, "x" * 79 + "…"), ("a\ud800\0\nb", "a���b")],
    ids=["plain", "long", "not printable"],
)
def test_a_field_that_a_client_named_is_kept_as_short_text(start_telemetry, param, kept):
    telemetry = start_telemetry()
    telemetry.record(finished_request(id="refused", outcome="validation", error_param=param))
    assert telemetry.reports.request("refused")["error_param"] == kept


def test_a_request_is_found_by_the_end_of_its_id_unless_another_has_that_id(start_telemetry):
    telemetry = start_telemetry()
    for request_id in ("cmpl-0123456789", "gen-0123456789", "3456789a", "gen-3456789a"):
        telemetry.record(finished_request(id=request_id))
    asked = ["23456789", "l-0123456789", "3456789a", "3456789", "01234567", "%_______"]
    found = [request and request["id"] for request in map(telemetry.reports.request, asked)]
    assert found == ["gen-0123456789", "cmpl-0123456789", "3456789a", None, None, None]


def run_sql(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)


def overwrite_after_first_page(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: run_sql(path, "PRAGMA user_version = 99"), "a newer Tokenmill wrote it in format 99"),
        (lambda path: run_sql(path, "PRAGMA application_id = 7"), "another program's database"),
        (lambda path: path.write_bytes(b"not a database " * 100), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "malformed"),
        (overwrite_after_first_page, "malformed"),
    ],
    ids=["newer", "foreign", "garbage", "truncated", "damaged inside"],
)
def test_an_unusable_file_is_reported_and_left_alone(start_telemetry, tmp_path, caplog, damage, cause):
    start_telemetry(data_dir=tmp_path).close()
    path = tmp_path / history.FILE_NAME
    damage(path)
    damaged = path.read_bytes()

    telemetry = start_telemetry(data_dir=tmp_path)
    telemetry.record(finished_request(id="served"))
    assert ids(telemetry) == ["served"]
    message = problem(telemetry)
    assert cause in message
    assert str(path) in message
    assert caplog.messages.count(message) == 1
    telemetry.close()
    assert path.read_bytes() == damaged


def test_a_data_dir_that_cannot_be_made_is_reported(start_telemetry, tmp_path):
    (tmp_path / "file").touch()
    telemetry = start_telemetry(data_dir=tmp_path / "file" / "folder")
    telemetry.record(finished_request(id="served"))
    assert ids(telemetry) == ["served"]
    assert "Not a directory" in problem(telemetry)


def test_a_full_disk_loses_no_record(tmp_path):
    with closing(history.History(tmp_path, 7)) as store:
        store.read(lambda db: db.execute("PRAGMA max_page_count = 1"))  # SQLite then fails as it does on a full disk
        store.add("requests", {"id": "big", "ended_unix": time.time(), "gaps_ms": bytes(100_000)})
        assert store.read(lambda db: db.execute("SELECT id FROM requests").fetchall()) == [("big",)]
        assert "disk is full" in store.status()["problem"]
        assert not store.status()["persistent"]


def test_a_file_that_is_swapped_while_in_use_is_reported_and_neither_is_harmed(tmp_path):
    path = tmp_path / history.FILE_NAME
    history.History(tmp_path / "other", 7).close()
    with closing(history.History(tmp_path, 7)) as store:
        store.add("requests", {"id": "before", "ended_unix": time.time()})
        store.flush()
        old = path.rename(tmp_path / "old")
        (tmp_path / "other" / history.FILE_NAME).rename(path)
        store.add("requests", {"id": "after", "ended_unix": time.time()})
        assert store.read(lambda db: db.execute("SELECT id FROM requests").fetchall()) == [("after",)]
        assert "history.sqlite3 was replaced" in store.status()["problem"]
        assert not store.status()["persistent"]
    for file, expected in ((old, [("before",)]), (path, [])):
        with closing(sqlite3.connect(file)) as connection:
            assert connection.execute("SELECT id FROM requests").fetchall() == expected


def test_an_emptied_file_is_begun_anew_with_a_warning(tmp_path, caplog):
    history.History(tmp_path, 7).close()
    assert not caplog.messages
    (tmp_path / history.FILE_NAME).write_bytes(b"")
    with closing(history.History(tmp_path, 7)) as store:
        assert store.status()["persistent"]
    assert "history.sqlite3 is empty" in caplog.text


def test_a_file_that_is_locked_for_a_while_catches_up_and_counts_what_it_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_WAITING_ROWS", 2)
    with closing(history.History(tmp_path, 7)) as store:
        with closing(sqlite3.connect(tmp_path / history.FILE_NAME)) as backup:
            backup.execute("BEGIN IMMEDIATE")
            for name in "abc":
                store.add("requests", {"id": name, "ended_unix": time.time()})
            store.flush()
        assert store.read(lambda db: db.execute("SELECT id FROM requests").fetchall()) == [("a",), ("b",)]
        assert (store.status()["dropped_rows"], store.status()["problem"]) == (1, None)


def test_a_listed_request_keeps_its_longest_gap_in_the_short_profile(start_telemetry):
    telemetry = start_telemetry()
    telemetry.record(finished_request(gaps_s=[0.001] * 998 + [0.5]))
    (listed,) = telemetry.reports.requests(WEEK, "recent", None, 10)["requests"]
    assert listed["gap_profile_ms"] == [1] * 39 + [500]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_history_in_an_older_format_keeps_its_records_and_takes_new_ones(start_telemetry, tmp_path, version):
    run_sql(tmp_path / history.FILE_NAME, (Path(__file__).parent / f"history-version-{version}.sql").read_text())
    for run in ("first", "second"):
        telemetry = start_telemetry(data_dir=tmp_path, retention_days=3650)
        telemetry.record(finished_request(id=run, retrieval=answer_from_documents({"decode": 2}), error_param="n"))
        old = telemetry.reports.request("old")
        assert (old["queue_ms"], old["gaps_ms"], old["timings"], old["drafted_tokens"]) == (2000, [10], None, 0)
        assert (old["load_ms"], old["key_name"], old["user"]) == (0, None, None)
        assert old.keys() == telemetry.reports.request(run).keys()
        assert (old["error_param"], telemetry.reports.request(run)["error_param"]) == (None, "n")
        then = Scope(window_s=5, until_unix=old["ended_unix"] + 1)
        assert telemetry.reports.stats(then)["workload"]["setups"][0]["weights"] == "Q8"
        assert 3 in telemetry.reports.series(then)["series"][0]["points"]["running"]
        assert telemetry.reports.request("first")["timings"]["decode"]["current"] == 2
        assert problem(telemetry) is None
        telemetry.close()
