"""Who may do what, route by route."""

from itertools import product

import pytest

from support.scripted import app_routes, scripted_server
from tokenmill.config.keys import KeySettings, hash_of
from tokenmill.config.settings import ServerSettings

OPEN = ["GET /health", "GET /dashboard", "GET /dashboard/", "GET /dashboard/{name}"]
KEYED = [
    "GET /v1/models",
    "GET /v1/models/{name}",
    "POST /v1/completions",
    "POST /v1/chat/completions",
    "POST /v1/responses",
    "POST /v1/messages",
    "POST /v1/messages/count_tokens",
    *(f"POST /api/{name}" for name in ("chat", "generate", "embed", "embeddings", "show")),
    *(f"GET /api/{name}" for name in ("tags", "ps", "version")),
    *(f"POST /api/{name}" for name in ("pull", "push", "create", "copy", "blobs/{digest}")),
    "DELETE /api/delete",
    "POST /infill",
    "POST /tokenize",
    "POST /detokenize",
    "GET /tokenizer_info",
    "POST /v1/embeddings",
    "POST /v1/rerank",
    "POST /v2/rerank",
    "POST /v1/fill-mask",
    *map(" ".join, product(["GET", "POST", "PUT"], ["/", "/process_query", "/chat/completions", "/get_stat"])),
    "GET /metrics",
    "GET /stats",
    "GET /stats/series",
    "GET /stats/usage",
    "GET /openapi.json",
]
READING = [
    "GET /v1/collections",
    "GET /v1/documents",
    "GET /v1/documents/{id}",
    "POST /v1/search",
    "POST /generate",
    "POST /layar/gpt/generate",
]
ADMIN = [
    "POST /admin/reload",
    "GET /stats/requests",
    "GET /stats/requests/{request_id}",
    "POST /v1/documents",
    "PUT /v1/documents/{id}",
    "DELETE /v1/documents/{id}",
]
GUARDED = KEYED + READING + ADMIN


def refusals(server, routes, key=None, headers=None):
    """The statuses with which the routes refuse this client; None where it is let in."""
    headers = {**(headers or {}), **({"Authorization": f"Bearer {key}"} if key else {})}
    statuses = set()
    for method, pattern in map(str.split, routes):
        path = pattern.format(name="mill", id="some-id", request_id="some-id", digest="sha256-0")
        # /generate knows only from its body whether it needs stored documents. The other routes find a bad body.
        body = {"content": "Hi", "sources": [{"documentId": "absent"}]} if "generate" in path else []
        statuses.add(server.request(method, path, headers=headers, json=body).status_code)
    assert max(statuses) < 500
    return {status if status in (401, 403) else None for status in statuses}


def serve(**keys):
    return scripted_server(server_settings=ServerSettings(**keys))


def test_no_route_is_missing_from_these_lists():
    assert app_routes() == set(OPEN + GUARDED)


def test_an_api_key_guards_all_but_health_and_the_dashboard_files():
    with serve(api_key="user") as server:
        assert refusals(server, OPEN) == {None}
        for wrong in (None, "use", "user2", "USER"):
            assert refusals(server, GUARDED, wrong) == {401}
        assert refusals(server, GUARDED, "user", {"Host": "example.org"}) == {None}
        assert refusals(server, KEYED, headers={"Authorization": "Basic user"}) == {401}
        assert refusals(server, KEYED, headers={"Authorization": "Bearer ž".encode()}) == {401}


def test_a_key_may_come_as_x_api_key_even_beside_a_wrong_bearer_token():
    with serve(api_key="user", admin_key="admin") as server:
        for bearer in (None, "wrong"):
            assert refusals(server, KEYED[:1], bearer, {"X-Api-Key": "user"}) == {None}
            assert refusals(server, ADMIN[:1], bearer, {"X-Api-Key": "user"}) == {403}
        assert refusals(server, KEYED[:1], "user", {"X-Api-Key": "wrong"}) == {None}
        for wrong in ("", "use", "Bearer user"):
            assert refusals(server, KEYED[:1], headers={"X-Api-Key": wrong}) == {401}


def test_a_request_without_the_key_is_recorded():
    with serve(api_key="user") as server:
        response = server.post("/v1/completions", {"prompt": "Hi"})
        assert response.headers["www-authenticate"] == "Bearer"
        record = server.only_record()
        assert (record.status, record.outcome, record.error_code) == (401, "validation", "invalid_api_key")


def test_only_the_admin_key_changes_documents_and_sees_single_requests():
    with serve(api_key="user", admin_key="admin") as server:
        assert refusals(server, KEYED + READING, "user") == {None}
        assert refusals(server, ADMIN, "user") == {403}
        assert refusals(server, GUARDED) == {401}
        assert refusals(server, GUARDED, "admin") == {None}


def test_every_one_of_several_keys_counts():
    with serve(api_key=("old", "new"), admin_key=("first", "second")) as server:
        for key in ("old", "new"):
            assert (refusals(server, KEYED[:1], key), refusals(server, ADMIN[:1], key)) == ({None}, {403})
        for key in ("first", "second"):
            assert refusals(server, KEYED[:1] + ADMIN[:1], key) == {None}
        assert refusals(server, KEYED[:1], "o") == {401}


def test_an_admin_key_alone_leaves_the_models_open_and_reading_local():
    with serve(admin_key="admin") as server:
        assert refusals(server, OPEN + KEYED) == {None}
        assert refusals(server, READING) == {None}
        assert refusals(server, READING, headers={"Host": "example.org"}) == {403}
        assert refusals(server, ADMIN) == {401}
        assert refusals(server, READING + ADMIN, "admin", {"Host": "example.org"}) == {None}


def test_a_named_key_is_never_the_admin_and_closes_the_server_to_local_clients_too():
    with serve(keys=(KeySettings(name="sales", sha256=hash_of(b"secret")),)) as server:
        assert refusals(server, GUARDED) == {401}
        assert refusals(server, KEYED[:1] + READING[:1], "secret", {"Host": "example.org"}) == {None}
        assert refusals(server, ADMIN, "secret") == {403}


class TestWithoutKeys:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with serve() as server:
            yield server

    @pytest.mark.parametrize("host", ["localhost:8080", "127.0.0.1", "[::1]:8080"])
    def test_local_clients_may_do_everything(self, server, host):
        assert refusals(server, READING + ADMIN, headers={"Host": host}) == {None}
        assert refusals(server, READING + ADMIN, headers={"Host": host, "Origin": f"http://{host}"}) == {None}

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
    def test_others_get_everything_but_documents_and_single_requests(self, server, headers):
        assert refusals(server, OPEN + KEYED, headers=headers) == {None}
        assert refusals(server, READING + ADMIN, headers=headers) == {403}

    @pytest.mark.parametrize("path", ["/stats/requests", "/v1/documents"])
    def test_what_is_private_carries_no_cors_headers(self, server, path):
        response = server.get(path, headers={"Origin": server.url})
        assert response.status_code == 200
        assert not [name for name in response.headers if name.startswith("access-control")]
