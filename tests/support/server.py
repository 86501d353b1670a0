"""Runs the real command line in a child process."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

TOKENMILL = [sys.executable, "-m", "tokenmill"]
PATIENCE_S = 180  # far beyond what anything takes, even on a loaded machine
_READY = re.compile(r"Ready at https?://\S+:(\d+)")


def environment(extra=None):
    """Ours, without settings that would change what the command does."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TOKENMILL_")}
    return kept | (extra or {})


def run_tokenmill(*arguments, env=None, stdin="", cwd=None):
    command = [*TOKENMILL, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=environment(env), cwd=cwd, timeout=PATIENCE_S
    )


def wait_for(condition, what="the condition"):
    """Polls until `condition()` gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def events(text):
    """The JSON events of a whole stream, which must end as OpenAI's do."""
    *payloads, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(payload.startswith("data: {") for payload in payloads)
    return [json.loads(payload.removeprefix("data: ")) for payload in payloads]


class Endpoint:
    """Ways to talk to a server on loopback."""

    port = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def request(self, method, path, **options):
        # Without a certificate store, which would take longer to load than most requests take.
        return httpx.request(method, self.url + path, timeout=PATIENCE_S, trust_env=False, verify=False, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body, **options):
        return self.request("POST", path, json=body, **options)

    def openai(self, api_key="none"):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE_S)

    def anthropic(self, api_key="none"):
        from anthropic import Anthropic

        return Anthropic(base_url=self.url, api_key=api_key, max_retries=0, timeout=PATIENCE_S)

    def ollama(self):
        from ollama import Client

        return Client(self.url, timeout=PATIENCE_S, trust_env=False, verify=False)

    def send(self, path, body, *, missing_bytes=0):
        """Posts without reading the reply, and gives the open socket."""
        payload = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload) + missing_bytes}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)
        connection.sendall(head.encode() + payload)
        return connection


@dataclass
class Server(Endpoint):
    process: subprocess.Popen
    log_path: Path

    def log(self):
        """Standard output and standard error so far."""
        return self.log_path.read_text(errors="replace")

    def records(self):
        """The request records so far, of a server that runs with `--log-format json`."""
        lines = [json.loads(line) for line in self.log().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["logger"] == "tokenmill.requests"]

    def record(self, request_id):
        (record,) = wait_for(lambda: [each for each in self.records() if each["id"] == request_id], "the record")
        return record

    def in_engine(self):
        """How many requests run or wait, over all models."""
        counts = re.findall(
            r"^vllm:num_requests_(?:running|waiting)\S* (\S+)$", self.get("/metrics").text, re.MULTILINE
        )
        assert counts
        return sum(map(float, counts))


@contextmanager
def running_server(*serve_args, env=None, cwd=None, command=(*TOKENMILL, "serve")):
    """`tokenmill serve` on a free loopback port, ready to answer. It gets SIGTERM when the block ends."""
    arguments = [*command, *map(str, serve_args)]
    variables = environment({"TOKENMILL_HOST": "127.0.0.1", "TOKENMILL_PORT": "0", **(env or {})})
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, cwd=cwd)
        server = Server(process, Path(log.name))

        def ready():
            assert process.poll() is None, f"the server exited with {process.returncode}:\n{server.log()}"
            return _READY.search(server.log())

        try:
            server.port = int(wait_for(ready, "the server to start")[1])
            yield server
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_S)
            finally:
                process.kill()


def read_until(connection, marker):
    received = b""
    while marker not in received:
        piece = connection.recv(65536)
        assert piece, received
        received += piece
    return received


@contextmanager
def on_a_thread(run, stop):
    """Runs a server for as long as the block lasts. `stop` makes `run` return."""
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join(PATIENCE_S)
