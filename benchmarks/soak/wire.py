"""A client that can also misbehave, with one connection for each request."""

import asyncio
import http.client
import io
import json
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

PATIENCE_S = 600


@dataclass(frozen=True)
class Reply:
    status: int
    request_id: str | None
    documents: list  # the body, or each event of a stream

    @property
    def error_code(self):
        return self.documents[-1].get("error", {}).get("code")

    @property
    def texts(self):
        """By the index of their choice."""
        texts = {}
        for choice in (choice for document in self.documents for choice in document["choices"]):
            piece = choice.get("text") or choice.get("message", choice.get("delta", {})).get("content") or ""
            texts[choice["index"]] = texts.get(choice["index"], "") + piece
        return texts

    @property
    def output_tokens(self):
        return self.documents[-1]["usage"]["completion_tokens"]


def message(path, body, secret, method="POST"):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return f"{head}Authorization: Bearer {secret}\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


async def ask(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(request)
        return _parse(await asyncio.wait_for(reader.read(), PATIENCE_S))


async def hang_up(port, request, after_s):
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(request)
        await asyncio.sleep(after_s)


def _parse(received):
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(received)))
    response.begin()
    text = response.read().decode()
    if response.headers.get_content_type() == "text/event-stream":
        *events, last, _ = text.split("\n\n")
        if last != "data: [DONE]":
            raise ValueError(f"A stream ended with {last!r}.")
        documents = [json.loads(event.removeprefix("data: ")) for event in events]
    else:
        documents = [json.loads(text)]
    return Reply(response.status, response.headers["x-request-id"], documents)
