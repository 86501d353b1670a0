"""Offers the Python API for documents."""

import copy
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, cast

from tokenmill.config.collections import DEFAULT_COLLECTION, check_collection
from tokenmill.config.settings import ModelSettings, RetrievalSettings, Settings
from tokenmill.errors import InvalidRequestError
from tokenmill.llm.api import LLM, served_model
from tokenmill.llm.host import ModelHost
from tokenmill.llm.params import SamplingOptions, sampling_params
from tokenmill.llm.request import Request
from tokenmill.llm.served import ServedModel
from tokenmill.rag.answering.grounding import Grounding
from tokenmill.rag.answering.prompt import PlainConversation
from tokenmill.rag.answering.question import DEFAULT_ANSWER_TOKENS, Message, Question
from tokenmill.rag.answering.sources import every_document
from tokenmill.rag.answering.stopwatch import Stopwatch
from tokenmill.rag.ingesting import ingest
from tokenmill.rag.library import Library
from tokenmill.rag.results import Answer, Ingested
from tokenmill.rag.search.query import Hit, Mode, Query
from tokenmill.rag.store.documents import Document, DocumentNotFoundError
from tokenmill.rag.store.records import CheckWanted, always_wanted
from tokenmill.rag.syncing import find_leftovers, require_folder
from tokenmill.types.observation import RETRIEVAL_TIMINGS
from tokenmill.types.sampling import RANDOMNESS_FIELDS
from tokenmill.types.timeline import now


class SearchOptions(TypedDict, total=False):
    num_hits: int  # This counts hits over all documents, and is 5 by default.
    chunk_size: int | None  # This is the most tokens that a hit may have.
    mode: Mode
    document_ids: Sequence[str] | None  # None searches all documents.
    where: Mapping[str, Any]  # This maps a metadata key to its value, or to a list of accepted values.
    rerank: bool | None  # None reranks if there is a reranker.
    min_similarity: float | None


class AskOptions(SearchOptions, SamplingOptions, total=False):
    pass


class DocumentStore:
    """Stores documents, searches them and answers from them. Several threads may use it at once.

    `data_dir` is what `tokenmill serve --data-dir` takes. With None, and no `store`, the documents live in memory.
    Every method works on one `collection`.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None,
        *,
        embedder: str | os.PathLike[str] = RetrievalSettings.embedder,
        reranker: str | os.PathLike[str] | None = None,
        store: str | None = None,
        threads: int | None = None,
        collection: str = DEFAULT_COLLECTION,
    ) -> None:
        check_collection(collection)
        settings = RetrievalSettings(
            embedder=os.fspath(embedder), reranker=os.fspath(reranker) if reranker else None, store=store
        )
        encoders = _Encoders(Settings(models=(), threads=threads))
        library = Library.open(settings, None if data_dir is None else Path(data_dir), encoders.load)
        self._library = library.within(collection)
        self._close = weakref.finalize(self, _close, library, encoders)
        self._opener: DocumentStore | None = None

    def collection(self, name: str) -> Self:
        """Return another collection of the same store. The two share their models, and close together."""
        other = copy.copy(self)
        # The reference keeps this object from being collected, which would close the store.
        other._library, other._opener = self._library.within(check_collection(name)), self
        return other

    def collections(self) -> dict[str, int]:
        """Return the number of documents in each collection that has any."""
        return {name: totals.documents for name, totals in self._library.collections().items()}

    def add(self, id: str, text: str, metadata: Mapping[str, Any] | None = None) -> Ingested:
        """Store a text, in place of any that has this id."""
        return self._put(Document(id, text, metadata or {}))

    def ingest(
        self,
        *paths: str | os.PathLike[str],
        progress: Callable[[Ingested, float], None] | None = None,
        metadata: Mapping[str, Any] | None = None,
        encoding: str | None = None,
        sync: bool = False,
        force: bool = False,
    ) -> list[Ingested]:
        """Store files and whole folders. `progress` gets each result, and the share of the work that is done.

        `metadata` is added to every document. `encoding` is that of the text files that are not Unicode. `sync` removes
        the documents that have left the folders, but refuses a folder that looks unmounted unless `force` is set.
        """
        if sync:
            require_folder(paths)
        has_ended = threading.Event()

        def check_wanted() -> None:
            if has_ended.is_set():
                raise CancelledError

        try:
            put = partial(self._put, check_wanted=check_wanted)
            run = ingest(paths, put, progress or (lambda *_: None), metadata=metadata, encoding=encoding)
        finally:  # After Ctrl-C or a failure, other threads are still embedding.
            has_ended.set()
        leftovers = find_leftovers(run, self._sources)
        if not sync:
            if leftovers.stale:
                logging.getLogger("tokenmill.store").warning("%s Pass sync=True to remove them.", leftovers.summary)
            return run.results
        if not force:
            leftovers.require_mounted()
        for id_ in leftovers.stale:
            with suppress(DocumentNotFoundError):  # Someone else may have deleted it meanwhile.
                self.delete(id_)
        return [*run.results, *(Ingested(id=id_, status="removed") for id_ in leftovers.stale)]

    def get(self, id: str) -> Document:
        return self._library.get(id)

    def ids(self) -> list[str]:
        return [info.id for info in every_document(self._library)]

    def delete(self, id: str) -> None:
        self._library.delete(id)

    def search(self, query: str, **options: Unpack[SearchOptions]) -> list[Hit]:
        """Return the passages that match the query, the best first."""
        given: dict[str, Any] = dict(options)
        return self._library.search(Query(text=query, hit_tokens=given.pop("chunk_size", None), **given)).hits

    def ask(
        self,
        llm: LLM,
        question: str | Sequence[Message],
        *,
        texts: Sequence[str] = (),
        skip_search: bool = False,
        **options: Unpack[AskOptions],
    ) -> Answer:
        """Answer a question, or a conversation's last one, from the documents.

        `texts` are sources that are not stored. With them, only the documents in `document_ids` are searched too.
        """
        return self._answer(llm, "generate", question, texts, {**options, "skip_search": skip_search})

    def summarize(
        self,
        llm: LLM,
        request: str = "Summarise the text.",
        *,
        texts: Sequence[str] = (),
        **options: Unpack[AskOptions],
    ) -> Answer:
        """Summarise sources of any length, which are chosen as for `ask`."""
        return self._answer(llm, "summarize", request, texts, dict(options))

    def close(self) -> None:
        """Close the store and free the embedder. This also happens when the object is collected."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sources(self, folder: str) -> list[tuple[str, str]]:
        return [(info.id, info.source.path) for info in self._library.ingested_from(folder) if info.source]

    def _put(self, document: Document, check_wanted: CheckWanted = always_wanted) -> Ingested:
        (receipt,) = self._library.put([document], check_wanted)
        return Ingested(id=document.id, status=receipt.status, chunks=receipt.info.chunks)

    def _answer(
        self,
        llm: LLM,
        task: Literal["generate", "summarize"],
        asked: str | Sequence[Message],
        texts: Sequence[str],
        options: dict[str, Any],
    ) -> Answer:
        stopwatch, model = Stopwatch(now()), served_model(llm)
        searching = {
            name: options.pop(name) for name in (*SearchOptions.__optional_keys__, "skip_search") if name in options
        }
        if texts and searching.get("document_ids") is None:
            searching["document_ids"] = []
        raw_texts = [texts] if isinstance(texts, str) else texts
        question = Question(messages=_conversation(asked), task=task, raw_texts=raw_texts, **searching)
        if all(options.get(name) is None for name in RANDOMNESS_FIELDS):
            options["temperature"] = 0
        params = sampling_params(cast(SamplingOptions, options), model)
        limited = replace(params, max_tokens=params.max_tokens or DEFAULT_ANSWER_TOKENS)
        request = Request(model, PlainConversation(question.messages), limited)
        grounding = Grounding(request, question, params.max_tokens, stopwatch)
        grounding.apply(self._library)
        (completion,) = request.completions()
        return Answer(
            text=completion.text,
            passages=grounding.used,
            warnings=grounding.warnings,
            found_nothing=grounding.found_nothing,
            finish_reason="length" if completion.finish_reason == "length" else "stop",
            prompt_tokens=completion.prompt_tokens,
            cached_tokens=completion.cached_tokens,
            timings=dict.fromkeys(RETRIEVAL_TIMINGS, 0.0) | stopwatch.finish(request.timeline),
        )


class _Encoders:
    """The embedder and the reranker share an engine, which starts with the first of them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self.host: ModelHost | None = None

    def load(self, model: ModelSettings) -> ServedModel:
        with self._lock:
            if self.host:
                return self.host.add(model)
            self.host = ModelHost(replace(self._settings, models=(model,)))
            return next(iter(self.host.models.values()))


def _close(library: Library, encoders: _Encoders) -> None:
    library.close()
    if encoders.host:
        encoders.host.close()


def _conversation(asked: str | Sequence[Message]) -> Sequence[Message]:
    if isinstance(asked, str):
        return [{"role": "user", "content": asked}]
    if not all(isinstance(each, Mapping) and "role" in each and isinstance(each.get("content"), str) for each in asked):
        message = 'A question is a string, or a list of messages such as {"role": "user", "content": "Why?"}.'
        raise InvalidRequestError(message, param="question")
    return asked
