"""Only the origins that the operator names may call the server from a web page."""

import pytest

from support.browser import chromium
from support.programs import require
from support.scripted import scripted_server
from tokenmill.config.settings import ServerSettings

APP = "https://app.example"
FETCH = """async ([url, key]) => {
  const headers = {"Authorization": `Bearer ${key}`, "Content-Type": "application/json", "X-Stainless-Lang": "js"};
  const reply = await fetch(url, {method: "POST", headers, body: '{"prompt": 1}'}).catch(() => null);
  return reply && [reply.status, reply.headers.has("x-request-id")];
}"""


def test_a_browser_lets_only_a_named_origin_read_replies():
    with (
        scripted_server() as named,
        scripted_server() as other,
        scripted_server(server_settings=ServerSettings(api_key="key", cors_origins=(named.url,))) as server,
        chromium(require("chromium")) as browser,
    ):
        page, url = browser.new_page(), f"{server.url}/v1/completions"
        page.goto(f"{named.url}/health")
        assert page.evaluate(FETCH, [url, "key"]) == [400, True]
        assert page.evaluate(FETCH, [url, "wrong"]) == [401, True]
        assert page.evaluate(FETCH, [f"{other.url}/v1/completions", "key"]) is None  # None is allowed by default.
        page.goto(f"{other.url}/health")
        assert page.evaluate(FETCH, [url, "key"]) is None


@pytest.mark.parametrize("origin", [APP, "*"])
def test_an_allowed_origin_is_no_local_client(origin):
    with scripted_server(server_settings=ServerSettings(cors_origins=(origin,))) as server:
        for method, path in (("POST", "/admin/reload"), ("GET", "/v1/documents"), ("GET", "/stats/requests")):
            assert server.request(method, path).status_code == 200
            refusal = server.request(method, path, headers={"Origin": APP})
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "local_clients_only")
