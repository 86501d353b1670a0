import random
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import UTC, date, datetime

import pytest

from support.telemetry import finished_request
from tokenmill.telemetry.ledger import FILE_NAME, Ledger, read_report
from tokenmill.telemetry.reports import Scope
from tokenmill.types.usage import Usage, UsageQuery

DAY_S = 86_400
NEW_YEAR = datetime(2030, 1, 1, tzinfo=UTC).timestamp()
EVERYTHING = UsageQuery()


def used(key_name="sales", output_tokens=5, **record):
    return finished_request(key_name=key_name, usage=Usage(1, 10, 4, output_tokens, 0.25), **record)


def requests_in(ledger):
    return ledger.report(EVERYTHING)["total"]["requests"]


def test_usage_outlives_a_restart_the_retention_and_the_history_s_file(start_telemetry, tmp_path):
    for _ in range(2):
        telemetry = start_telemetry(data_dir=tmp_path, retention_days=1)
        telemetry.record(used(ago_s=400 * DAY_S))
        telemetry.record(finished_request(key_name="sales", outcome="overload", ago_s=400 * DAY_S))
        assert telemetry.reports.stats(Scope(window_s=500 * DAY_S))["requests"]["total"] == 0
        telemetry.close()
        (tmp_path / "history.sqlite3").unlink()
    assert read_report(tmp_path, EVERYTHING)["total"] == Usage(2, 20, 8, 10, 0.5)._asdict()


@pytest.mark.parametrize("on_disk", [True, False])
def test_any_choice_adds_up_to_its_records_however_much_is_written_yet(tmp_path, on_disk):
    draw, ledger, expected = random.Random(0), Ledger(tmp_path if on_disk else None), Counter()
    for _ in range(200):
        day, key, model, tokens = draw.randrange(4), draw.choice("abc"), draw.choice("xy"), draw.randrange(99)
        ledger.add(used(key, tokens, model_name=model, start_unix=NEW_YEAR + (day + draw.random() * 0.99) * DAY_S))
        if draw.random() < 0.03:
            ledger.flush()
        if model == "x" and day in (1, 2):
            expected[key] += tokens
    report = ledger.report(UsageQuery(None, "x", date(2030, 1, 2), date(2030, 1, 3), ["key"]))
    assert [(row["key_name"], row["output_tokens"]) for row in report["usage"]] == sorted(expected.items())
    assert (report["total"]["output_tokens"], report["persistent"]) == (expected.total(), on_disk)
    assert len(ledger.report(EVERYTHING)["usage"]) == 4 * 3 * 2


def test_a_request_belongs_to_the_day_on_which_it_ended():
    ledger = Ledger(None)
    ledger.add(used(start_unix=NEW_YEAR - 1, prefill_s=2))
    assert ledger.report(EVERYTHING)["usage"][0]["day"] == "2030-01-01"


def set_pragma(path, pragma):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA {pragma}")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: set_pragma(path, "user_version = 99"), "a newer Tokenmill wrote it in format 99"),
        (lambda path: set_pragma(path, "application_id = 7"), "another program's database"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cut short"),
    ],
    ids=["newer", "foreign", "truncated"],
)
def test_an_unusable_file_is_left_alone_and_nothing_is_lost_once_it_is_mended(tmp_path, caplog, damage, cause):
    ledger, path = Ledger(tmp_path), tmp_path / FILE_NAME
    ledger.add(used())
    ledger.flush()
    sound = path.read_bytes()
    damage(path)
    damaged = path.read_bytes()
    for _ in range(2):
        ledger.add(used())
        ledger.flush()
    report = ledger.report(EVERYTHING)
    assert cause in report["problem"]
    assert (report["total"]["requests"], report["persistent"]) == (2, False)
    assert (caplog.messages, path.read_bytes()) == ([report["problem"]], damaged)

    path.write_bytes(sound)
    ledger.flush()
    assert (read_report(tmp_path, EVERYTHING)["total"]["requests"], ledger.report(EVERYTHING)["problem"]) == (3, None)


def test_a_deleted_file_is_begun_anew_with_a_warning(tmp_path, caplog):
    ledger = Ledger(tmp_path)
    for _ in range(2):
        ledger.add(used())
        ledger.flush()
        assert requests_in(ledger) == 1
        (tmp_path / FILE_NAME).unlink()
    assert caplog.text.count("was deleted or emptied") == 1


def test_what_could_not_be_written_by_the_end_is_in_the_log(tmp_path, caplog):
    (tmp_path / "file").touch()
    ledger = Ledger(tmp_path / "file" / "folder")
    ledger.add(used())
    ledger.close()
    assert (caplog.records[-1].fields["key_name"], caplog.records[-1].fields["output_tokens"]) == ("sales", 5)


def test_format_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        connection.executescript("""
            PRAGMA application_id = 1414221141;
            PRAGMA user_version = 1;
            CREATE TABLE usage (
                day TEXT, key_name TEXT, model_name TEXT, requests INTEGER, prompt_tokens INTEGER,
                cached_tokens INTEGER, output_tokens INTEGER, engine_s REAL, PRIMARY KEY (day, key_name, model_name)
            ) WITHOUT ROWID;
            INSERT INTO usage VALUES ('2030-01-01', 'sales', 'mill', 1, 2, 3, 4, 5.0);
        """)
    ledger = Ledger(tmp_path)
    ledger.add(used(start_unix=NEW_YEAR))
    ledger.close()
    names = {"day": "2030-01-01", "key_name": "sales", "model_name": "mill"}
    assert read_report(tmp_path, EVERYTHING)["usage"] == [names | Usage(2, 12, 7, 9, 5.25)._asdict()]
