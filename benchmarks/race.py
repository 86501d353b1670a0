"""Races Tokenmill against llama.cpp over HTTP, on the same GGUF files, threads and requests, and prints the ratios.

    python benchmarks/race.py path/to/llama-server small.gguf large.gguf --rounds 7 --out race.json

Every round starts each server afresh, and they take turns at going first. Prompts are random token ids, so no prefix
cache helps, and Tokenmill drafts no tokens. A wrong token count ends the race. Rounds are saved as they finish: the
same --out adds to them, and --rounds 0 only prints the table. Peak memory comes from /proc, so this needs Linux.
"""

import argparse
import asyncio
import sys
from collections.abc import Awaitable, Callable
from itertools import pairwise
from math import prod
from pathlib import Path
from statistics import median

import numpy as np
from race_rounds import Record, instruction_set, new_parser, print_row, run, show, take_turns
from race_servers import OURS, PEER, RaceError, Server, commands, crowd, decode_rate, first_token_s, serving

from tokenmill import _native
from tokenmill.bench.results import Trace
from tokenmill.checkpoint import open_checkpoint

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


def read_limits(threads: int) -> dict[str, float]:
    """Bytes read and int8 multiply-adds a second. Other load only ever lowers them, so the best reading counts."""
    isa, pool, memory = instruction_set(), _native.ThreadPool(threads), np.ones(PROBE_BYTES, np.uint8)
    return {
        "bandwidth": max(_native.read_bandwidth(isa, pool, memory) for _ in range(5)),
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


def main() -> None:
    parser = new_parser(__doc__, "race.json", rounds=7)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(FIGURES), help=", ".join(FIGURES))
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - FIGURES.keys():
        parser.error(f"--only takes {','.join(FIGURES)}, not {','.join(unknown)}")
    run(race(arguments))


if __name__ == "__main__":
    main()
