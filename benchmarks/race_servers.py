"""The servers of race.py and growth.py: how they are started, asked and timed."""

import asyncio
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from math import prod
from pathlib import Path
from time import perf_counter

import psutil

from tokenmill.bench.client.protocols import Completions
from tokenmill.bench.client.session import Session
from tokenmill.bench.client.target import Target
from tokenmill.bench.results import Record
from tokenmill.bench.workload.prompt import Prompt, TokenIds
from tokenmill.checkpoint import open_checkpoint
from tokenmill.ops.weights import FLOAT_TYPES

OURS = "Tokenmill"
OUR_COMMAND = (
    f"{shlex.quote(sys.executable)} -m tokenmill serve {{model}} --threads {{threads}} --max-concurrent {{users}} "
    "--kv-cache-tokens {cache} --devices cpu --draft none"
)
# These are the settings that served each peer best. Whether llama.cpp gains by repacking depends on the file.
_LLAMA_CPP = "-m {model} -t {threads} -np {users} -c {cache} -kvu -fa on -cram 0 -ngl 0"
KNOWN_PEERS = {
    "llama.cpp": _LLAMA_CPP,
    "llama.cpp --no-repack": f"{_LLAMA_CPP} --no-repack",
    "ik_llama.cpp": "-m {model} -t {threads} -np {users} -c {divided_cache} -fa on -cram 0 -rtr",
}
MIN_SLOT_TOKENS = 1024
PATIENCE_S = 1800
PROMPT_IDS = range(1000, 30_000)
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


class RaceError(Exception):
    """A server did something that would make its figures meaningless."""


class _Stamped(Completions):
    """A token may have no text of its own yet, so an answer's last chunk always counts. A stream can be watched."""

    def __init__(self) -> None:
        self.on_token: Callable[[Record], None] = lambda _: None

    def body(self, model, prompt):
        return super().body(model, prompt) | SAMPLING | {"seed": prompt.content.ids[0]}

    def read(self, line, arrived_s, record):
        closed = super().read(line, arrived_s, record)
        if record.chunks_s:
            self.on_token(record)
        return closed

    def _count_chars(self, choice):
        return super()._count_chars(choice) or bool(choice.get("finish_reason"))


class Server:
    def __init__(self, process: psutil.Popen, port: int, seed: int) -> None:
        self.session = Session(Target(f"127.0.0.1:{port}"), _Stamped(), PATIENCE_S)
        self.start_s = 0.0
        self._process, self._random = process, random.Random(seed)

    async def wait_until_ready(self, launched: float) -> None:
        root = self.session.target.root
        while (await self.session.get(f"{root}/health"))[0] != 200:
            if self._process.poll() is not None or perf_counter() > launched + PATIENCE_S:
                raise RaceError("it did not start")
            await asyncio.sleep(0.02)
        self.session.model = (await self.session.get(f"{root}/v1/models"))[1]["data"][0]["id"]

    async def warm_up(self, launched: float) -> None:
        await self.ask(8, 2)
        self.start_s = perf_counter() - launched
        await self.ask(64, 8)

    def new_tokens(self, count: int) -> list[int]:
        return self._random.choices(PROMPT_IDS, k=count)

    async def ask(self, prompt: int | list[int], tokens_out: int) -> Record:
        """A number stands for a prompt of so many new tokens."""
        ids = self.new_tokens(prompt) if isinstance(prompt, int) else prompt
        record, tokens_in = await self.session.send(Prompt(TokenIds(ids), tokens_out)), len(ids)
        if record.error:
            raise RaceError(record.error_message)
        if (counted := (record.input_tokens, record.output_tokens)) != (tokens_in, tokens_out):
            raise RaceError(f"it was asked for {tokens_in} tokens in and {tokens_out} out, and counted {counted}")
        return record

    def peak_mib(self) -> float:
        family = [self._process, *self._process.children(recursive=True)]
        reports = [Path(f"/proc/{each.pid}/status").read_text() for each in family]
        return sum(int(found) for report in reports for found in re.findall(r"VmHWM:\s*(\d+)", report)) / 1024


def commands(peers: dict[str, str], model: Path, threads: int, users: int, cache_tokens: int) -> dict[str, list[str]]:
    """Fills in the command of Tokenmill and of each peer."""
    ours = OUR_COMMAND
    stored = max(open_checkpoint(str(model)).tensors.values(), key=lambda tensor: prod(tensor.shape)).dtype
    if stored in FLOAT_TYPES:  # Left to itself, Tokenmill would quantise them.
        ours += f" --weights {stored}"
    # A server that divides its cache among its slots needs more of it to take the same prompts.
    values = {"model": model, "threads": threads, "users": users, "cache": cache_tokens}
    values["divided_cache"] = max(cache_tokens, users * MIN_SLOT_TOKENS)
    return {
        name: [word.format_map(values) for word in shlex.split(command)]
        for name, command in ({OURS: ours} | peers).items()
    }


def engine_of(name: str) -> str:
    """A peer's name may go on to say which settings it has."""
    return name.split()[0]


@asynccontextmanager
async def serving(command: list[str], seed: int, *, warm: bool = True) -> AsyncIterator[Server]:
    """A server on a free loopback port. If it fails, the error ends with its log."""
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        launched, address = perf_counter(), ["--host", "127.0.0.1", "--port", str(port)]
        process = psutil.Popen([*command, *address], stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
        try:
            server = Server(process, port, seed)
            with closing(server.session):
                await server.wait_until_ready(launched)
                if warm:
                    await server.warm_up(launched)
                yield server
        except RaceError as error:
            log.seek(0)
            ending = log.read()[-800:].decode(errors="replace")
            raise RaceError(f"{' '.join(command)}\nfailed: {error}. Its log ends:\n{ending}") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def first_token_s(record: Record) -> float:
    return record.chunks_s[0] - record.sent_s


def decode_rate(record: Record) -> float:
    if (writing_s := record.chunks_s[-1] - record.chunks_s[0]) == 0:
        raise RaceError("it sent a whole answer at once, so decoding cannot be timed")
    return (record.output_tokens - 1) / writing_s


async def crowd(server: Server, users: int) -> tuple[float, list[Record]]:
    """Output tokens a second, from the first request to the end of the last answer."""
    start = perf_counter()
    records = await asyncio.gather(*(server.ask(128, 64) for _ in range(users)))
    return users * 64 / (perf_counter() - start), records
