"""Documents from a form with files."""

from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from tokenmill.config.encodings import check_encoding
from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.rag.readers import UnreadableFileError, read_file
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.records import CheckWanted
from tokenmill.server.body import parse_object

MAX_PARTS = 1000


@dataclass(frozen=True)
class Upload:
    id: str
    filename: str
    data: bytes
    metadata: dict[str, Any]
    collection: str | None = None
    encoding: str | None = None

    def read(self, check_wanted: CheckWanted) -> tuple[Document, str | None]:
        """Gives the document, and a warning if part of the file is left out."""
        try:
            contents = read_file(self.filename, self.data, check_wanted, encoding=self.encoding)
        except UnreadableFileError as error:
            raise UnreadableFileError(f"{self.filename} {error}") from None
        metadata = {"filename": self.filename} | self.metadata
        warning = contents.warning and f"{self.filename}: {contents.warning}"
        return Document(self.id, contents.text, metadata, places=contents.places), warning


def parse_form(content_type: str, body: bytes, document_id: str | None) -> list[Upload]:
    """Gives the form's files, of which there is at least one. `document_id` is the id in the request's path, if any."""
    fields, files = _parts(content_type, body)
    document_id = document_id or fields.pop("id", b"").decode(errors="replace")
    if not files or fields.keys() - {"id", "metadata", "collection", "encoding"}:
        message = (
            "A form takes a file, as in curl -F file=@notes.pdf, and optionally the fields id, metadata, collection "
            "and encoding."
        )
        raise InvalidRequestError(message, param="file")
    if document_id and len(files) > 1:
        raise InvalidRequestError(f"One id cannot name {len(files)} files. Send them one by one.", param="id")
    try:
        metadata = parse_object(fields.get("metadata") or b"{}")
    except InvalidRequestError:
        raise InvalidRequestError("The form's metadata must be a JSON object.", param="metadata") from None
    collection = fields["collection"].decode(errors="replace") if "collection" in fields else None
    try:
        encoding = check_encoding(fields["encoding"].decode(errors="replace")) if fields.get("encoding") else None
    except SettingsError as error:
        raise InvalidRequestError(str(error), param="encoding") from None
    return [
        Upload(document_id or name, PureWindowsPath(name).name, data, metadata, collection, encoding)
        for name, data in files
    ]


def _parts(content_type: str, body: bytes) -> tuple[dict[str, bytes], list[tuple[str, bytes]]]:
    from python_multipart.multipart import Field, File, FormParser, parse_options_header

    fields: list[Field] = []
    files: list[File] = []
    boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
    if body.count(b"--" + boundary) > MAX_PARTS + 1 and boundary:
        raise InvalidRequestError(f"A form may have at most {MAX_PARTS} parts.", param="file")
    try:
        config = {"MAX_MEMORY_FILE_SIZE": len(body)}  # With this, nothing is spooled to a disk.
        parser = FormParser(
            "multipart/form-data", fields.append, files.append, boundary=boundary or None, config=config
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise InvalidRequestError(f"The body is not a valid multipart form: {error}.", param="file") from None
    if b"--" + boundary + b"--" not in body:
        raise InvalidRequestError("The form is cut short. Send it again.", param="file")
    for file in files:
        file.file_object.seek(0)
    return (
        {(field.field_name or b"").decode(errors="replace"): field.value or b"" for field in fields},
        [((file.file_name or b"upload").decode(errors="replace"), file.file_object.read()) for file in files],
    )
