"""Streams go on while the embedder loads and while it embeds. Only the order of events counts, never their times."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

from support.retrieval import filler
from support.server import events, running_server, wait_for

# The real server, which names each step in its log, and holds the embedder's load until a file appears.
WATCHED_SERVER = """
import itertools, os, pathlib, runpy, time
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.model_runner import CpuRunner

loads = itertools.count()

def hold_second_load():
    if next(loads):
        os.write(2, b"<held>\\n")
        while not pathlib.Path("go").exists():
            time.sleep(0.01)

def before(owner, name, action):
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (action(), method(*arguments))[1])

before(CpuBackend, "load", hold_second_load)
before(CpuRunner, "run", lambda: os.write(2, b"<generate>\\n"))
before(CpuRunner, "encode", lambda: os.write(2, b"<embed>\\n"))
runpy.run_module("tokenmill", run_name="__main__")
"""
STREAM = {"prompt": "Once", "stream": True, "ignore_eos": True}


def steps(server):
    return re.findall(r"<(generate|embed)>", server.log())


def test_streams_go_on_while_the_embedder_loads_and_embeds(tiny_model, tmp_path):
    command = (sys.executable, "-c", WATCHED_SERVER, "serve")
    with (
        running_server(tiny_model, "--threads", 1, command=command, cwd=tmp_path) as server,
        ThreadPoolExecutor() as pool,
    ):
        first = pool.submit(server.post, "/v1/documents", {"text": "Soup."})
        try:
            wait_for(lambda: "<held>" in server.log(), "the embedder's load")
            *_, last = events(server.post("/v1/completions", {**STREAM, "max_tokens": 8}).text)
            assert (last["choices"][0]["finish_reason"], first.done()) == ("length", False)
        finally:
            (tmp_path / "go").touch()
        first.result().raise_for_status()

        with server.send("/v1/completions", {**STREAM, "max_tokens": 8000}):
            wait_for(server.in_engine, "the long stream")
            earlier = len(steps(server))
            stored = server.post("/v1/documents", {"text": filler(24)})  # one request to the embedder
        assert stored.json()["embedded_chunks"] == 24
        assert re.search("embed (generate )+embed", " ".join(steps(server)[earlier:]))
