"""The rounds of race.py and growth.py: their flags, their order, and the file that keeps them."""

import argparse
import asyncio
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from race_servers import OURS, PEER, RaceError

from tokenmill import _native
from tokenmill.config.machine import processor_name, usable_cores


def instruction_set() -> str:
    return os.environ.get("TOKENMILL_ISA", "").lower() or _native.instruction_sets()[0]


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
