"""Teams with keys of their own on one real server, over HTTP and through the commands."""

import json

import pytest
import typer
from typer.testing import CliRunner

from support.document_files import pdf_of
from support.keys import bearer
from support.server import running_server
from tokenmill.cli.documents import documents_app
from tokenmill.cli.ingest import ingest
from tokenmill.cli.remote import parse_pairs
from tokenmill.config.keys import hash_of
from tokenmill.errors import SettingsError, TokenmillError

KEYS = {
    "hr": 'write_collections = ["hr"]',
    "sales": 'read_collections = []\nwrite_collections = ["sales"]',
    "auditor": 'read_collections = ["*"]',
    "plain": "",
}
NOTES = {"default": "Lunch is at noon.", "hr": "Salaries rise in May.", "sales": "Prices fall in June."}
MAY_READ = {"hr": {"default", "hr"}, "sales": {"sales"}, "auditor": {*NOTES}, "plain": {"default"}, "api": {"default"}}

commands = typer.Typer()
commands.command()(ingest)
commands.add_typer(documents_app, name="documents")


@pytest.fixture(scope="module")
def teams(tiny_model, tmp_path_factory):
    tables = "".join(f'[keys.{name}]\nsha256 = "{hash_of(name.encode())}"\n{lists}\n' for name, lists in KEYS.items())
    file = tmp_path_factory.mktemp("teams") / "tokenmill.toml"
    file.write_text(f'[models.tiny]\nsource = "{tiny_model}"\n{tables}')
    flags = ("--admin-key", "admin", "--api-key", "api", "--threads", 1, "--max-context", 512)
    with running_server(file, *flags, "--data-dir", file.parent) as server:
        for collection, text in NOTES.items():
            body = {"id": "notes.txt", "text": text, "collection": collection}
            server.post("/v1/documents", body, headers=bearer("admin")).raise_for_status()
        yield server


def reads(name):
    """Every way to read a collection, as a method, a path and a body."""
    question = " ".join(NOTES.values())
    chat = {"model": "tiny+documents", "messages": [{"role": "user", "content": question}], "max_tokens": 1}
    generate = {"task": "generate", "content": question, "max_tokens": 1, "collection": name}
    return [
        ("GET", f"/v1/documents?collection={name}", None),
        ("GET", f"/v1/documents/notes.txt?collection={name}", None),
        ("POST", f"/v1/search?collection={name}", {"query": question}),
        ("POST", "/v1/search", {"query": question, "collection": name, "document_ids": ["notes.txt"]}),
        ("POST", "/generate", generate | {"sources": [{"documentId": "notes.txt"}], "rag_skip_enabled": True}),
        ("POST", "/layar/gpt/generate", generate | {"task": "summarize"}),
        ("POST", "/v1/chat/completions", chat | {"model": f"tiny+documents:{name}"}),
        ("POST", "/v1/chat/completions", chat | {"collection": name, "stream": True}),
        ("POST", "/v1/chat/completions", chat | {"retrieval": {"collection": name}}),
    ]


def writes(name):
    form = {"files": {"file": ("new.txt", b"New.")}, "data": {"collection": name}}
    return [
        ("POST", "/v1/documents", {"json": {"id": "new.txt", "text": "New.", "collection": name}}),
        ("POST", "/v1/documents", form),
        ("POST", "/v1/documents", form | {"files": [("file", ("new.txt", b"New.")), ("file", ("nil.txt", b""))]}),
        ("PUT", f"/v1/documents/new.txt?collection={name}", {"json": {"text": "New."}}),
        ("DELETE", f"/v1/documents/new.txt?collection={name}", {}),
    ]


@pytest.mark.parametrize("key", MAY_READ)
def test_a_key_reads_its_collections_and_no_other(teams, key):
    for name in (*NOTES, *(["unknown"] if key != "auditor" else [])):
        for method, path, body in reads(name):
            reply = teams.request(method, path, json=body, headers=bearer(key))
            if name not in MAY_READ[key]:
                assert (reply.status_code, reply.json()["error"]["code"]) == (403, "collection_not_allowed"), path
            elif "/v1/documents?" in path:
                assert (reply.json()["total"], reply.json()["data"][0]["collection"]) == (1, name)
            else:
                assert [text for text in NOTES.values() if text in reply.text] == [NOTES[name]], (path, reply.text)
    assert {each["id"] for each in teams.get("/v1/collections", headers=bearer(key)).json()["data"]} == MAY_READ[key]
    models = {each["id"] for each in teams.get("/v1/models", headers=bearer(key)).json()["data"] if "+" in each["id"]}
    assert models == {f"tiny+documents:{name}".removesuffix(":default") for name in MAY_READ[key]}


@pytest.mark.parametrize("key", MAY_READ)
def test_a_key_writes_its_collections_and_no_other(teams, key):
    for name in NOTES:
        for method, path, options in writes(name):
            status = teams.request(method, path, headers=bearer(key), **options).status_code
            assert status == (200 if key == name else 403), (name, method, options)
    listed = teams.get("/v1/collections", headers=bearer("admin")).json()["data"]
    assert {each["id"]: each["documents"] for each in listed} == dict.fromkeys(NOTES, 1)


def test_a_request_that_names_no_collection_means_default(teams):
    assert teams.get("/v1/documents/notes.txt", headers=bearer("hr")).json()["text"] == NOTES["default"]
    assert teams.post("/v1/search", {"query": "lunch"}, headers=bearer("sales")).status_code == 403
    assert teams.post("/v1/documents", {"text": "Ours."}, headers=bearer("hr")).status_code == 403


def test_a_key_that_may_not_read_default_still_asks_about_its_own_texts(teams):
    body = {"task": "generate", "content": "When is lunch?", "max_tokens": 1}
    body["sources"] = [{"rawText": "Lunch is at one. " * 200}]
    reply = teams.post("/generate", body, headers=bearer("sales"))
    assert {each["documentId"] for each in reply.json()["chunksUsed"]} == {"rawText-0"}


@pytest.mark.parametrize(
    ("query", "fields"),
    [
        ("?collection=hr", {"collection": "sales"}),
        ("?collection=hr&collection=sales", {}),
        ("?collection=", {}),
        ("?collection=HR", {}),
        ("?colection=hr", {}),
        ("", {"collection": ["hr"]}),
        ("", {"places": [{"start": 99}]}),
        ("", {"places": [{"start": 2}, {"start": 1}]}),
        ("", {"places": [{"start": 0, "pages": [0]}]}),
        ("", {"places": [{"start": 0, "heading": "\ud800"}]}),
        ("", {"source": {"path": "relative"}}),
        ("", {"source": {"path": "/a\0"}}),
    ],
)
def test_an_unclear_upload_is_refused(teams, query, fields):
    content = json.dumps({"text": "Some text.", **fields})
    assert teams.request("POST", f"/v1/documents{query}", content=content, headers=bearer("admin")).status_code == 400


def test_a_team_keeps_its_folder_in_step_with_the_commands(teams, tmp_path, monkeypatch):
    def run(*arguments):
        environment = {"TOKENMILL_URL": teams.url, "TOKENMILL_API_KEY": "hr", "TOKENMILL_COLLECTION": "hr"}
        return CliRunner().invoke(commands, arguments, env=environment, catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    (old := tmp_path / "old #1?.md").write_text("Staff get 25 days of leave.")
    (pdf := tmp_path / "book.pdf").write_bytes(pdf_of("A long preface. " * 70, "Dogs may visit on Mondays."))
    run("ingest", ".", "--metadata", "year=2030")
    path = f"/v1/documents/{pdf}?collection=hr"
    edited = teams.get(path, headers=bearer("hr")).json()
    edited["metadata"]["owner"] = "Ann"
    teams.request("PUT", path.partition("?")[0], json=edited, headers=bearer("hr")).raise_for_status()
    found = teams.post("/v1/search?collection=hr", {"query": "dogs on Mondays"}, headers=bearer("hr"))
    assert 2 in found.json()["hits"][0]["pages"]

    old.rename(tmp_path / "new.md")
    again = run("ingest", ".")
    assert "1 created, 1 unchanged" in again.stdout
    assert "1 stored document is stale" in again.stderr
    assert run("documents", "show", old.name).stdout == "Staff get 25 days of leave.\n"
    shown = json.loads(run("documents", "show", "book.pdf", "--json").stdout)
    assert shown["metadata"] == {"filename": "book.pdf", "year": 2030, "owner": "Ann"}
    assert json.loads(run("ingest", ".", "--sync", "--json").stdout)["removed"] == [str(old)]

    pdf.unlink(), (tmp_path / "new.md").unlink()
    with pytest.raises(SettingsError, match="may be unmounted"):
        run("ingest", ".", "--sync")
    assert [line.split()[-1] for line in run("documents", "list", ".").stdout.splitlines()] == [
        str(pdf),
        f"{tmp_path}/new.md",
    ]
    with pytest.raises(TokenmillError, match=r"no document with the id '\.\.'"):
        run("documents", "delete", "..", "new.md")
    assert "1 document removed" in run("ingest", ".", "--sync", "--force").stdout
    assert run("documents", "collections").stdout == "default: 1 document in 1 chunk\nhr: 1 document in 1 chunk\n"


def test_pairs_on_the_command_line():
    given = ["year=2030", 'id="7"', "v=1.10", "rate=0.5", "x=NaN", "to=a=b", "tag=a", "tag=b", '{"ok": true}', "none="]
    expected = {"year": 2030, "id": "7", "v": "1.10", "rate": 0.5, "x": "NaN", "to": "a=b", "tag": ["a", "b"]}
    assert parse_pairs(given, "--metadata") == expected | {"ok": True, "none": ""}
    for bad in ("year", "=1", '{"a": "b=c"', "[1]"):
        with pytest.raises(SettingsError, match="KEY=VALUE"):
            parse_pairs([bad], "--metadata")
