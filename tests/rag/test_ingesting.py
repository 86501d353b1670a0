import json
import os
from concurrent.futures import wait

import pytest

from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.rag import ingesting
from tokenmill.rag.ingesting import ingest
from tokenmill.rag.readers import MAX_FILE_BYTES
from tokenmill.rag.results import Ingested
from tokenmill.rag.store.errors import StoreFullError
from tokenmill.server.retrieval.changes import SIZE_BOUNDS, TURNS


def run(*paths):
    stored, shares = {}, []

    def put(document):
        if document.text == "Refuse me.":
            raise InvalidRequestError("No.")
        stored[document.id] = document
        return Ingested(id=document.id, status="created", chunks=1)

    results = ingest(paths, put, lambda _, share: shares.append(share)).results
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)
    return stored, {result.id: result.note for result in results if result.status == "skipped"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_what_cannot_be_stored_is_named_and_the_rest_goes_in(tmp_path):
    good = {"a/README.MD": "One.", "b/README.MD": "Two.", "LICENSE": "Named on its own."}
    write(tmp_path, {**good, ".git/x.txt": "x", "~$a.docx": "x", "x.png": "x", "no.txt": "Refuse me.", "nil.txt": ""})
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.txt")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "link.txt").symlink_to("x" * 300)
    stored, skipped = run(tmp_path, tmp_path / "a" / ".." / "a", tmp_path / "LICENSE")
    assert {name: each.text for name, each in stored.items()} == {str(tmp_path / n): t for n, t in good.items()}
    causes = {
        "x.png": "known kind", "no.txt": "was refused: No.", "nil.txt": "empty", "huge.txt": "larger than",
        "pipe.txt": "not a regular file", "loop": "link to a folder", "link.txt": "not a regular file",
    }  # fmt: skip
    assert skipped.keys() == {str(tmp_path / name) for name in causes}
    assert all(cause in skipped[str(tmp_path / name)] for name, cause in causes.items())


def test_records_with_id_and_text_are_documents_of_their_own(tmp_path):
    records = [{"id": "x", "text": "One.", "year": 1, "metadata": {"by": "Ann"}}, {"id": "y", "text": "Two."}]
    lines = "\n".join(map(json.dumps, records))
    write(tmp_path, {"a.jsonl": lines, "b.jsonl": '{"id": "y", "text": "Other."}', "c.jsonl": '{"text": "Three."}'})
    stored, skipped = run(tmp_path)
    assert {name: each.text for name, each in stored.items()} == {
        "x": "One.", "y": "Two.", str(tmp_path / "c.jsonl"): "text: Three.",
    }  # fmt: skip
    assert stored["x"].metadata == {"year": 1, "by": "Ann"}
    assert "b.jsonl" in skipped["y"]


def test_a_name_in_a_legacy_encoding_is_kept_apart(tmp_path):
    write(tmp_path, {os.fsdecode(b"caf\xe9.txt"): "One.", os.fsdecode(b"caf\xe8.txt"): "Two."})
    assert run(tmp_path)[0].keys() == {f"{tmp_path}/caf\\xe9.txt", f"{tmp_path}/caf\\xe8.txt"}


def test_a_wrong_path_or_a_failing_store_ends_the_run(tmp_path):
    def put(_):
        raise StoreFullError("The disk is full.")

    write(tmp_path, {"a.txt": "One."})
    with pytest.raises(SettingsError, match=r"no file or folder at .*typo"):
        ingest([tmp_path, tmp_path / "typo"], put, print)
    (tmp_path / "loop").symlink_to("loop")
    for path in ("x" * 300, tmp_path / "loop"):
        with pytest.raises(SettingsError, match="no file or folder at"):
            ingest([path], put, print)
    with pytest.raises(StoreFullError):
        ingest([tmp_path], put, print)


def test_a_record_without_text_is_named(tmp_path):
    write(tmp_path, {"a.jsonl": '{"id": "x", "text": null}\n{"id": "y", "text": "Two."}'})
    (result,) = ingest([tmp_path], lambda document: Ingested(id=document.id, status="created"), print).results
    assert (result.id, result.note) == ("y", "Records without text were left out: 'x'.")


@pytest.mark.parametrize(("chars", "together"), [(SIZE_BOUNDS[0], TURNS), (SIZE_BOUNDS[0] + 1, TURNS // 2)])
def test_long_documents_leave_half_of_a_server_s_turns_to_others(tmp_path, monkeypatch, chars, together):
    write(tmp_path, {f"{number}.txt": "a" * chars for number in range(8)})
    counts = []
    monkeypatch.setattr(ingesting, "wait", lambda pending, **how: counts.append(len(pending)) or wait(pending, **how))
    run(tmp_path)
    assert max(counts) == together


def test_records_that_comments_turn_into_one_text_are_named(tmp_path):
    write(tmp_path, {"a.jsonl": '// exported\n{"id": "y", "text": "Two."}'})
    (result,) = ingest([tmp_path], lambda document: Ingested(id=document.id, status="created"), print).results
    assert "comment lines" in result.note
