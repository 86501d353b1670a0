"""The routes under /stats, over hand-made records."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest

from support.server import wait_for
from support.telemetry import answer_from_documents, app_without_engine, finished_request, still_model

SINGLE_REQUEST_ROUTES = ["/stats/requests", "/stats/requests/slow"]


@pytest.fixture(scope="module")
def client():
    with app_without_engine(still_model(), still_model("other")) as app, httpx.Client(base_url=app.url) as client:
        app.telemetry.record(finished_request(id="slow", ago_s=7200, queue_s=9))
        app.telemetry.record(finished_request(id="quick", queue_s=1, retrieval=answer_from_documents({"decode": 1})))
        app.telemetry.record(finished_request(id="refused", model_name="other", outcome="overload", ago_s=5))
        yield client


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, ["refused", "quick"]),
        ({"model_name": "mill", "window": "1e4"}, ["quick", "slow"]),
        ({"window": 10_000, "order": "slowest", "limit": 2}, ["slow", "quick"]),
        ({"outcome": "overload"}, ["refused"]),
        ({"window": 7200, "until": (datetime.now(UTC) - timedelta(hours=1)).isoformat()}, ["slow"]),
    ],
)
def test_requests_are_listed_as_asked(client, query, expected):
    assert [request["id"] for request in client.get("/stats/requests", params=query).json()["requests"]] == expected


def test_a_request_is_found_by_its_id_whatever_its_age(client):
    assert client.get("/stats/requests/slow").json()["queue_ms"] == 9000
    missing = client.get("/stats/requests/' OR 1=1 --")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "request_not_found")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("window", value) for value in ("0", "-1", "nan", "inf", "1e99", "5m")),
        *(("until", value) for value in ("yesterday", "nan", "2030-13-01")),
        *(("limit", value) for value in ("0", "1.5", "1001", "9" * 5000)),
        ("order", "id; DROP TABLE requests"),
        ("outcome", "sad"),
        ("model_name", "nobody"),
        ("replica", "nowhere"),
        ("model", "mill"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_value_gets_400_and_is_named(client, name, value):
    for route in ("/stats", "/stats/series", "/stats/requests"):
        reply = client.get(route, params={name: value})
        assert reply.status_code == 400
        assert name in reply.json()["error"]["message"]


def keys_of(value):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item)}
    return {*value, *keys_of(list(value.values()))} if isinstance(value, dict) else set()


def test_every_key_is_documented(client):
    wait_for(lambda: client.get("/stats/series").json()["series"], "a sample")
    replies = [client.get(route).json() for route in ("/stats", "/stats/series", *SINGLE_REQUEST_ROUTES)]
    page = (Path(__file__).parents[2] / "docs/reference/observability.md").read_text()
    documented = {word for code in re.findall(r"`([^`\n]+)`", page) for word in re.findall(r"\w+", code)}
    assert keys_of(replies) - documented == set()


@pytest.mark.parametrize("header", [{"Host": "example.org"}, {"Origin": "https://example.org"}])
def test_without_a_key_a_foreign_page_sees_figures_but_no_single_request(client, header):
    figures = client.get("/stats", headers=header)
    assert figures.status_code == 200
    assert "quick" not in figures.text
    assert [client.get(route, headers=header).status_code for route in SINGLE_REQUEST_ROUTES] == [403, 403]


def test_keys_guard_figures_and_single_requests_but_not_the_page():
    with app_without_engine(still_model(), api_key="user", admin_key="admin") as app:
        app.telemetry.record(finished_request(id="slow"))

        def statuses(key):
            with httpx.Client(base_url=app.url, headers={"Authorization": f"Bearer {key}"}) as client:
                routes = ["/dashboard", "/dashboard/main.js", "/stats", "/stats/series", *SINGLE_REQUEST_ROUTES]
                return [client.get(route).status_code for route in routes]

        assert statuses("wrong") == [200, 200, 401, 401, 401, 401]
        assert statuses("user") == [200, 200, 200, 200, 403, 403]
        assert statuses("admin") == [200] * 6


def test_the_dashboard_serves_its_own_files_only(client):
    script = client.get("/dashboard/main.js")
    assert script.headers["content-type"].startswith("text/javascript")
    assert client.get("/dashboard/main.js", headers={"If-None-Match": script.headers["etag"]}).status_code == 304
    assert "unsafe" not in client.get("/dashboard/", follow_redirects=True).headers["content-security-policy"]
    for name in ("__init__.py", "..%2F__init__.py", "missing.js"):
        assert client.get(f"/dashboard/{name}").status_code == 404
