import json
from urllib.parse import quote

import pytest

from support.document_files import docx_of
from support.retrieval import LIBRARY, filler


def hits(server, query, **options):
    reply = server.post("/v1/search", {"query": query, **options})
    assert reply.status_code == 200, reply.text
    return reply.json()["hits"]


def upload(server, *files, **fields):
    return server.request("POST", "/v1/documents", files=[("file", file) for file in files], data=fields)


def test_a_document_is_stored_replaced_and_deleted(server):
    name = "/rules/über 100%?.md"
    path = f"/v1/documents/{quote(name)}"
    made = server.post("/v1/documents", {"id": name, "text": "The limit is 5.\r\n", "metadata": {"v": 1}}).json()
    assert (made["status"], made["chunks"], made["durable"], made["warnings"]) == ("created", 1, True, [])
    assert server.get(path).json().items() >= {"id": name, "text": "The limit is 5.\r\n", "metadata": {"v": 1}}.items()
    assert hits(server, "What is the limit?")[0]["text"] == "The limit is 5."

    assert server.request("PUT", path, json={"text": "The limit is 9."}).json()["status"] == "replaced"
    for mode in ("hybrid", "keyword", "vector"):
        texts = [hit["text"] for hit in hits(server, "The limit is 5", mode=mode, num_hits=50)]
        assert "The limit is 9." in texts
        assert "The limit is 5." not in texts

    assert server.request("DELETE", path).json()["deleted"]
    for method in ("GET", "DELETE"):
        reply = server.request(method, path)
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "document_not_found")
    assert name not in {hit["document_id"] for hit in hits(server, "limit")}


def test_the_same_text_is_not_embedded_again(server):
    first, again = (server.post("/v1/documents", {"text": LIBRARY["leave"]}).json() for _ in range(2))
    assert (first["status"], first["embedded_chunks"]) == ("created", 0)
    assert (again["status"], again["id"]) == ("unchanged", first["id"])


def test_the_list_comes_in_pages(server):
    first = server.get("/v1/documents?limit=2").json()
    second = server.get(f"/v1/documents?limit=1&after={first['data'][-1]['id']}").json()
    assert [each["id"] for each in first["data"] + second["data"]] == sorted(LIBRARY)
    assert (first["has_more"], second["has_more"], first["total"]) == (True, False, 3)


def test_a_search_can_be_narrowed(server):
    assert hits(server, "How long is my vacation?")[0]["document_id"] == "leave"
    assert [hit["document_id"] for hit in hits(server, "vacation", document_ids=["canteen"])] == ["canteen"]
    assert [hit["document_id"] for hit in hits(server, "vacation", filter={"topic": "parking"})] == ["parking"]
    assert hits(server, 'soup" OR NEAR(* -', mode="keyword")[0]["document_id"] == "canteen"


def test_a_threshold_means_the_same_in_every_mode(server):
    question = "When does the canteen serve soup, and do the cars of staff matter?"
    for mode in ("hybrid", "keyword", "vector"):
        assert len(hits(server, question, mode=mode)) == 3
        assert [hit["document_id"] for hit in hits(server, question, mode=mode, min_similarity=0.5)] == ["canteen"]


def test_the_last_line_of_a_long_paragraph_is_found(server):
    text = filler(12).replace("\n\n", " ") + " The vault's password is marmalade."
    server.post("/v1/documents", {"id": "long", "text": text}).raise_for_status()
    (hit,) = hits(server, "What is the password of the vault?", mode="vector", num_hits=1)
    assert hit["text"].endswith("marmalade.")
    assert hit["text"] == text[hit["start"] : hit["end"]]


def test_a_file_is_uploaded(server):
    reply = upload(server, ("règles.docx", docx_of("Dogs may visit.")), metadata=json.dumps({"year": 2030})).json()
    assert (reply["id"], reply["metadata"]) == ("règles.docx", {"filename": "règles.docx", "year": 2030})
    assert hits(server, "Are pets allowed?")[0]["text"] == "Dogs may visit."
    assert upload(server, ("a.txt", "Été".encode("cp1252")), id="mine").json()["id"] == "mine"
    assert server.get("/v1/documents/mine").json()["text"] == "Été"


def test_an_unreadable_file_is_named_and_the_rest_go_in(server):
    bad = ("bad.jsonl", b"{oops")
    alone = upload(server, bad)
    assert (alone.status_code, alone.json()["error"]["code"]) == (400, "unreadable_file")
    reply = upload(server, ("a.txt", b"First."), bad, ("b.md", b"Second."), ("a.txt", b"Third.")).json()
    assert [each["id"] for each in reply["data"]] == ["a.txt", "b.md"]
    assert [each["id"] for each in reply["skipped"]] == ["bad.jsonl", "a.txt"]
    assert reply["skipped"][0]["message"].startswith("bad.jsonl is not valid JSON")


@pytest.mark.parametrize(
    ("method", "path", "options", "cause"),
    [
        ("POST", "/v1/documents", {"json": {"id": "a"}}, "text"),
        ("POST", "/v1/documents", {"json": {"id": "", "text": "a"}}, "id must be"),
        ("POST", "/v1/documents", {"json": {"text": "a", "meta": {}}}, "meta"),
        ("PUT", "/v1/documents/a", {"json": {"id": "b", "text": "a"}}, "differs"),
        ("POST", "/v1/documents", {"files": {"file": ("a.txt", b"a")}, "data": {"metadata": "["}}, "JSON object"),
        ("POST", "/v1/documents", {"files": {"path": (None, "notes.txt")}}, "takes a file"),
        ("POST", "/v1/documents", {"content": "x", "headers": {"content-type": "multipart/form-data"}}, "multipart"),
        (
            "POST",
            "/v1/documents",
            {
                "content": '--b\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\nHalf',
                "headers": {"content-type": "multipart/form-data; boundary=b"},
            },
            "cut short",
        ),
        ("GET", "/v1/documents?limit=0", {}, "limit"),
        ("POST", "/v1/search", {"json": {"query": "a", "mode": "fuzzy"}}, "mode"),
        ("POST", "/v1/search", {"json": {"query": "a", "filters": {}}}, "filters"),
        ("POST", "/v1/search", {"json": {"query": "a", "rerank": True}}, "--reranker"),
    ],
)
def test_a_bad_request_names_its_fault(shared_server, method, path, options, cause):
    reply = shared_server.request(method, path, **options)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("headers", [{"origin": "https://example.com"}, {"host": "example.com"}])
def test_a_web_page_cannot_reach_the_documents(server, headers):
    chat = {"model": "tiny+documents", "messages": [{"role": "user", "content": "Soup?"}]}
    for method, path, body in (
        ("GET", "/v1/documents", None),
        ("GET", "/v1/documents/leave", None),
        ("DELETE", "/v1/documents/leave", None),
        ("POST", "/v1/documents", {"text": "a"}),
        ("POST", "/v1/search", {"query": "soup"}),
        ("POST", "/generate", {"content": "Soup?"}),
        ("POST", "/layar/gpt/generate", {"content": "Soup?", "sources": [{"rawText": "a", "documentId": "leave"}]}),
        ("POST", "/v1/chat/completions", chat),
    ):
        assert server.request(method, path, json=body, headers=headers).status_code == 403, path
    assert [model["id"] for model in server.get("/v1/models", headers=headers).json()["data"]] == ["tiny"]
    own = {"content": "Soup?", "sources": [{"rawText": "No soup."}], "max_tokens": 1, "rag_skip_enabled": True}
    assert [chunk["text"] for chunk in server.post("/generate", own, headers=headers).json()["chunksUsed"]] == [
        "No soup."
    ]


def test_a_document_can_be_fetched_changed_and_sent_back(server):
    changed = server.get("/v1/documents/leave").json() | {"text": "Staff get thirty days."}
    assert server.request("PUT", "/v1/documents/leave", json=changed).json()["status"] == "replaced"
    stored = server.get("/v1/documents/leave").json()
    assert (stored["text"], stored["characters"], stored["metadata"]) == (changed["text"], 22, {"topic": "leave"})


def test_a_file_sent_as_the_body_is_refused_with_the_remedy(server):
    reply = server.request("POST", "/v1/documents", content=b"%PDF-1.4")
    assert reply.status_code == 400
    assert "curl -F file=@" in reply.json()["error"]["message"]
