"""The timings of answers from documents, from the reply's figures to each place that shows them."""

import logging

import pytest

from support.monitors import Scrape
from support.telemetry import answer_from_documents, finished_request, still_model
from tokenmill.telemetry.logs import TextFormatter
from tokenmill.telemetry.reports import Scope
from tokenmill.telemetry.timings import RunningTimings
from tokenmill.types.observation import Timing

EIGHT = {
    "check_indexed_documents", "injest_and_index_documents", "hybrid_query_search", "index_and_retrieve",
    "process_input_data", "create_prompt", "process_raw_response", "overall",
}  # fmt: skip


def test_each_model_has_its_own_least_greatest_and_mean():
    running = RunningTimings()
    for seconds in (4, 1):
        running.add("mill", {"overall": seconds})
    assert running.add("other", {"overall": 50})["overall"] == Timing(50, 50, 50, 50)
    timings = running.add("mill", {"overall": 2.5, "reranking": 3})
    assert timings["overall"] == Timing(current=2.5, min=1, max=4, mean=2.5)
    assert timings["reranking"] == Timing(current=3, min=0, max=3, mean=1)
    assert timings.keys() >= EIGHT
    with pytest.raises(KeyError, match="ingest"):
        running.add("mill", {"ingest": 1})


def test_the_log_the_record_stats_and_metrics_agree(start_telemetry, caplog):
    caplog.set_level(logging.INFO)
    telemetry = start_telemetry(still_model(), still_model("other"))
    for index, seconds in enumerate((4, 1, 2.5)):
        retrieval = answer_from_documents({"create_prompt": seconds, "decode": 1}, telemetry.timings, num_hits=10**30)
        telemetry.record(finished_request(id=str(index), ago_s=10 - index, retrieval=retrieval))
    telemetry.record(finished_request(model_name="other"))
    expected = {"current": 2.5, "min": 1, "max": 4, "mean": 2.5}

    assert caplog.records[2].fields["timings"]["create_prompt"] == expected
    assert " timings.overall.max=5.0 " in TextFormatter().format(caplog.records[2])
    assert telemetry.reports.request("2")["timings"]["create_prompt"] == expected
    (stats,) = telemetry.reports.stats(Scope())["retrieval"]
    assert (stats["model_name"], stats["requests"]) == ("mill", 3)
    assert stats["timings"]["create_prompt"].items() >= expected.items()
    scrape, series = Scrape(telemetry.metrics().decode()), {"model_name": "mill", "stage": "create_prompt"}
    assert {key: scrape("tokenmill_retrieval_timing_seconds", statistic=key, **series) for key in expected} == expected
    assert scrape("tokenmill_retrieval_stage_seconds_sum", **series) == 7.5
