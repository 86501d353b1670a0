import threading
from concurrent.futures import CancelledError, Future

import pytest

from support.retrieval import LIBRARY, filler
from support.server import PATIENCE_S
from tokenmill import LLM, DocumentStore, InvalidRequestError
from tokenmill.rag.answering.sources import every_document
from tokenmill.rag.library import Library


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, max_context=512, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    files, data_dir = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("data")
    (files / "pets.md").write_text("Dogs may visit on Mondays.")
    with DocumentStore(data_dir, threads=1) as first:
        assert [each.status for each in first.ingest(files)] == ["created"]
        for name, text in LIBRARY.items():
            first.add(name, text, {"topic": name})
    with DocumentStore(data_dir, threads=1) as reopened:
        yield reopened


def test_documents_are_kept_searched_and_deleted(documents):
    assert documents.search("Are pets allowed?")[0].metadata == {"filename": "pets.md"}
    assert [hit.document_id for hit in documents.search("pets", where={"topic": "leave"})] == ["leave"]
    assert documents.add("old", "Gone soon.").chunks == 1
    assert documents.get("old").text == "Gone soon."
    documents.delete("old")
    assert documents.ids()[1:] == sorted(LIBRARY)
    with pytest.raises(InvalidRequestError, match="no document"):
        documents.get("old")


def test_an_interrupted_ingest_stops_the_documents_in_flight(documents, tmp_path, monkeypatch):
    (tmp_path / "long.txt").write_text(filler(200))
    (tmp_path / "unreadable.txt").touch()  # it is reported while the other is in flight
    put, started, outcome = Library.put, threading.Event(), Future()

    def watched_put(*arguments):
        started.set()
        try:
            outcome.set_result(put(*arguments))
        except Exception as error:
            outcome.set_result(error)
            raise

    def interrupt(*_):
        started.wait(PATIENCE_S)
        raise KeyboardInterrupt

    monkeypatch.setattr(Library, "put", watched_put)
    with pytest.raises(KeyboardInterrupt):
        documents.ingest(tmp_path, progress=interrupt)
    assert isinstance(outcome.result(PATIENCE_S), CancelledError)


def test_a_question_is_answered(documents, llm):
    answer = documents.ask(llm, "When is soup served?", num_hits=1, max_tokens=3)
    assert [(each.number, each.text) for each in answer.passages] == [(1, LIBRARY["canteen"])]
    assert answer.timings["overall"] > answer.timings["index_and_retrieve"] > answer.timings["query_embedding"] > 0
    own = documents.ask(llm, [{"role": "user", "content": "Soup?"}], texts=["No soup."], max_tokens=1)
    assert [each.document_id for each in own.passages] == ["rawText-0"]
    with pytest.raises(TypeError, match="numhits"):
        documents.ask(llm, "Soup?", numhits=1)


def test_summaries_are_summarised_until_they_fit(documents, llm):
    text = filler(40)
    answer = documents.summarize(llm, texts=[text], max_tokens=1)
    assert " ".join(each.text for each in answer.passages).split() == text.split()
    assert answer.prompt_tokens < 512


def test_a_summary_of_the_whole_store_outlives_a_deletion(documents, llm, monkeypatch):
    def listed_and_then_deleted(library):
        infos = list(every_document(library))
        library.delete("brief")
        return infos

    documents.add("brief", "Gone soon.")
    monkeypatch.setattr("tokenmill.rag.answering.sources.every_document", listed_and_then_deleted)
    answer = documents.summarize(llm, max_tokens=1)
    assert {each.document_id for each in answer.passages} == set(documents.ids())
