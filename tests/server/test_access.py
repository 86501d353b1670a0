"""Who may do what, route by route."""

import pytest

from support.scripted import ScriptedServer, scripted_server
from tokenmill.config.settings import ModelSettings, ServerSettings, Settings
from tokenmill.server.app import create_app

OPEN = ["GET /health", "GET /dashboard"]
KEYED = [
    "GET /v1/models",
    "GET /v1/models/mill",
    "POST /v1/completions",
    "POST /v1/chat/completions",
    "POST /v1/embeddings",
    "POST /v1/rerank",
    "POST /v2/rerank",
    "POST /v1/fill-mask",
    "POST /",
    "POST /process_query",
    "POST /chat/completions",
    "POST /get_stat",
    "GET /metrics",
    "GET /stats",
    "GET /stats/series",
]
SINGLE_REQUESTS = ["GET /stats/requests", "GET /stats/requests/some-id"]


def refusals(server, routes, key=None, headers=None):
    """The statuses with which the routes refuse this client; None where it is let in."""
    headers = {**(headers or {}), **({"Authorization": f"Bearer {key}"} if key else {})}
    statuses = {server.request(*route.split(), headers=headers).status_code for route in routes}
    assert max(statuses) < 500
    return {status if status in (401, 403) else None for status in statuses}


def serve(**keys):
    return scripted_server(server_settings=ServerSettings(**keys))


def test_no_route_is_missing_from_these_lists():
    settings = Settings(models=(ModelSettings(source="scripted"),))
    app = create_app(ScriptedServer(settings.models[0]), settings)
    app.state.telemetry.close()
    listed = {route.split()[1] for route in OPEN + KEYED + SINGLE_REQUESTS}
    paths = {route.path_format for route in app.routes if not route.path.startswith("/dashboard/")}
    assert {path.format(name="mill", request_id="some-id") for path in paths} == listed


def test_an_api_key_guards_all_but_health_and_the_dashboard_files():
    with serve(api_key="user") as server:
        assert refusals(server, OPEN) == {None}
        for wrong in (None, "use", "user2", "USER"):
            assert refusals(server, KEYED + SINGLE_REQUESTS, wrong) == {401}
        assert refusals(server, KEYED + SINGLE_REQUESTS, "user", {"Host": "example.org"}) == {None}
        assert refusals(server, KEYED, headers={"Authorization": "Basic user"}) == {401}
        assert refusals(server, KEYED, headers={"Authorization": "Bearer ž".encode()}) == {401}


def test_a_request_without_the_key_is_recorded():
    with serve(api_key="user") as server:
        response = server.post("/v1/completions", {"prompt": "Hi"})
        assert response.headers["www-authenticate"] == "Bearer"
        record = server.only_record()
        assert (record.status, record.outcome, record.error_code) == (401, "validation", "invalid_api_key")


def test_only_the_admin_key_sees_single_requests():
    with serve(api_key="user", admin_key="admin") as server:
        assert refusals(server, KEYED, "user") == {None}
        assert refusals(server, SINGLE_REQUESTS, "user") == {403}
        assert refusals(server, KEYED + SINGLE_REQUESTS) == {401}
        assert refusals(server, KEYED + SINGLE_REQUESTS, "admin") == {None}


def test_an_admin_key_alone_leaves_the_rest_open():
    with serve(admin_key="admin") as server:
        assert refusals(server, OPEN + KEYED) == {None}
        assert refusals(server, SINGLE_REQUESTS) == {401}
        assert refusals(server, SINGLE_REQUESTS, "admin") == {None}


class TestWithoutKeys:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with serve() as server:
            yield server

    @pytest.mark.parametrize("host", ["localhost:8080", "127.0.0.1", "[::1]:8080"])
    def test_local_clients_see_single_requests(self, server, host):
        assert refusals(server, SINGLE_REQUESTS, headers={"Host": host}) == {None}
        assert refusals(server, SINGLE_REQUESTS, headers={"Host": host, "Origin": f"http://{host}"}) == {None}

    @pytest.mark.parametrize(
        "headers",
        [
            {"Host": "example.org"},
            {"Host": "localhost.example.org"},
            {"Host": "[::1"},
            {"Origin": "https://example.org"},
            {"Origin": "http://localhost:1"},
            {"Origin": "null"},
            {"X-Forwarded-For": "192.0.2.7"},  # a remote client, behind a proxy on this machine
        ],
        ids=str,
    )
    def test_others_get_everything_but_single_requests(self, server, headers):
        assert refusals(server, OPEN + KEYED, headers=headers) == {None}
        assert refusals(server, SINGLE_REQUESTS, headers=headers) == {403}

    def test_single_requests_carry_no_cors_headers(self, server):
        response = server.get("/stats/requests", headers={"Origin": server.url})
        assert response.status_code == 200
        assert not [name for name in response.headers if name.startswith("access-control")]
