"""Shipping to a real OpenSearch, and the panels of deploy/opensearch run against what arrived."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from support.monitors import Scrape, running_opensearch
from support.server import running_server, wait_for
from support.telemetry import answer_from_documents, finished_request
from tokenmill.telemetry.exporters.opensearch.cluster import Cluster
from tokenmill.telemetry.exporters.opensearch.indices import bulk_entry
from tokenmill.telemetry.exporters.opensearch.shipper import Shipper
from tokenmill.types.observation import RETRIEVAL_TIMINGS, EngineSnapshot, GpuReading, Sample
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.usage import Usage

SAVED_OBJECTS = Path(__file__).parents[4] / "deploy/opensearch/saved-objects.ndjson"
SAVED = {each["id"]: each for each in map(json.loads, SAVED_OBJECTS.read_text().splitlines())}
MIDNIGHT_UNIX = 1_767_225_600
NAMES = ["2026-01-01", 'Org/Model "1"\n{']  # the cluster must take neither for a date, nor for several words


def sample(model_name, second, load):
    snapshot = EngineSnapshot(running=4 * load, waiting=7 * load, swapped=load, kv_usage=0.125 * load)
    return Sample(
        model_name=model_name,
        start_unix=MIDNIGHT_UNIX + second - 1,
        end_unix=MIDNIGHT_UNIX + second,
        snapshot=snapshot,
        host_kv_usage=0.0625 * load,
        replica="first",
        gpus=(GpuReading(uuid="GPU-1", name="Card", used_bytes=2**33, total_bytes=2**34, utilization_percent=load),),
        prompt_tokens_per_s=100.5 * load if load else 0,
        generation_tokens_per_s=20.5 * load if load else 0,
    )


@pytest.fixture(scope="module")
def cluster():
    """Holds an idle minute before midnight and a busy one after it. The second model has twice the load."""
    with running_opensearch() as cluster, closing(Shipper(cluster.url, 8080)) as sink:
        for scale, name in enumerate(NAMES, 1):
            for second, load in [(-1, 0), (1, 1), (2, 3)]:
                sink.on_sample(sample(name, second, load * scale))
        params = SamplingParams(max_tokens=10**30)
        rare = {"error_code": "code", "error_param": "n", "key_name": "k", "user": "u", "priority": "batch"}
        sink.on_request(finished_request(start_unix=MIDNIGHT_UNIX, params=params, usage=Usage(1), **rare))
        for scale, name in enumerate(NAMES, 1):
            for second, load in [(-1, 0), (1, 1), (2, 3)]:
                retrieval = answer_from_documents({"hybrid_query_search": 0.25 * load * scale, "decode": load * scale})
                sink.on_request(
                    finished_request(
                        start_unix=MIDNIGHT_UNIX + second, model_name=name, replica="first", retrieval=retrieval
                    )
                )
        wait_for(lambda: not sink.outbox.counts().pending.total(), "the documents to arrive")
        assert {fate for _, fate in sink.outbox.counts().fates} == {"indexed"}
        yield cluster


def search(cluster, pattern, body):
    cluster.post(f"/{pattern}/_refresh", None).raise_for_status()
    return cluster.post(f"/{pattern}/_search", body).raise_for_status().json()


def run_panel(cluster, title):
    """Builds the request as OpenSearch Dashboards does. Gives {model: {line's label: [value per minute]}}."""
    (panel,) = [each for each in SAVED.values() if each["attributes"]["title"] == title]
    assert panel["id"] in [reference["id"] for reference in SAVED["tokenmill"]["references"]]
    aggs = json.loads(panel["attributes"]["visState"])["aggs"]
    lines = {
        agg["params"]["customLabel"]: {agg["type"]: {"field": agg["params"]["field"]}}
        for agg in aggs
        if agg["schema"] == "metric"
    }
    split, axis = (agg for agg in aggs if agg["schema"] != "metric")
    minutes = {axis["type"]: {"field": axis["params"]["field"], "fixed_interval": "1m"}, "aggs": lines}
    body = {
        "size": 0,
        "query": {"terms": {"model_name": NAMES}},
        "aggs": {"models": {split["type"]: {"field": split["params"]["field"]}, "aggs": {"minutes": minutes}}},
    }
    pattern = SAVED[panel["references"][0]["id"]]["attributes"]["title"]
    return {
        model["key"]: {label: [minute[label]["value"] for minute in model["minutes"]["buckets"]] for label in lines}
        for model in search(cluster, pattern, body)["aggregations"]["models"]["buckets"]
    }


@pytest.mark.parametrize(
    ("title", "busy_minute"),
    [
        ("KV Cache Percentages", {"GPU (primary pool)": 37.5, "CPU (host pool)": 18.75}),
        ("Requests being processed", {"Running": 12, "Pending": 21, "Swapped": 3}),
        ("Throughput Numbers", {"Prompt": 201, "Generation": 41}),
        (
            "Answers from documents",
            dict.fromkeys(RETRIEVAL_TIMINGS, 0)
            | {"hybrid_query_search": 0.5, "index_and_retrieve": 0.5, "decode": 2, "overall": 2.5},
        ),
    ],
)
def test_each_panel_shows_what_was_shipped(cluster, title, busy_minute):
    assert run_panel(cluster, title) == {
        name: {label: [0, value * scale] for label, value in busy_minute.items()} for scale, name in enumerate(NAMES, 1)
    }


@pytest.mark.parametrize("pattern_id", ["tokenmill-samples", "tokenmill-requests"])
def test_the_index_patterns_list_the_fields_and_types_that_the_cluster_has(cluster, pattern_id):
    pattern = SAVED[pattern_id]["attributes"]
    found = cluster.get(f"/{pattern['title']}/_field_caps", params={"fields": "*"}).json()["fields"]
    assert {
        name: list(types) for name, types in found.items() if not name.startswith("_") and "object" not in types
    } == {field["name"]: field["esTypes"] for field in json.loads(pattern["fields"])}


def test_every_reference_names_a_saved_object():
    for saved in SAVED.values():
        for reference in saved["references"]:
            assert SAVED[reference["id"]]["type"] == reference["type"]
            assert reference["name"] in json.dumps(saved["attributes"])


def test_a_resent_document_is_stored_once_and_a_bad_one_fails_alone(cluster):
    good = bulk_entry("requests", "good", MIDNIGHT_UNIX, {"id": "resent"})
    bad = bulk_entry("requests", "bad", MIDNIGHT_UNIX, {"ttft_ms": "soon"})
    first, rejected = Cluster(cluster.url).bulk([good, bad])
    (second,) = Cluster(cluster.url).bulk([good])

    assert (first.stored, second.stored, rejected.stored, rejected.worth_retrying) == (True, True, False, False)
    assert "ttft_ms" in rejected.reason
    assert search(cluster, "tokenmill-*", {"query": {"term": {"id": "resent"}}})["hits"]["total"]["value"] == 1


def test_a_real_server_ships_its_samples_and_the_record_that_it_logs(cluster, tiny_model):
    def shipped(kind):
        hits = search(cluster, f"tokenmill-v1-{kind}-*", {"query": {"term": {"model_name": "live"}}})["hits"]["hits"]
        return [hit["_source"] for hit in hits]

    with running_server(f"live={tiny_model}", "--opensearch", cluster.url, "--log-format", "json") as server:
        reply = server.post("/v1/completions", {"prompt": "A private question", "max_tokens": 5, "ignore_eos": True})
        logged = server.record(reply.headers["x-request-id"])
        (document,) = wait_for(lambda: shipped("requests"), "the record")
        samples = wait_for(lambda: shipped("samples"), "a sample")
        indexed = {"model_name": "live", "result": "indexed"}
        wait_for(lambda: Scrape(server.get("/metrics").text)("tokenmill_opensearch_documents_total", **indexed) >= 2)

    assert {key for key in document if document[key] != logged.get(key)} == {"@timestamp", "instance"}
    assert document["output_tokens"] == 5
    assert "private" not in json.dumps(document)
    assert samples[0]["memory_weights_bytes"] > 0
