"""Each condition's borders, on made-up history. tests/server/test_monitoring_live.py provokes them for real."""

import time
from contextlib import closing

import pytest

from support.telemetry import answer_from_documents, finished_request, still_model
from tokenmill.telemetry.database import request_row, sample_row
from tokenmill.telemetry.documents import request_document
from tokenmill.telemetry.history import History
from tokenmill.telemetry.reports import Reports, Scope
from tokenmill.telemetry.roster import Roster
from tokenmill.telemetry.sampler import Sampler
from tokenmill.telemetry.viewer import ADMIN, Viewer


def findings(samples=({},), requests=(), viewer=ADMIN):
    """The diagnosis of a minute whose samples differ from idle ones as given."""
    models = [still_model(), still_model("bystander")]
    idle = sample_row(Sampler(models[0]).take())
    with closing(History(None, 7)) as history:
        history.note_served([model.info for model in models])
        for index, sample in enumerate(samples):
            end_unix = time.time() - 50 + 45 * index / max(1, len(samples) - 1)
            history.add("samples", idle | sample | {"start_unix": end_unix - 1, "end_unix": end_unix})
        for request in requests:
            record = finished_request(**request)
            history.add("requests", request_row(request_document(record), record))
        found = Reports(history, Roster(models)).stats(Scope(window_s=60, viewer=viewer))["diagnosis"]
    assert all(finding["model_name"] == "mill" for finding in found)
    return {finding["condition"]: f"{finding['title']}. {finding['evidence']} {finding['advice']}" for finding in found}


@pytest.mark.parametrize(
    ("samples", "requests", "expected"),
    [
        ([{"preemptions": 3}], [], {"cache_full": ["3 times", "--kv-cache-tokens above 4,096", "--swap-tokens"]}),
        (
            [{"gpu_kv_cache_percent": 95, "running": 2, "pending": 1}],
            [{"queue_s": 4}],
            {"cache_full": ["95% full"], "queue_growing": ["--kv-cache-tokens"]},
        ),
        ([{}], [{"image_s": 0.89, "image_tokens": 1088}], {"images": ["89%", "1,088", "--max-image-tokens"]}),
        ([{}], [{"image_s": 0.5, "image_tokens": 64}, {"prefill_s": 1}], {}),
        ([{"preemptions": 1, "swap_outs": 1}], [], {"cache_full": [], "swapping": ["once.", "--max-concurrent"]}),
        (
            [{"running": 4, "pending": pending} for pending in (0, 1, 3, 6)],
            [],
            {"queue_growing": ["is growing", "from 1 to 6", "--max-concurrent above 4"]},
        ),
        (
            [{"running": 4}],
            [{"outcome": "overload", "error_code": "queue_full"}],
            {"queue_growing": ["1 request", "--max-queue above 8"]},
        ),
        (
            [{}],
            [{"outcome": "overload", "error_code": "shutting_down"}],
            {"requests_failing": ["1 with shutting_down", "try again"]},
        ),
        (
            [{}],
            [{}] * 57 + [{"outcome": "validation", "error_code": "invalid_request", "error_param": "tools[2].x"}] * 3,
            {"requests_invalid": ["3 of 60 requests", "3 with invalid_request in the field tools. "]},
        ),
        (
            [{}],
            [{"outcome": "validation", "error_code": code} for code in ("a", "b", "c", "d", "e", "e")],
            {"requests_invalid": ["2 with e, 1 with a, 1 with b, 2 with other errors."]},
        ),
        (
            [{"prefill_seconds": 3, "decode_seconds": 1}],
            [{"prompt_tokens": 1000, "cached_tokens": 100}],
            {"long_prompts": ["75%", "900 new tokens", "10%", "--max-context"]},
        ),
        (
            [{}],
            [{"gaps_s": [0.01] * 499, "finish_reason": "length"}],
            {"long_answers": ["500", "1 of 1", "max_tokens"]},
        ),
        (
            [{"decode_seconds": 1, "decode_bytes": 8 * 10**9}],
            [],
            {"bandwidth_limit": ["8.0 GB/s", "10.0 GB/s", "--weights Q4"]},
        ),
        ([{}], [{"receive_s": 3}], {"outside_the_engine": ["96%"]}),
        ([{}], [{"outcome": "timeout"}, {}], {"requests_failing": ["1 timed out", "--queue-timeout"]}),
    ],
)
def test_a_condition_comes_with_its_evidence_and_its_setting(samples, requests, expected):
    found = findings(samples, requests)
    assert list(found) == list(expected)
    for condition, phrases in expected.items():
        assert [phrase for phrase in phrases if phrase not in found[condition]] == []


@pytest.mark.parametrize(
    ("samples", "requests"),
    [
        pytest.param([], [], id="nothing yet"),
        pytest.param([{"running": 2, "prefill_seconds": 0.9, "decode_seconds": 0.1}], [{}], id="short requests"),
        pytest.param([{"gpu_kv_cache_percent": 99, "running": 2}], [{}], id="a full cache that nobody waits for"),
        pytest.param([{"running": 4, "pending": n} for n in (6, 3, 1, 0)], [{}], id="a queue that drains"),
        pytest.param([{"prefill_seconds": 1}], [{"prompt_tokens": 1000, "cached_tokens": 992}], id="cached prompts"),
        pytest.param([{"decode_seconds": 1, "decode_bytes": 4 * 10**9}], [{}], id="decode bound by arithmetic"),
        pytest.param([{}], [{"outcome": "validation", "receive_s": 3}], id="a client's mistake"),
        pytest.param([{}], [{}] * 58 + [{"outcome": "validation"}] * 3, id="a few mistakes among many requests"),
    ],
)
def test_a_healthy_model_gets_no_finding(samples, requests):
    assert findings(samples, requests) == {}


@pytest.mark.parametrize(
    ("seconds", "sizes", "condition", "advice"),
    [
        (
            {"injest_and_index_documents": 4},
            {"raw_text_tokens": 9000},
            "embedding_on_the_way",
            "Upload a large rawText",
        ),
        ({"query_embedding": 0.3, "hybrid_query_search": 0.3}, {}, "slow_search", "Name the documents"),
        ({"reranking": 2}, {}, "slow_reranking", "Lower num_hits from 5"),
        ({"prefill": 3}, {}, "long_context", "Lower num_hits from 5, or chunk_size from 256"),
        ({"prefill": 3}, {"raw_text_tokens": 90}, "long_context", "Upload it once"),
        ({"decode": 6}, {}, "long_writing", "Ask for shorter answers"),
    ],
)
def test_a_slow_answer_from_documents_is_blamed_on_its_slow_stage(seconds, sizes, condition, advice):
    retrieval = answer_from_documents({"prefill": 0.1, "decode": 0.1} | seconds, **sizes)
    found = findings(requests=[{"retrieval": retrieval, "prompt_tokens": 100, "receive_s": 5}])
    assert list(found) == [condition]
    assert advice in found[condition]


@pytest.mark.parametrize("seconds", [{"decode": 0.84}, {"decode": 4}, {"prefill": 0.3}, {"reranking": 0.3}])
def test_a_quick_answer_from_documents_needs_no_advice(seconds):
    assert findings(requests=[{"retrieval": answer_from_documents(seconds)}]) == {}


@pytest.mark.parametrize(
    ("outcome", "code", "condition"),
    [
        ("validation", "invalid_api_key", "requests_invalid"),
        ("overload", "no_replica", "requests_failing"),
        ("timeout", "body_timeout", "requests_failing"),
    ],
)
def test_requests_that_named_no_model_are_diagnosed_once_and_not_under_a_model(
    start_telemetry, outcome, code, condition
):
    telemetry = start_telemetry(still_model(), still_model("other"))
    telemetry.record(finished_request())
    for _ in range(20):
        telemetry.record(finished_request(model_name=None, outcome=outcome, error_code=code))
    (finding,) = telemetry.reports.stats(Scope())["diagnosis"]
    assert (finding["model_name"], finding["condition"]) == (None, condition)
    assert "21 requests" in finding["evidence"]
    assert f"20 with {code}" in finding["evidence"]
    assert "--queue-timeout" not in finding["advice"]
    assert telemetry.reports.stats(Scope("mill"))["diagnosis"] == []


def test_a_backlog_of_batch_work_is_a_problem_only_if_interactive_requests_wait_too():
    samples = [{"running": 4, "pending": pending} for pending in (0, 1, 3, 6)]
    batch = [
        {"priority": "batch", "queue_s": 9},
        {"priority": "batch", "outcome": "overload", "error_code": "queue_full"},
    ]
    assert "queue_growing" not in findings(samples, [*batch, {"priority": "interactive"}])
    assert "queue_growing" in findings(samples, [*batch, {"priority": "interactive", "queue_s": 4}])


@pytest.mark.parametrize("viewer", [ADMIN, Viewer("chat", sees_others_requests=False)], ids=["admin", "chat"])
def test_chats_that_take_places_from_a_batch_backlog_are_no_finding_unless_the_cache_is_full(viewer):
    busy = [{"running": 4, "pending": pending, "preemptions": 1, "swap_outs": 1} for pending in (0, 1, 3, 6)]
    requests = [{"key_name": "nightly", "priority": "batch"}, {"key_name": "chat", "priority": "interactive"}]
    assert findings(busy, requests, viewer) == {}
    assert "cache_full" in findings([each | {"gpu_kv_cache_percent": 95} for each in busy], requests, viewer)
