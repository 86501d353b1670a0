"""`tokenmill ingest` and `tokenmill ask`, against the server of this folder."""

import json

import pytest
import typer
from typer.testing import CliRunner

from support.server import run_tokenmill
from tokenmill.cli.ask import ask
from tokenmill.errors import InvalidRequestError
from tokenmill.server.listener import listen, url_of


def test_a_folder_is_ingested_and_asked_about(server, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "pets [1].md").write_text("Dogs may visit on Mondays.")
    (tmp_path / "broken\x1b[2J.jsonl").write_text("{")
    stored = run_tokenmill("ingest", ".", "--url", server.url, cwd=tmp_path)
    assert (stored.returncode, stored.stdout) == (0, "1 document in 1 chunk: 1 created, 1 skipped.\n")
    assert f"Skipped: {tmp_path}/broken\ufffd[2J.jsonl is not valid JSON" in stored.stderr
    assert f"created   {tmp_path}/sub/pets [1].md (1 chunk)" in stored.stderr

    asked = ("ask", "Are pets allowed?", "--url", server.url, "--max-tokens", 2)
    answer = run_tokenmill(*asked, "--num-hits", 1, "--timings")
    assert "Sources:\n[1] pets [1].md\n    Dogs may visit on Mondays.\n" in answer.stdout
    for line in ("  hybrid_query_search ", "\nprefill ", "\noverall ", "The slowest step was "):
        assert line in answer.stdout
    reply = json.loads(run_tokenmill(*asked, "--json", "--document", "pets [1].md", cwd=tmp_path / "sub").stdout)
    assert [chunk["text"] for chunk in reply["chunksUsed"]] == ["Dogs may visit on Mondays."]


def test_a_question_is_kept_to_a_folder_a_filter_or_a_collection(server, tmp_path):
    def asked(*flags):
        arguments = ["When may dogs visit?", "--url", server.url, "--max-tokens", "1", *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    (app := typer.Typer()).command()(ask)
    for folder in ("old", "older"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder}.md").write_text("Dogs may visit on Mondays.")
    run_tokenmill("ingest", tmp_path, "--url", server.url, "--collection", "pets")
    pets, source = ("--collection", "pets"), "Sources:\n[1] {}.md\n    Dogs may visit on Mondays.\n"
    assert asked(*pets, "--document", f"{tmp_path}/old").endswith(source.format("old"))
    assert asked(*pets, "--filter", "filename=older.md").endswith(source.format("older"))
    assert asked(*pets, "--min-similarity", "0.99").startswith("I found nothing")
    with pytest.raises(InvalidRequestError, match="No stored document comes from"):
        asked("--document", f"{tmp_path}/old")


def test_an_uploaded_file_is_named_as_it_was_uploaded(server, tmp_path):
    (file := tmp_path / "pets #1.md").write_text("Dogs may visit on Mondays.")
    server.request("POST", "/v1/documents", files={"file": (file.name, file.read_bytes())}).raise_for_status()
    asked = ("ask", "Pets?", "--url", server.url, "--max-tokens", 1, "--document", file.name)
    assert "Sources:\n[1] pets #1.md\n" in run_tokenmill(*asked, cwd=tmp_path).stdout


def test_without_a_server_the_remedy_is_named():
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
    failed = run_tokenmill("ask", "Anyone?", "--url", url)
    assert failed.returncode == 1
    assert "tokenmill serve" in failed.stderr
