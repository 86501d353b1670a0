"""Races Tokenmill against llama.cpp over HTTP, on the same GGUF files, threads and requests, and prints the ratios.

    python benchmarks/race.py path/to/llama-server small.gguf large.gguf --rounds 7 --out race.json

Every round starts each server afresh, and they take turns at going first. Prompts are random token ids, so no prefix
cache helps, and Tokenmill drafts no tokens. A wrong token count ends the race. Rounds are saved as they finish: the
same --out adds to them, and --rounds 0 only prints the table. Peak memory comes from /proc, so this needs Linux.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import psutil

from tokenmill import _native
from tokenmill.bench.client.protocols import Completions
from tokenmill.bench.client.session import Session
from tokenmill.bench.client.target import Target
from tokenmill.bench.results import Trace
from tokenmill.bench.workload.prompt import Prompt, TokenIds
from tokenmill.checkpoint import open_checkpoint
from tokenmill.config.machine import processor_name, usable_cores

OURS, PEER = "Tokenmill", "llama.cpp"
PATIENCE_S = 1800
PROMPT_IDS = range(1000, 30_000)
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
PROBE_BYTES = 512 << 20  # far beyond the processor's caches

FIGURES = {  # a rate is better when it is higher, the others when they are lower
    "decode": "tokens/s for one user, 128 out",
    "prefill": "tokens/s of one 512-token prompt",
    "users": "tokens/s out for 16 users, 128 in and 64 out",
    "long_prefill": "tokens/s of one 4,096-token prompt",
    "long_decode": "tokens/s for one user after that prompt",
    "stall": "s, a stream's longest gap while a 2,048-token prompt arrives",
    "stall_ttft": "s until that prompt's first token",
    "memory": "MiB resident at the peak",
    "start": "s from launch to the first answer",
}


class RaceError(Exception):
    """A server did something that would make its figures meaningless."""


class _Stamped(Completions):
    """A token may have no text of its own yet, so an answer's last chunk always counts. A stream can be watched."""

    def __init__(self) -> None:
        self.on_token: Callable[[Trace], None] = lambda _: None

    def body(self, model, prompt):
        return super().body(model, prompt) | SAMPLING | {"seed": prompt.content.ids[0]}

    def read(self, line, arrived_s, trace):
        closed = super().read(line, arrived_s, trace)
        if trace.chunks_s:
            self.on_token(trace)
        return closed

    def _count_chars(self, choice):
        return super()._count_chars(choice) or bool(choice.get("finish_reason"))


class Server:
    def __init__(self, process: psutil.Popen, port: int, seed: int) -> None:
        self.session = Session(Target(f"127.0.0.1:{port}"), _Stamped(), PATIENCE_S)
        self.start_s = 0.0
        self._process, self._random = process, random.Random(seed)

    async def answer_first(self, launched: float) -> None:
        root = self.session.target.root
        while (await self.session.get(f"{root}/health"))[0] != 200:
            if self._process.poll() is not None or perf_counter() > launched + PATIENCE_S:
                raise RaceError("it did not start")
            await asyncio.sleep(0.02)
        self.session.model = (await self.session.get(f"{root}/v1/models"))[1]["data"][0]["id"]
        await self.ask(8, 2)
        self.start_s = perf_counter() - launched

    async def ask(self, tokens_in: int, tokens_out: int) -> Trace:
        trace = await self.session.send(Prompt(TokenIds(self._random.choices(PROMPT_IDS, k=tokens_in)), tokens_out))
        if trace.error:
            raise RaceError(trace.error_message)
        if (counted := (trace.input_tokens, trace.output_tokens)) != (tokens_in, tokens_out):
            raise RaceError(f"it was asked for {tokens_in} tokens in and {tokens_out} out, and counted {counted}")
        return trace

    def peak_mib(self) -> float:
        family = [self._process, *self._process.children(recursive=True)]
        reports = [Path(f"/proc/{each.pid}/status").read_text() for each in family]
        return sum(int(found) for report in reports for found in re.findall(r"VmHWM:\s*(\d+)", report)) / 1024


def commands(peer: Path, model: Path, threads: int, users: int = 16, cache_tokens: int = 8192) -> dict[str, list[str]]:
    """llama.cpp gets the settings that served it best all round."""
    ours = f"--threads {threads} --max-concurrent {users} --kv-cache-tokens {cache_tokens} --devices cpu --draft none"
    if (stored := open_checkpoint(str(model)).tensors["blk.0.attn_output.weight"].dtype) in (
        "F32",
        "F16",
        "BF16",
    ):  # left to itself, Tokenmill would quantise them
        ours += f" --weights {stored}"
    theirs = f"-t {threads} -np {users} -c {cache_tokens} -kvu -fa on -cram 0 -ngl 0"
    return {
        OURS: [sys.executable, "-m", "tokenmill", "serve", str(model), *ours.split()],
        PEER: [str(peer), "-m", str(model), *theirs.split()],
    }


@asynccontextmanager
async def serving(command: list[str], seed: int) -> AsyncIterator[Server]:
    """A warm server on a free loopback port. If it fails, the error ends with its log."""
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        launched, address = perf_counter(), ["--host", "127.0.0.1", "--port", str(port)]
        process = psutil.Popen([*command, *address], stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
        try:
            server = Server(process, port, seed)
            with closing(server.session):
                await server.answer_first(launched)
                await server.ask(64, 8)
                yield server
        except RaceError as error:
            log.seek(0)
            ending = log.read()[-800:].decode(errors="replace")
            raise RaceError(f"{' '.join(command)}\nfailed: {error}. Its log ends:\n{ending}") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def first_token_s(trace: Trace) -> float:
    return trace.chunks_s[0] - trace.sent_s


def decode_rate(trace: Trace) -> float:
    if (writing_s := trace.chunks_s[-1] - trace.chunks_s[0]) == 0:
        raise RaceError("it sent a whole answer at once, so decoding cannot be timed")
    return (trace.output_tokens - 1) / writing_s


async def crowd(server: Server, users: int) -> tuple[float, list[Trace]]:
    """Output tokens a second, from the first request to the end of the last answer."""
    start = perf_counter()
    traces = await asyncio.gather(*(server.ask(128, 64) for _ in range(users)))
    return users * 64 / (perf_counter() - start), traces


async def _prefill(server: Server) -> list[float]:
    return [median([512 / first_token_s(await server.ask(512, 1)) for _ in range(3)])]


async def _decode(server: Server) -> list[float]:
    trace = await server.ask(16, 128)
    if first_token_s(trace) > 3 * (trace.chunks_s[-1] - trace.chunks_s[0]):
        raise RaceError("it held an answer back and then sent it in a burst, so decoding cannot be timed")
    return [decode_rate(trace)]


async def _users(server: Server) -> list[float]:
    return [(await crowd(server, 16))[0]]


async def _long_prompt(server: Server) -> list[float]:
    trace = await server.ask(4096, 64)
    return [4096 / first_token_s(trace), decode_rate(trace)]


async def _stall(server: Server) -> list[float]:
    """Both figures, since a server could keep the stream smooth by starving the prompt."""
    watched: list[Trace] = []
    server.session.protocol.on_token = lambda trace: watched or watched.append(trace)
    stream = asyncio.create_task(server.ask(16, 4096))

    async def until(condition: Callable[[], object]) -> None:
        while not stream.done() and not condition():
            await asyncio.sleep(0.01)
        if stream.done():
            await stream
            raise RaceError("the stream ended before the long prompt had been answered")

    try:
        await until(lambda: watched)
        await asyncio.sleep(0.3)
        interruption = await server.ask(2048, 1)
        await until(lambda: watched[0].chunks_s[-1] > interruption.chunks_s[0])
    finally:
        stream.cancel()
    return [max(later - earlier for earlier, later in pairwise(watched[0].chunks_s)), first_token_s(interruption)]


TRIALS: dict[tuple[str, ...], Callable[[Server], Awaitable[list[float]]]] = {
    ("prefill",): _prefill,
    ("decode",): _decode,
    ("users",): _users,
    ("long_prefill", "long_decode"): _long_prompt,
    ("stall", "stall_ttft"): _stall,
}


async def measure(command: list[str], seed: int, wanted: list[str]) -> dict[str, float]:
    async with serving(command, seed) as server:
        found = {"start": server.start_s}
        for names, trial in TRIALS.items():
            if set(names) & set(wanted):
                found |= zip(names, await trial(server), strict=True)
        found["memory"] = server.peak_mib()
    return {name: found[name] for name in wanted}


def instruction_set() -> str:
    return os.environ.get("TOKENMILL_ISA", "").lower() or _native.instruction_sets()[0]


def read_limits(threads: int) -> dict[str, float]:
    """Bytes read and int8 multiply-adds a second. Other load only ever lowers them, so the best reading counts."""
    isa, pool, memory = instruction_set(), _native.ThreadPool(threads), np.ones(PROBE_BYTES, np.uint8)

    def bandwidth() -> float:
        start = perf_counter()
        _native.read_memory(isa, pool, memory)
        return PROBE_BYTES / (perf_counter() - start)

    return {
        "bandwidth": max(bandwidth() for _ in range(5)),
        "int8": max(_native.int8_peak(isa, pool) for _ in range(5)),
    }


def needs(model: Path) -> dict[str, tuple[str, float]]:
    """For each rate, the limit that binds it and how much of that one token needs. It holds for models without experts.

    Decoding reads the weights and an F16 cache of the mean context. The multiply-adds leave attention out.
    """
    shapes = {name: tensor.shape for name, tensor in open_checkpoint(str(model)).tensors.items()}
    layers = sum(prod(shape) for name, shape in shapes.items() if name.startswith("blk.") and len(shape) > 1)
    head = prod(shapes["token_embd.weight"])
    read_share = (layers + head) / (layers + 2 * head) if "output.weight" in shapes else 1  # a lookup reads one row
    weight_bytes = model.stat().st_size * read_share
    kv_bytes = 2 * sum(shape[0] for name, shape in shapes.items() if name.endswith(("attn_k.weight", "attn_v.weight")))
    return {
        "decode": ("bandwidth", weight_bytes + (16 + 64) * kv_bytes),
        "long_decode": ("bandwidth", weight_bytes + (4096 + 32) * kv_bytes),
        "prefill": ("int8", layers),
        "long_prefill": ("int8", layers),
        "users": ("int8", layers * (128 + 64) / 64 + head),
    }


@dataclass
class Record:
    """The rounds so far, in a file that is replaced after each."""

    path: Path
    setup: str
    rounds: list[dict]

    @classmethod
    def open(cls, path: Path, script: str, threads: int) -> "Record":
        setup = f"{script}: {processor_name()}, {instruction_set()}, {threads} threads"
        stored = json.loads(path.read_text()) if path.exists() else {"setup": setup, "rounds": []}
        if stored.get("setup") != setup:
            raise RaceError(f"{path} holds other results ({stored.get('setup')}). Choose another --out.")
        return cls(path, setup, stored["rounds"])

    def add(self, result: dict) -> None:
        self.rounds.append(result)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps({"version": 1, "setup": self.setup, "rounds": self.rounds}, indent=1))
        partial.replace(self.path)


async def take_turns(
    servers: dict[str, list[str]], number: int, run: Callable[[list[str]], Awaitable[dict[str, float]]]
) -> dict[str, dict[str, float]]:
    results = {}
    for name in (PEER, OURS) if number % 2 else (OURS, PEER):
        results[name] = await run(servers[name])
        print(f"  {name}:", ", ".join(f"{key} {show(value)}" for key, value in results[name].items()), file=sys.stderr)
    return results


def show(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def best_limits(rounds: list[dict]) -> dict[str, float]:
    return {name: max(reading[name] for each in rounds for reading in each["limits"]) for name in ("bandwidth", "int8")}


def cell(figure: str, rounds: list[dict]) -> str:
    if not (rounds := [each for each in rounds if figure in each[OURS]]):
        return ""
    ours, theirs = (median(each[name][figure] for each in rounds) for name in (OURS, PEER))
    ratio = ours / theirs if FIGURES[figure].startswith("tokens/s") else theirs / ours
    text = f"**{ratio:.2f}×** ({show(ours)} / {show(theirs)})"
    if need := rounds[0]["needs"].get(figure):
        limit, amount = need
        text += f", {ours * amount / best_limits(rounds)[limit]:.0%} of {limit}"
    return f"{text}, n={len(rounds)}"


def print_table(record: Record) -> None:
    by_model: dict[str, list[dict]] = {}
    for each in record.rounds:
        by_model.setdefault(each["model"], []).append(each)
    print(f"{record.setup}. Above 1, Tokenmill is better. In brackets: its median of n rounds / llama.cpp's.\n")
    print_row("Figure", *by_model)
    print("|---" * (len(by_model) + 1) + "|")
    for figure, meaning in FIGURES.items():
        if any(cells := [cell(figure, rounds) for rounds in by_model.values()]):
            print_row(f"`{figure}`: {meaning}", *cells)
    limits = [best_limits(rounds) for rounds in by_model.values()]
    print_row("Read bandwidth, GB/s", *(show(each["bandwidth"] / 1e9) for each in limits))
    print_row("int8 peak, GOP/s", *(show(2 * each["int8"] / 1e9) for each in limits))


async def race(arguments: argparse.Namespace) -> None:
    record = Record.open(arguments.out, "race", arguments.threads)
    for model in arguments.models * arguments.rounds:
        number = sum(each["model"] == model.stem for each in record.rounds)
        print(f"{model.stem}, round {number + 1}", file=sys.stderr)
        facts, before = {"model": model.stem, "needs": needs(model)}, read_limits(arguments.threads)
        servers = commands(arguments.llama_server, model, arguments.threads)
        results = await take_turns(servers, number, lambda command, seed=number: measure(command, seed, arguments.only))
        record.add(facts | results | {"limits": [before, read_limits(arguments.threads)]})
    print_table(record)


def new_parser(description: str, out: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server", type=_file, help="llama.cpp's server, built for this processor")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=rounds, help="to run now (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path(out), help="keeps the rounds (default: %(default)s)")
    parser.add_argument("models", type=_file, nargs="+", metavar="GGUF")
    return parser


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()


def run(job: Awaitable[None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding ends the server
    try:
        asyncio.run(job)
    except RaceError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished rounds are saved; --rounds 0 prints them.")


def main() -> None:
    parser = new_parser(__doc__, "race.json", rounds=7)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(FIGURES), help=", ".join(FIGURES))
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - FIGURES.keys():
        parser.error(f"--only takes {','.join(FIGURES)}, not {','.join(unknown)}")
    run(race(arguments))


if __name__ == "__main__":
    main()
