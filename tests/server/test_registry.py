"""The routes and telemetry follow the registry of served models while the server runs."""

import httpx
import pytest

from support.monitors import Scrape
from support.scripted import ScriptedModel
from support.server import wait_for
from support.telemetry import app_without_engine, finished_request, still_model
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import SettingsError
from tokenmill.llm.registry import ModelRegistry


def scripted(name):
    return ScriptedModel(ModelSettings(source=name), name)


def test_a_model_that_is_added_or_removed_shows_everywhere_at_once():
    with app_without_engine(scripted("old")) as app, httpx.Client(base_url=app.url, trust_env=False) as client:

        def served():
            gauges = Scrape(client.get("/metrics").text).select("vllm:num_requests_running")
            listed = [card["id"] for card in client.get("/v1/models").json()["data"]]
            assert [gauge.labels["model_name"] for gauge in gauges] == listed
            assert list(client.get("/get_stat").json()["models"]) == listed
            return listed

        app.models.add(scripted("new"))
        app.telemetry.record(finished_request(model_name="new"))
        assert served() == ["old", "new"]
        assert Scrape(client.get("/metrics").text)("vllm:e2e_request_latency_seconds_count", model_name="new") == 1

        app.models.remove("old")
        assert served() == ["new"]
        assert client.post("/tokenize", json={"prompt": "Hi", "model": "old"}).status_code == 404
        assert client.post("/tokenize", json={"prompt": "Hi"}).status_code == 200

        app.models.remove("new")
        assert served() == []
        assert client.post("/v1/completions", json={"prompt": "Hi"}).json()["error"]["code"] == "model_not_found"


def test_a_model_that_is_added_gets_samples(monkeypatch):
    sampled = set()
    with app_without_engine(still_model("old")) as app:
        monkeypatch.setattr(app.telemetry._tally, "on_sample", lambda sample: sampled.add(sample.model_name))
        app.models.add(still_model("new"))
        wait_for(lambda: sampled == {"old", "new"}, "a sample of each model")


def test_a_loop_is_not_disturbed_by_a_change():
    registry = ModelRegistry(still_model("a"), still_model("b"))
    models, seen = registry.values(), []
    for model in models:
        registry.remove("b")
        seen.append(model.info.name)
    assert (seen, [model.info.name for model in models]) == (["a", "b"], ["a"])


def test_a_name_is_served_once():
    with pytest.raises(SettingsError, match="'a' already"):
        ModelRegistry(still_model("a"), still_model("a"))
