"""Who sees which usage, on the routes and with `tokenmill usage`."""

import csv
import io
import json
import tomllib
from hashlib import sha256

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.keys import bearer, named_key
from support.server import run_tokenmill
from support.telemetry import app_without_engine, finished_request, still_model
from tokenmill.types.usage import Usage

FORMULA = "=1+1"
KEYS = (named_key("sales", models=("mill",)), named_key("legal"))


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("usage"), (still_model(), still_model(FORMULA))
    with app_without_engine(*models, keys=KEYS, api_key="shared", admin_key="admin", data_dir=folder) as app:
        for key, model, tokens in (("sales", "mill", 1000), ("legal", "mill", 20), ("legal", FORMULA, 3)):
            app.telemetry.record(finished_request(key_name=key, model_name=model, usage=Usage(1, 10, 4, tokens, 0.5)))
        app.telemetry.record(finished_request(key_name="legal", outcome="overload", error_code="rate_limit_exceeded"))
        app.telemetry.ledger.flush()
        app.folder = folder
        app.get = lambda path, key: httpx.get(app.url + path, headers=bearer(key), trust_env=False, verify=False)
        yield app


def series(app, key, name):
    samples = [
        each for family in text_string_to_metric_families(app.get("/metrics", key).text) for each in family.samples
    ]
    return {tuple(sample.labels.values()): sample.value for sample in samples if sample.name == name}


def test_a_key_reads_only_its_own_usage_and_the_admin_everyone_s(app):
    totals = {key: app.get("/stats/usage", key).json()["total"] for key in ("sales", "legal", "shared", "admin")}
    assert [total["output_tokens"] for total in totals.values()] == [1000, 23, 0, 1023]
    assert app.get("/stats/usage?key_name=legal", "sales").status_code == 403
    assert app.get("/stats/usage?key_name=legal", "admin").json()["total"] == totals["legal"]
    assert series(app, "sales", "tokenmill_key_output_tokens_total") == {("sales", "mill"): 1000}
    assert sum(series(app, "admin", "tokenmill_key_output_tokens_total").values()) == 1023
    assert series(app, "admin", "tokenmill_key_rate_limited_total") == {("legal",): 1}


def test_a_named_key_s_figures_show_no_other_key_and_no_forbidden_model(app):
    for path in ("/metrics", "/stats", "/stats/series", "/stats/usage", "/stats?model_name=x"):
        text = app.get(path, "sales").text
        assert "legal" not in text, path
        assert FORMULA not in text, path
    counts = [app.get("/stats", key).json()["requests"]["total"] for key in ("sales", "legal", "shared", "admin")]
    assert counts == [1, 3, 4, 4]


@pytest.mark.parametrize("query", ["by=user", "by=key,", "since=yesterday", "until=2030-02-30", "key=sales"])
def test_a_bad_parameter_is_named(app, query):
    reply = app.get(f"/stats/usage?{query}", "admin")
    assert reply.status_code == 400
    assert query.partition("=")[0] in reply.json()["error"]["message"]


def test_the_command_prints_a_table_json_and_csv(app):
    table = run_tokenmill("usage", "--url", app.url, "--admin-key", "admin", "--by", "key").stdout
    assert [line.split() for line in table.splitlines()[1:]] == [
        ["legal", "2", "20", "8", "23", "1.00"],
        ["sales", "1", "10", "4", "1,000", "0.50"],
        ["Total", "3", "30", "12", "1,023", "1.50"],
    ]
    own = json.loads(run_tokenmill("usage", "--url", app.url, "--api-key", "sales", "--json").stdout)
    assert own == app.get("/stats/usage", "sales").json()
    sheet = run_tokenmill("usage", "--data-dir", app.folder, "--key", "legal", "--csv").stdout
    rows = [(row["model_name"], row["output_tokens"]) for row in csv.DictReader(io.StringIO(sheet))]
    assert rows == [(f"'{FORMULA}", "3"), ("mill", "20")]


def test_a_new_key_s_lines_are_toml_and_hold_the_hash_of_its_secret():
    secret, lines = run_tokenmill("keys", "new", "app@example.org").stdout.split("\n", 1)
    assert tomllib.loads(lines) == {"keys": {"app@example.org": {"sha256": sha256(secret.encode()).hexdigest()}}}
    assert len(secret) > 40
