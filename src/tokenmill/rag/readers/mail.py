"""Reads an e-mail or a mailbox, and each attachment with the reader for its kind."""

import email
import email.policy
import mimetypes
import re
from collections.abc import Iterator
from email.errors import CloseBoundaryNotFoundDefect, InvalidBase64LengthDefect, StartBoundaryNotFoundDefect
from email.message import EmailMessage
from typing import cast

from tokenmill.rag.places import Place
from tokenmill.rag.readers.contents import Reading, UnreadableFileError
from tokenmill.rag.readers.html import encoding_of_label, read_page
from tokenmill.rag.readers.kinds import kind_of, read_kind
from tokenmill.rag.readers.plain import text_of
from tokenmill.rag.readers.structure import Attachment, Block, Heading, to_contents

MAX_DEPTH = 10
_MAILBOX_SEPARATOR = re.compile(rb"^From \S+ +\w{3} \w{3} [^\n]*\n", re.MULTILINE)
_LOSSES = (CloseBoundaryNotFoundDefect, StartBoundaryNotFoundDefect, InvalidBase64LengthDefect)
_SIGNATURES = ("pkcs7-signature", "x-pkcs7-signature", "pgp-signature")


def read(data: bytes, reading: Reading) -> Iterator[Block]:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    for each in filter(None, _MAILBOX_SEPARATOR.split(data)) if data.startswith(b"From ") else [data]:
        yield Place()
        yield from _message(email.message_from_bytes(each, policy=email.policy.default), reading)


def _message(message: EmailMessage, reading: Reading) -> Iterator[Block]:
    if subject := str(message.get("Subject", "")):
        yield Heading(0, subject, f"Subject: {subject}")
    yield "\n".join(f"{name}: {value}" for name in ("From", "To", "Cc", "Date") if (value := message.get(name)))
    parts = list(_shown_parts(message))
    for part in filter(_is_body, parts):
        declared = encoding_of_label(label) if (label := part.get_content_charset()) else None
        if part.get_content_subtype() == "html":
            yield from read_page(_bytes(part), reading, declared)
        else:
            yield text_of(_bytes(part), reading, declared).strip()
    for part in parts:
        if not _is_body(part):
            yield from _attachment(part, reading)
    if any(isinstance(defect, _LOSSES) for part in message.walk() for defect in part.defects):
        reading.warn("The message is damaged or cut short, so a part of it may be missing.")


def _shown_parts(part: EmailMessage) -> Iterator[EmailMessage]:
    kind = part.get_content_type()
    if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
        yield part
    elif part.get_content_maintype() == "multipart" and part.is_multipart():
        children = cast(list[EmailMessage], list(part.iter_parts()))
        if kind == "multipart/alternative":
            # These are versions of one text, and the last is the richest, which keeps tables and what is struck out.
            versions = [each for each in children if _is_body(each) or each.is_multipart()]
            children = [each for each in children if each not in versions[:-1]]
        for child in children:
            yield from _shown_parts(child)
    elif part.get_content_subtype() not in _SIGNATURES and kind != "text/css":
        yield part


def _is_body(part: EmailMessage) -> bool:
    is_text = part.get_content_type() in ("text/plain", "text/html")
    return is_text and not part.is_attachment() and not part.get_filename()


def _attachment(part: EmailMessage, reading: Reading) -> Iterator[Block]:
    kind = part.get_content_type()
    name = " ".join((part.get_filename() or f"unnamed{mimetypes.guess_extension(kind) or ''}").split())[-200:]
    name = name.encode(errors="replace").decode().replace("\0", "")
    declared = encoding_of_label(label) if (label := part.get_content_charset()) else None
    inner = Reading(reading.encoding or declared, reading.depth + 1)
    if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
        reading.leave_out("text that is encrypted or sealed in a signature")
    elif part.get_content_maintype() == "image":
        reading.leave_out(f"the picture {name}" if part.is_attachment() else "pictures")
    elif inner.depth > MAX_DEPTH:
        reading.leave_out(f"attachments more than {MAX_DEPTH} messages deep")
    else:
        try:
            if part.is_multipart():  # This is a forwarded message.
                contents = to_contents(_message(cast(EmailMessage, part.get_payload(0)), inner), inner)
            else:
                contents = read_kind(kind_of(name, data := _bytes(part)), data, inner)
        except UnreadableFileError as error:
            reading.warn(f"The attachment {name} was left out: it {error}")
        else:
            reading.warn(contents.warning and f"In the attachment {name}: {contents.warning}")
            yield Attachment(name, contents)


def _bytes(part: EmailMessage) -> bytes:
    return cast(bytes | None, part.get_payload(decode=True)) or b""
