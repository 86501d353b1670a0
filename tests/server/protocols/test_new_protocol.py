"""The manual's example protocol is run as it stands, and gets all that the server does for the others."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.scripted import say, scripted_server
from support.server import events
from tokenmill.config.settings import ServerSettings
from tokenmill.server import routes

PAGE = Path(__file__).parents[3] / "docs/internals/adding-a-protocol.md"
KEY = {"Authorization": "Bearer key"}


@pytest.fixture
def server(monkeypatch):
    protocol = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], protocol)
    monkeypatch.setitem(routes.OPERATIONS, "Ask", protocol["OPERATIONS"])
    with scripted_server(server_settings=ServerSettings(api_key="key")) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_it_answers_and_leaves_a_record(server, stream):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.post, "/ask", {"question": "Why?", "limit": 2, "stream": stream}, headers=KEY)
        say(server.model.next_request(), "Be", "cause", finish_reason="length")
    documents = events(reply.result().text) if stream else [reply.result().json()]
    assert [each["answer"] for each in documents] == (["Be", "cause"] if stream else ["Because"])
    record = server.only_record()
    assert (record.route, record.outcome, record.output_tokens, record.params.max_tokens) == ("/ask", "ok", 2, 2)


def test_it_is_guarded_validated_and_described(server):
    assert server.post("/ask", {"question": "Why?"}).status_code == 401
    assert server.post("/ask", {"question": 1}, headers=KEY).json()["error"]["param"] == "question"
    document = server.get("/openapi.json", headers=KEY).json()
    reply = document["paths"]["/ask"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    assert document["components"]["schemas"][reply["$ref"].rpartition("/")[2]]["required"] == ["answer"]
