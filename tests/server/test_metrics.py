"""/metrics of a real server, and the Grafana dashboard's queries in a real Prometheus that scrapes it."""

import json
import math
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.monitors import Scrape, running_prometheus
from support.server import running_server, wait_for

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/dashboard.json").read_text())
ODD_NAME = 'a "b" \\ {ž}'
KEY = "secret"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model, "--max-concurrent", 3, "--threads", 1) as server:
        yield server


def scrape(server):
    return Scrape(server.get("/metrics").text)


def scrape_after(server, before, num_requests):
    """A request is counted just after its reply has left."""

    def total(each):
        return sum(sample.value for sample in each.select("tokenmill_requests_total"))

    return wait_for(lambda: total(after := scrape(server)) == total(before) + num_requests and after, "the counts")


def completion(max_tokens, **fields):
    return {"prompt": "Count from one to ten, slowly.", "max_tokens": max_tokens, "ignore_eos": True, **fields}


def test_streamed_and_unstreamed_requests_are_all_measured(server):
    before = scrape(server)
    for stream in (False, False, False, True):
        server.post("/v1/completions", completion(6, stream=stream)).raise_for_status()
    after = scrape_after(server, before, 4)

    def added(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert added("vllm:time_to_first_token_seconds_count") == 4
    assert added("vllm:inter_token_latency_seconds_count") == 4 * 5
    assert added("vllm:generation_tokens_total") == 4 * 6
    assert added("vllm:request_success_total", finished_reason="length") == 4


def test_clients_that_hang_up_are_counted_and_leave_nothing_behind(server):
    def load(now):
        return now("vllm:num_requests_running"), now("vllm:num_requests_waiting")

    before = scrape(server)
    with ExitStack() as connections:
        for number in range(5):
            connections.enter_context(server.send("/v1/completions", completion(8000, stream=number % 2 == 0)))
        wait_for(lambda: load(scrape(server)) == (3, 2), "a full batch and a queue")
        busy = scrape(server)
    after = scrape_after(server, before, 5)

    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "gpu_cache_usage_perc"):
        assert busy(f"vllm:{gauge}") > 0
        assert after(f"vllm:{gauge}") == 0
    aborts = [each("vllm:request_success_total", finished_reason="abort") for each in (before, after)]
    assert aborts[1] - aborts[0] == 5
    assert after("tokenmill_clients_left_total", model_name="tiny") == 5
    assert not any(sample.value for sample in after.select("tokenmill_request_errors_total", model_name="tiny"))
    assert after("vllm:generation_tokens_total") == after("vllm:request_generation_tokens_sum")
    assert after("vllm:prompt_tokens_total") == after("vllm:request_prompt_tokens_sum")
    wait_for(lambda: scrape(server)("vllm:avg_generation_throughput_toks_per_s") == 0, "the rate to fall")


def test_an_unknown_model_name_creates_no_series(server):
    before = scrape(server)
    assert server.post("/v1/completions", completion(1, model="made-up")).status_code == 404
    after = scrape_after(server, before, 1)
    assert after.series() == before.series()
    assert after("tokenmill_request_errors_total", model_name="", error_class="validation") == 1


@pytest.fixture(scope="module")
def prometheus(tiny_model):
    """Has scraped two models before and after three requests to each."""
    with (
        running_server(f"plain={tiny_model}", f"{ODD_NAME}={tiny_model}", "--api-key", KEY, "--threads", 1) as server,
        running_prometheus(server.port, KEY) as prometheus,
    ):
        assert server.get("/metrics").status_code == 401
        wait_for(lambda: prometheus.query("up == 1"), "the first scrape")
        for name in ("plain", ODD_NAME) * 3:
            server.post("/v1/completions", completion(20, model=name), headers=AUTHORIZED).raise_for_status()
        wait_for(lambda: prometheus.query("sum(tokenmill_requests_total) == 6"), "a scrape after the requests")
        yield prometheus


def query(prometheus, expression):
    """Asks again if the latest scrape timed out, as it may on a loaded machine."""
    return wait_for(lambda: prometheus.query(expression), f"a result for {expression}")


def test_prometheus_reads_each_models_name_and_counts(prometheus):
    found = query(prometheus, "vllm:generation_tokens_total")
    assert {labels["model_name"]: value for labels, value in found} == {"plain": 60, ODD_NAME: 60}


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_each_query_of_the_grafana_dashboard_gives_the_chosen_models_figures(prometheus, panel):
    for target in panel["targets"]:
        expression = target["expr"].replace("$model_name", "plain").replace("$__rate_interval", "10m")
        expression = expression.replace("$replica", ".*")
        if "_gpu_" in expression:  # there is none here, but Prometheus must accept the query
            assert prometheus.query(expression) == []
            continue
        for labels, value in query(prometheus, expression):
            assert labels["model_name"] == "plain"
            assert 0 <= value < math.inf, expression
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= labels.keys()


def test_the_grafana_dashboard_offers_every_model(prometheus):
    (variable,) = [each for each in DASHBOARD["templating"]["list"] if each["name"] == "model_name"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert {labels[label] for labels, _ in query(prometheus, metric)} == {"plain", ODD_NAME}
