"""Uploads and deletions, and the order in which they get to work.

A short note is stored in milliseconds, and a book in minutes. So changes are sorted into classes by size, and each
class has turns of its own: a change waits only for others of its class. The engine shares its steps among all that run.

An upload takes two turns, one after the other. The first, for reading it, goes by the size of its body. The second, for
storing it, goes by the length of its text, which in a PDF or a DOCX can be far smaller or far larger.
"""

import asyncio
import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import cache
from typing import Literal, ParamSpec, TypeVar

from typing_extensions import TypedDict

from tokenmill.errors import InvalidRequestError, OverloadedError
from tokenmill.rag.library import Library
from tokenmill.rag.places import Place, PlaceMark
from tokenmill.rag.store.documents import Document, Source, sha256
from tokenmill.rag.store.records import CheckWanted
from tokenmill.server.body import parse_object
from tokenmill.server.retrieval.documents import ChooseLibrary, ListedDocument, described
from tokenmill.server.retrieval.schema import DocumentBody
from tokenmill.server.retrieval.uploads import Upload, parse_form
from tokenmill.server.retrieval.workers import MAX_PENDING, Workers

P = ParamSpec("P")
T = TypeVar("T")

NOT_DURABLE = "The server keeps documents in memory only, and loses them when it stops. Start it with --data-dir."

# These sizes separate the classes. They count the bytes of a body, or the characters of a text.
SIZE_BOUNDS = (16 * 2**10, 512 * 2**10)
TURNS = 4  # Each class has this many. Together they leave 4 of the embedder's 16 slots to the queries of searches.

_NUM_CLASSES = len(SIZE_BOUNDS) + 1
# A GET adds these to a document. They are ignored, so that its reply can be changed and sent back.
_READ_ONLY = ListedDocument.__required_keys__ - {"id", "metadata", "collection"}


class StoredDocument(ListedDocument):
    status: Literal["created", "replaced", "unchanged"]
    embedded_chunks: int
    durable: bool
    warnings: list[str]


class SkippedFile(TypedDict):
    id: str
    message: str


class StoredFiles(TypedDict):
    """This is the reply to a form with several files."""

    object: Literal["list"]
    data: list[StoredDocument]
    skipped: list[SkippedFile]


class DeletedDocument(TypedDict):
    id: str
    object: Literal["document"]
    deleted: Literal[True]


class Changes:
    """Lives on the I/O loop. To stop a change, cancel its task and make its `check_wanted` raise."""

    def __init__(self) -> None:
        self._reading = [asyncio.Semaphore(TURNS) for _ in range(_NUM_CLASSES)]
        self._storing = [asyncio.Semaphore(TURNS) for _ in range(_NUM_CLASSES)]
        self._deleting = asyncio.Semaphore(TURNS)  # These are apart, since uploads may be waiting for the embedder.
        self._unfinished = Counter[int]()  # It counts the uploads of each class.
        self.workers = Workers((2 * _NUM_CLASSES + 1) * TURNS, "ingest")  # There is a thread for every turn.

    async def upload(
        self, choose: ChooseLibrary, content_type: str, body: bytes, path_id: str | None, check_wanted: CheckWanted
    ) -> StoredDocument | StoredFiles:
        with self._place(len(body)):
            async with AsyncExitStack() as reading:
                await reading.enter_async_context(self._reading[_class_of(len(body))])
                if content_type.lower().startswith("multipart/form-data"):
                    uploads = await self._run(parse_form, content_type, body, path_id)
                    library = choose(uploads[0].collection)
                    if len(uploads) > 1:
                        return await self._put_each(library, uploads, check_wanted)
                    document, warning = await self._run(uploads[0].read, check_wanted)
                else:
                    document, collection = await self._run(_parse, body, path_id)
                    library, warning = choose(collection), None
                async with self._storing[_class_of(len(document.text))]:
                    await reading.aclose()  # Keeping that turn until now bounds the texts that wait in memory.
                    return await self._run(self._put, library, document, warning, check_wanted)

    async def delete(self, library: Library, document_id: str, check_wanted: CheckWanted) -> DeletedDocument:
        with self._place(0):
            async with self._deleting:
                await self._run(library.delete, document_id, check_wanted)
        return {"id": document_id, "object": "document", "deleted": True}

    @contextmanager
    def _place(self, num_bytes: int) -> Iterator[None]:
        size_class = _class_of(num_bytes)
        if self._unfinished[size_class] >= MAX_PENDING:
            raise OverloadedError(f"{MAX_PENDING} changes of about this size are waiting already. Try again shortly.")
        self._unfinished[size_class] += 1
        try:
            yield
        finally:
            self._unfinished[size_class] -= 1

    async def _put_each(self, library: Library, uploads: list[Upload], check_wanted: CheckWanted) -> StoredFiles:
        stored: dict[str, StoredDocument] = {}
        skipped: list[SkippedFile] = []
        for upload in uploads:
            try:
                if upload.id in stored:
                    raise InvalidRequestError(f"{upload.filename} has the name of an earlier file. Rename it.")
                document, warning = await self._run(upload.read, check_wanted)
                async with self._storing[_class_of(len(document.text))]:
                    stored[upload.id] = await self._run(self._put, library, document, warning, check_wanted)
            except InvalidRequestError as error:
                skipped.append({"id": upload.id, "message": str(error)})
        return {"object": "list", "data": list(stored.values()), "skipped": skipped}

    async def _run(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self.workers.submit(job, *args, **kwargs))

    def _put(
        self, library: Library, document: Document, warning: str | None, check_wanted: CheckWanted
    ) -> StoredDocument:
        (receipt,) = library.put([document], check_wanted)
        warnings = [warning] if warning else []
        if not library.is_durable:
            _log_not_durable()
            warnings.append(NOT_DURABLE)
        return {
            **described(receipt.info, library),
            "status": receipt.status,
            "embedded_chunks": receipt.embedded_chunks,
            "durable": library.is_durable,
            "warnings": warnings,
        }


def _class_of(size: int) -> int:
    return bisect_left(SIZE_BOUNDS, size)


def _parse(body: bytes, path_id: str | None) -> tuple[Document, str | None]:
    """Gives the document, and the collection if the body names one."""
    try:
        fields = parse_object(body)
    except InvalidRequestError as error:
        remedy = 'Send {"id": ..., "text": ...}, or a file in a form, as in curl -F file=@notes.pdf.'
        raise InvalidRequestError(f"{error} {remedy}", code=error.code) from None
    given = DocumentBody.parse({name: value for name, value in fields.items() if name not in _READ_ONLY})
    if path_id is not None and given.id not in (None, path_id):
        raise InvalidRequestError("The id in the body differs from the one in the path.", param="id")
    # Named after its text, a document that is sent twice is stored once.
    default_id = path_id or f"doc-{sha256(given.text)[:24]}"
    document_id = default_id if given.id is None else given.id
    places = tuple(PlaceMark(each.start, Place.from_json(each.model_dump(exclude={"start"}))) for each in given.places)
    source = Source(given.source.path, given.source.metadata) if given.source else None
    return Document(document_id, given.text, given.metadata, places=places, source=source), given.collection


@cache
def _log_not_durable() -> None:
    logging.getLogger("tokenmill.server").warning(NOT_DURABLE)
