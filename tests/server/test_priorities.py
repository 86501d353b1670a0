"""A key's priority and its own prefixes, as clients of a real server see them."""

import httpx
import pytest

from support.keys import bearer
from support.server import PATIENCE_S, running_server
from tokenmill.config.keys import hash_of

KEYS = {"sales": 'group = "office"', "legal": 'group = "office"', "guest": "", "nightly": 'priority = "batch"'}
HI = {"model": "mill", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
ROUTES = {
    "/v1/chat/completions": HI,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": HI,
}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("priorities") / "tokenmill.toml"
    keys = (f'[keys.{name}]\nsha256 = "{hash_of(name.encode())}"\n{rest}\n' for name, rest in KEYS.items())
    path.write_text(f"[models.mill]\nsource = '{tiny_model}'\nmax_concurrent = 1\nmax_queue = 0\n" + "".join(keys))
    with running_server(path, "--threads", 1, "--data-dir", path.parent) as running:
        yield running


def test_only_the_keys_of_one_group_share_prefixes(server):
    def cached_tokens(key):
        reply = server.post("/v1/completions", {"prompt": [7] * 40, "max_tokens": 1}, headers=bearer(key))
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [*map(cached_tokens, ("sales", "guest", "nightly", "legal", "guest"))] == [0, 0, 0, 32, 32]


def test_a_request_may_lower_its_priority_and_never_raise_it(server):
    """While a job fills the batch queue, a request is refused if and only if it counts as batch work."""
    job = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    lower = [{"priority": 1}, {"priority": "batch"}, {"service_tier": "flex"}, {"service_tier": "batch"}]
    other = [{}, {"priority": -5}, {"priority": "interactive"}, {"service_tier": "priority"}, {"service_tier": []}]
    with (
        httpx.Client(base_url=server.url, timeout=PATIENCE_S, trust_env=False, verify=False) as client,
        client.stream("POST", "/v1/completions", json=job, headers=bearer("nightly")),
    ):
        for path, body in ROUTES.items():
            for key, choices, is_answered in (
                ("sales", other, True),
                ("sales", lower, False),
                ("nightly", other, False),
            ):
                for fields in choices:
                    reply = client.post(path, json=body | fields, headers=bearer(key))
                    assert reply.is_success == is_answered, (path, key, fields)
                    assert is_answered or "The server is full" in reply.text
