"""The rounds of race.py and growth.py: their flags, their order, and the file that keeps them."""

import argparse
import asyncio
import json
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from race_servers import KNOWN_PEERS, OURS, RaceError, engine_of

from tokenmill.backends.cpu.backend import chosen_instruction_set
from tokenmill.config.machine import processor_name, usable_cores

FORMAT_VERSION = 2


@dataclass
class Record:
    """The rounds so far, in a file that is replaced after each."""

    path: Path
    setup: str
    rounds: list[dict]

    @classmethod
    def open(cls, path: Path, script: str, threads: int) -> "Record":
        setup = f"{script}: {processor_name()}, {chosen_instruction_set()}, {threads} threads"
        stored = (
            json.loads(path.read_text()) if path.exists() else {"version": FORMAT_VERSION, "setup": setup, "rounds": []}
        )
        if (stored.get("version"), stored.get("setup")) != (FORMAT_VERSION, setup):
            raise RaceError(f"{path} holds other results ({stored.get('setup')}). Choose another --out.")
        return cls(path, setup, stored["rounds"])

    def add(self, result: dict) -> None:
        self.rounds.append(result)
        partial = self.path.with_suffix(".partial")
        partial.write_text(
            json.dumps({"version": FORMAT_VERSION, "setup": self.setup, "rounds": self.rounds}, indent=1)
        )
        partial.replace(self.path)


async def take_turns(
    servers: dict[str, list[str]], number: int, run: Callable[[list[str]], Awaitable[dict[str, float]]]
) -> dict[str, dict[str, float]]:
    results, names = {}, list(servers)
    for name in names[number % len(names) :] + names[: number % len(names)]:
        results[name] = await run(servers[name])
        print(f"  {name}:", ", ".join(f"{key} {show(value)}" for key, value in results[name].items()), file=sys.stderr)
    return results


def best_medians(rounds: list[dict], figure: str, is_rate: bool) -> dict[str, float]:
    """Gives each engine's median, with whichever of its settings did best on this figure. Tokenmill comes first."""
    values: dict[str, list[float]] = {OURS: []}
    for name, figures in (each for result in rounds for each in result["servers"].items() if figure in each[1]):
        values.setdefault(name, []).append(figures[figure])
    medians: dict[str, list[float]] = {}
    for name, each in values.items():
        medians.setdefault(engine_of(name), []).append(median(each))
    return {engine: max(each) if is_rate else min(each) for engine, each in medians.items()}


def show(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def new_parser(description: str, out: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--peer",
        type=_peers,
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="any number of them. For llama.cpp and ik_llama.cpp, the path of llama-server is enough. Another command "
        "may hold {model}, {threads}, {users} and {cache}, and is given --host and --port",
    )
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=rounds, help="to run now (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path(out), help="keeps the rounds (default: %(default)s)")
    parser.add_argument("models", type=_file, nargs="+", metavar="GGUF")
    return parser


def peers_of(arguments: argparse.Namespace) -> dict[str, str]:
    return {name: command for peers in arguments.peer for name, command in peers.items()}


def _peers(text: str) -> dict[str, str]:
    name, _, command = text.partition("=")
    if not (name.strip() and command.strip()) or name == OURS:
        raise argparse.ArgumentTypeError(f"write it as NAME=COMMAND, with a name other than {OURS}")
    known = {each: flags for each, flags in KNOWN_PEERS.items() if name in (each, engine_of(each))}
    if known and "{model}" not in command:
        return {each: f"{shlex.quote(str(_file(command)))} {flags}" for each, flags in known.items()}
    return {name: command}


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
