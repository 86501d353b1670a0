"""One client's large request neither exhausts the server's memory nor keeps other clients waiting."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.encoders import MINILM
from support.server import running_server, wait_for

NUMBERS = ("1234,5678,9.01\n" * 2**18)[: 2**21]


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model, MINILM, "--max-concurrent", 4, "--max-queue", 0) as running:
        yield running


def peak_mib(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_text_work_in_flight_takes_bounded_memory(server):
    before = peak_mib(server)
    with ThreadPoolExecutor(2) as clients:
        counts = clients.map(lambda _: server.post("/tokenize", {"prompt": NUMBERS}).json()["count"], range(2))
        assert list(counts) == [len(NUMBERS)] * 2
    refused = server.post("/v1/embeddings", {"input": [NUMBERS[: 2**17]] * 56})
    assert "input[0] has" in refused.json()["error"]["message"]
    assert len(server.post("/detokenize", {"tokens": [33] * 2**21}).json()["prompt"]) == 2**21
    assert peak_mib(server) - before < 400


def test_a_chat_is_answered_while_one_requests_choices_hold_every_place(server):
    many = {"prompt": "Hi", "n": 4, "max_tokens": 8000, "ignore_eos": True}
    with server.send("/v1/completions", many):
        wait_for(lambda: server.in_engine() == 4, "the choices to run")
        chat = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4})
        assert chat.status_code == 200
        assert server.in_engine() == 4
