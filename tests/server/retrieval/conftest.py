from urllib.parse import quote

import pytest

from support.retrieval import CONTEXT, LIBRARY
from support.server import running_server


@pytest.fixture(scope="package")
def shared_server(tiny_model, tmp_path_factory):
    options = ("--data-dir", tmp_path_factory.mktemp("documents"), "--max-context", CONTEXT, "--threads", 1)
    with running_server(f"tiny={tiny_model}", *options, "--log-format", "json") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Holds LIBRARY and nothing else."""
    for document in shared_server.get("/v1/documents").json()["data"]:
        if document["id"] not in LIBRARY:
            shared_server.request("DELETE", f"/v1/documents/{quote(document['id'])}").raise_for_status()
    for name, text in LIBRARY.items():
        shared_server.post("/v1/documents", {"id": name, "text": text, "metadata": {"topic": name}}).raise_for_status()
    return shared_server
