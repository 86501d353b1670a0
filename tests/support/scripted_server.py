"""A server with known delays and faults, which records what it received and when it sent each chunk.

It speaks HTTP on bare asyncio, so that it shares no code with the load tester and can outrun it.
Run on its own, it takes a `Script`'s fields as JSON and prints its URL.
"""

import asyncio
import contextlib
import json
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

MODEL = "scripted"
TEMPLATE_TOKENS = 7  # what the chat template adds


def count_words(text):
    return len(text.split())


@dataclass
class Script:
    ttft_s: float = 0.0
    gap_s: float = 0.001
    tokens_per_chunk: int = 1
    most_tokens: int | None = None  # an end token that ignore_eos does not stop
    usage: bool = True
    delta_key: str = "content"
    line_end: str = "\n"
    api_key: str | None = None
    model: str = MODEL
    takes_ids: bool = True
    keeps_alive: bool = True  # False: hangs up on whoever sends a second request, as llama.cpp does after a stream
    refused_fields: tuple[str, ...] = ()
    gather: int = 0  # no answer of the load starts until this many are open
    count_tokens: Callable[[str], int] = count_words
    # Given the number of a request of the load: None, an HTTP status, or the name of a fault in `_stream`.
    fault: Callable[[int], int | str | None] = lambda number: None
    error_text: str = "it broke"
    pages: dict = field(default_factory=dict)  # further GET routes: path -> document


@dataclass
class Served:
    """Times are readings of `perf_counter`, taken just before each write."""

    body: dict
    received: float
    prompt_tokens: int
    chunks: list[float] = field(default_factory=list)


class ScriptedServer:
    """Requests for over four tokens are the load; shorter ones are the load tester's probes, and never fail."""

    def __init__(self, script):
        self.script = script
        self.load: list[Served] = []
        self.url = None
        self._seen = set()
        self._gathered = asyncio.Event()

    async def serve(self, ready, stop):
        server = await asyncio.start_server(self._connection, "127.0.0.1", 0, backlog=4096, limit=1 << 24)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        ready()
        await stop.wait()
        server.close()

    async def _connection(self, reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"(?i)content-length: (\d+)", head)
                body = json.loads(await reader.readexactly(int(length[1]))) if length else None
                await self._route(head.split()[1].partition("?")[0], head, body, writer)
                if body and not self.script.keeps_alive:
                    await reader.read(1)
                    break
        writer.close()

    async def _route(self, path, head, body, writer):
        script = self.script
        pages = {"/v1/models": {"data": [{"id": script.model}]}, **script.pages}
        if script.api_key and f"Bearer {script.api_key}\r\n" not in head:
            return _refuse(writer, 401, f"Incorrect key: {re.findall('Bearer (.*)', head)}")
        if body is None and path in pages:
            return _reply(writer, 200, pages[path])
        if body is None or path not in ("/", "/v1/chat/completions", "/v1/completions"):
            return _refuse(writer, 404, "no such route")
        if path != "/" and body.get("model") != script.model:
            return _refuse(writer, 404, "no such model")
        if refused := [name for name in script.refused_fields if name in body]:
            hint = ". Use max_completion_tokens" if refused[0] == "max_tokens" else ""
            return _refuse(writer, 400, f"Unsupported parameter: {refused[0]}{hint}")
        if isinstance(body.get("prompt"), list) and not script.takes_ids:
            return _refuse(writer, 400, "prompt must be a string")
        return await self._answer(Served(body, perf_counter(), self._prompt_tokens(body)), writer)

    def _prompt_tokens(self, body):
        if "messages" in body:
            return TEMPLATE_TOKENS + sum(self.script.count_tokens(turn["content"]) for turn in body["messages"])
        prompt = body.get("prompt") or body["text"]
        return 1 + (len(prompt) if isinstance(prompt, list) else self.script.count_tokens(prompt))

    async def _answer(self, served, writer):
        body, fault = served.body, None
        asked = body.get("max_tokens") or body.get("max_completion_tokens") or body["max_output_len"]
        if is_load := asked > 4:
            fault = self.script.fault(len(self.load))
            self.load.append(served)
            if len(self.load) >= self.script.gather:
                self._gathered.set()
            await self._gathered.wait()
        if isinstance(fault, int):
            return _refuse(writer, fault, self.script.error_text)
        await self._stream(served, asked, fault, writer, self.script.ttft_s if is_load else 0)
        return writer.write(b"0\r\n\r\n")

    async def _stream(self, served, asked, fault, writer, ttft_s):
        script, started = self.script, perf_counter()
        native, chat = "text" in served.body, "messages" in served.body

        def event(data):
            line = ("" if native else "data: ") + (data if isinstance(data, str) else json.dumps(data))
            payload = (line + script.line_end * 2).encode()
            return b"%x\r\n%s\r\n" % (len(payload), payload)

        def choice(**fields):
            envelope = {"id": "chatcmpl-0123456789abcdef", "object": "chat.completion.chunk", "created": 1700000000}
            return event(
                {**envelope, "model": script.model, "choices": [{"index": 0, "finish_reason": None, **fields}]}
            )

        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        if chat:
            writer.write(choice(delta={"role": "assistant", "content": ""}))
        if fault == "busy":
            return writer.write(event({"text": "", "ret_code": "error.busy", "time_cost": 0}))
        tokens = min(asked, script.most_tokens or asked)
        text = " tok" * script.tokens_per_chunk
        piece = (
            event({"text": text})
            if native
            else choice(**{"delta": {script.delta_key: text}} if chat else {"text": text})
        )
        chunks = 2 if fault else -(-tokens // script.tokens_per_chunk)
        await self._pace(served, writer, piece, chunks, started + ttft_s)
        if fault == "hang":
            await asyncio.Event().wait()
        if fault == "reset":
            raise ConnectionResetError
        if fault in ("error_event", "garbage"):
            writer.write(event({"error": {"message": script.error_text}} if fault == "error_event" else "{not json"))
        if fault == "unfinished":
            return None
        if native:
            return writer.write(event({"text": "", "is_end": 1}))
        writer.write(choice(delta={}, finish_reason="length" if tokens == asked else "stop"))
        if script.usage and "stream_options" in served.body:
            writer.write(event({"choices": [], "usage": self._usage(served, tokens)}))
        return writer.write(event("[DONE]"))

    async def _pace(self, served, writer, piece, chunks, due):
        """Timers rather than a sleeping task, as they cost half as much. Each is set from the last one's due time."""
        loop = asyncio.get_running_loop()
        done = loop.create_future()

        def send(due):
            if done.done():
                return
            if writer.is_closing():
                done.set_exception(ConnectionResetError())
                return
            served.chunks.append(now := perf_counter())
            writer.write(piece)
            if len(served.chunks) == chunks:
                done.set_result(None)
                return
            due += self.script.gap_s
            loop.call_later(due - now, send, due)

        loop.call_later(due - perf_counter(), send, due)
        await done

    def _usage(self, served, tokens):
        prompt = json.dumps(served.body.get("messages") or served.body["prompt"])
        cached = served.prompt_tokens - 1 if prompt in self._seen else 0
        self._seen.add(prompt)
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        return {"prompt_tokens": served.prompt_tokens, "completion_tokens": tokens, **details}


def _reply(writer, status, document):
    body = json.dumps(document).encode()
    writer.write(
        b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)
    )


def _refuse(writer, status, message):
    _reply(writer, status, {"error": {"message": message}})


@contextlib.contextmanager
def scripted_server(**script):
    """Runs the server in a thread of this process, so that its clock is the test's own."""
    server, ready, stop = ScriptedServer(Script(**script)), threading.Event(), asyncio.Event()
    loop = asyncio.new_event_loop()

    def run():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(server.serve(ready.set, stop))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    assert ready.wait(60), "the scripted server did not start"
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


if __name__ == "__main__":
    standalone = ScriptedServer(Script(**json.loads(sys.argv[1])))
    asyncio.run(standalone.serve(lambda: print(standalone.url, flush=True), asyncio.Event()))
