import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from support.server import wait_for
from support.telemetry import finished_request, still_model
from tokenmill.telemetry.database import sample_row
from tokenmill.telemetry.history import History
from tokenmill.telemetry.reports import Reports, Scope
from tokenmill.telemetry.roster import Roster
from tokenmill.telemetry.sampler import Sampler
from tokenmill.types.observation import EngineSnapshot


def test_a_failing_sink_harms_neither_the_caller_nor_other_sinks(start_telemetry, caplog, monkeypatch):
    def fail(*_):
        raise OSError("the sink is broken")

    records, samples, closed = [], [], []
    broken = SimpleNamespace(on_request=fail, on_sample=fail, close=fail)
    sound = SimpleNamespace(on_request=records.append, on_sample=samples.append, close=lambda: closed.append(True))
    telemetry = start_telemetry()
    monkeypatch.setattr(telemetry, "_sinks", [broken, sound])
    record = finished_request()
    telemetry.record(record)
    wait_for(lambda: samples, "a sample")
    telemetry.close()
    assert (records, samples[0].model_name, closed) == ([record], "mill", [True])
    assert "the sink is broken" in caplog.text


def test_a_sample_holds_what_happened_since_the_one_before(monkeypatch):
    clock = iter([10.0, 12.0, 13.0])
    monkeypatch.setattr("tokenmill.telemetry.sampler.now", lambda: next(clock))
    model = still_model()
    model.state = EngineSnapshot(generation_tokens_total=100, preemptions_total=5)
    sampler = Sampler(model)
    model.state = EngineSnapshot(generation_tokens_total=112, prefill_tokens_total=50, preemptions_total=6, waiting=3)
    busy, idle = sampler.take(), sampler.take()
    row = sample_row(busy)
    assert (busy.generation_tokens_per_s, busy.prompt_tokens_per_s) == (6, 25)
    assert (row["preemptions"], row["pending"]) == (1, 3)
    assert (idle.generation_tokens_per_s, idle.start_unix) == (0, busy.end_unix)


def test_a_long_series_is_merged_into_peaks_of_levels_and_means_of_rates():
    model = still_model()
    idle = sample_row(Sampler(model).take())
    start = time.time() // 10 * 10 - 1200
    with closing(History(None, 7)) as history:
        for second in range(1200):
            spike = {"pending": 9, "generation_tokens_per_s": 50} if second == 345 else {}
            history.add("samples", idle | spike | {"start_unix": start + second - 1, "end_unix": start + second})
        report = Reports(history, Roster([model])).series(Scope(window_s=1200, until_unix=start + 1200))
    points = report["series"][0]["points"]
    assert (report["point_seconds"], points["samples"]) == (10, [10] * 120)
    assert points["pending"] == [0] * 34 + [9] + [0] * 85
    assert points["generation_tokens_per_s"][34] == pytest.approx(5)
