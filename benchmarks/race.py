"""Races Tokenmill against its peers over HTTP, on the same GGUF files, threads and requests, and prints the ratios.

    python benchmarks/race.py small.gguf large.gguf --peer llama.cpp=path/to/llama-server --out race.json

shapes.py makes files of popular models' shapes. Every round starts each server afresh, and they take turns at going
first. Prompts are random token ids, so no prefix cache helps except in `turn`, and Tokenmill drafts no tokens. A wrong
token count ends the race. Rounds are saved as they finish: the same --out adds to them, and --rounds 0 only prints the
table. Peak memory comes from /proc, so this needs Linux.
"""

import argparse
import asyncio
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import prod
from pathlib import Path
from statistics import median

import numpy as np
from race_rounds import Record, best_medians, new_parser, peers_of, print_row, run, show, take_turns
from race_servers import OURS, RaceError, Server, commands, crowd, decode_rate, engine_of, first_token_s, serving

from tokenmill import _native
from tokenmill.backends.cpu.backend import chosen_instruction_set
from tokenmill.config.settings import ModelSettings
from tokenmill.quant import row_bytes
from tokenmill.runner.blueprint import make_blueprint

PROBE_BYTES = 512 << 20  # far beyond the processor's caches
TURN_TOKENS = 256

FIGURES = {  # a rate is better when it is higher, the others when they are lower
    "decode": "tokens/s for one user, 128 out",
    "prefill": "tokens/s of one 512-token prompt",
    "users": "tokens/s out for 16 users, 128 in and 64 out",
    "long_prefill": "tokens/s of one long prompt",
    "long_decode": "tokens/s for one user after that prompt",
    "turn": f"s to the first token when {TURN_TOKENS} tokens follow that prompt",
    "long_memory": "MiB resident at the peak of that conversation",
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


async def _conversation(long: int, server: Server) -> list[float]:
    history = server.new_tokens(long)
    trace = await server.ask(history, 64)
    turn = await server.ask(history + server.new_tokens(TURN_TOKENS), 1)
    return [long / first_token_s(trace), decode_rate(trace), first_token_s(turn), server.peak_mib()]


async def _stall(server: Server) -> list[float]:
    """Both figures, since a server could keep the stream smooth by starving the prompt."""
    watched = []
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


async def _start_and_memory(server: Server) -> list[float]:
    return [server.start_s, server.peak_mib()]


@dataclass(frozen=True)
class Heat:
    """One start of each server, with room for the trials that it is then put through."""

    users: int
    cache_tokens: int
    trials: dict[tuple[str, ...], Callable[[Server], Awaitable[list[float]]]]

    async def measure(self, seed: int, command: list[str]) -> dict[str, float]:
        found: dict[str, float] = {}
        async with serving(command, seed) as server:
            for names, trial in self.trials.items():
                found |= zip(names, await trial(server), strict=True)
        return found


def heats(wanted: list[str], long: int) -> list[Heat]:
    short = {("prefill",): _prefill, ("decode",): _decode, ("users",): _users, ("start", "memory"): _start_and_memory}
    conversation = {("long_prefill", "long_decode", "turn", "long_memory"): partial(_conversation, long)}
    every = [
        Heat(16, 8192, short),
        Heat(1, long + 2048, conversation),
        Heat(2, 16_384, {("stall", "stall_ttft"): _stall}),
    ]
    trials = [{names: trial for names, trial in heat.trials.items() if set(names) & set(wanted)} for heat in every]
    return [replace(heat, trials=own) for heat, own in zip(every, trials, strict=True) if own]


def read_limits(threads: int) -> dict[str, float]:
    """Bytes read and int8 multiply-adds a second. Other load only ever lowers them, so the best reading counts."""
    isa, pool, memory = chosen_instruction_set(), _native.ThreadPool(threads), np.ones(PROBE_BYTES, np.uint8)
    return {
        "bandwidth": max(_native.read_bandwidth(isa, pool, memory) for _ in range(5)),
        "int8": max(_native.int8_peak(isa, pool) for _ in range(5)),
    }


def needs(model: Path, long: int) -> dict[str, tuple[str, float]]:
    """For each rate, the limit that binds it and how much of that one token needs.

    Decoding reads the weights that a token uses, and its keys and values. The multiply-adds leave attention out.
    """
    blueprint = make_blueprint(ModelSettings(source=str(model)))
    tensors, config = blueprint.checkpoint.tensors, blueprint.checkpoint.config
    prefix, head = (
        blueprint.checkpoint.architecture,
        "output.weight" if "output.weight" in tensors else "token_embd.weight",
    )
    chosen = config.get(f"{prefix}.expert_used_count", 1) / config.get(f"{prefix}.expert_count", 1)
    used = {name: chosen if "_exps" in name else 1 for name in tensors if name.startswith("blk.") or name == head}
    elements = {name: share * prod(tensors[name].shape) for name, share in used.items()}
    weight_bytes = sum(count * row_bytes(tensors[name].dtype, 256) / 256 for name, count in elements.items())
    layers = sum(elements.values()) - elements[head]
    return {
        "decode": ("bandwidth", weight_bytes + (16 + 64) * blueprint.kv_bytes_per_token),
        "long_decode": ("bandwidth", weight_bytes + (long + 32) * blueprint.kv_bytes_per_token),
        "prefill": ("int8", layers),
        "long_prefill": ("int8", layers),
        "users": ("int8", layers * (128 + 64) / 64 + elements[head]),
    }


def best_limits(rounds: list[dict]) -> dict[str, float]:
    return {name: max(reading[name] for each in rounds for reading in each["limits"]) for name in ("bandwidth", "int8")}


def print_model(rounds: list[dict]) -> None:
    limits = best_limits(rounds)
    peers = list(dict.fromkeys(engine_of(name) for each in rounds for name in each["servers"] if name != OURS))
    print(f"\n{rounds[0]['model']}, with a long prompt of {rounds[0]['long']:,}. ", end="")
    bandwidth, peak = show(limits["bandwidth"] / 1e9), show(2 * limits["int8"] / 1e9)
    print(f"Memory reads at {bandwidth} GB/s, and the int8 peak is {peak} GOP/s.\n")
    print_row("Figure", OURS, *peers, "Of the limit", "Rounds")
    print("|---" * (len(peers) + 4) + "|")
    for figure, meaning in FIGURES.items():
        if not (measured := [each for each in rounds if figure in each["servers"][OURS]]):
            continue
        is_rate = meaning.startswith("tokens/s")
        medians = best_medians(measured, figure, is_rate)
        ours = medians.pop(OURS)
        cells = {peer: f"{show(x)} (**{ours / x if is_rate else x / ours:.2f}×**)" for peer, x in medians.items()}
        limit, amount = rounds[0]["needs"].get(figure, (None, 0))
        share = f"{ours * amount / limits[limit]:.0%} of {limit}" if limit else ""
        print_row(f"`{figure}`: {meaning}", show(ours), *(cells.get(peer, "") for peer in peers), share, len(measured))


def print_tables(record: Record) -> None:
    by_model: dict[tuple[str, int], list[dict]] = {}
    for each in record.rounds:
        by_model.setdefault((each["model"], each["long"]), []).append(each)
    print(f"{record.setup}. Medians, of each peer's best settings. A ratio is above 1 where Tokenmill is better.")
    for rounds in by_model.values():
        print_model(rounds)


async def race(arguments: argparse.Namespace) -> None:
    record, threads, long = Record.open(arguments.out, "race", arguments.threads), arguments.threads, arguments.long
    for model in arguments.models * arguments.rounds:
        number = sum(each["model"] == model.stem for each in record.rounds)
        print(f"{model.stem}, round {number + 1}", file=sys.stderr)
        limits, results = [read_limits(threads)], {}
        for heat in heats(arguments.only, long):
            servers = commands(peers_of(arguments), model, threads, heat.users, heat.cache_tokens)
            for name, figures in (await take_turns(servers, number, partial(heat.measure, number))).items():
                results[name] = results.get(name, {}) | figures
            limits.append(read_limits(threads))
        record.add(
            {"model": model.stem, "long": long, "needs": needs(model, long), "servers": results, "limits": limits}
        )
    print_tables(record)


def main() -> None:
    parser = new_parser(__doc__, "race.json", rounds=3)
    parser.add_argument("--long", type=int, default=8192, help="tokens of the long prompt (default: %(default)s)")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(FIGURES), help=", ".join(FIGURES))
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - FIGURES.keys():
        parser.error(f"--only takes {','.join(FIGURES)}, not {','.join(unknown)}")
    run(race(arguments))


if __name__ == "__main__":
    main()
