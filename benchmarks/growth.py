"""How time and memory grow with users and with the prompt's length, for Tokenmill and for its peers.

    python benchmarks/growth.py model.gguf --peer llama.cpp=path/to/llama-server --users 1,4,16 --tokens 512,8000

The method is that of race.py. Each point gets fresh servers, with just enough places and cache for it, so its peak
memory is its own. Points are saved as they finish, and the same --out adds rounds to them.
"""

import argparse
import sys
from functools import partial
from statistics import median

from race_rounds import Record, best_medians, new_parser, peers_of, print_row, run, show, take_turns
from race_servers import OURS, commands, crowd, decode_rate, engine_of, first_token_s, serving

OUTPUT_TOKENS = 64
CACHE_GRAIN = 256  # llama.cpp rounds its cache up to this

TITLES = {"users": "Users, 128 in and 64 out", "tokens": "Prompt tokens, one user"}


async def by_users(users: int, command: list[str], seed: int) -> dict[str, float]:
    async with serving(command, seed) as server:
        rate, traces = await crowd(server, users)
        return {
            "Output, tokens/s": rate,
            "Median first token, s": median(map(first_token_s, traces)),
            "Median user, tokens/s": median(map(decode_rate, traces)),
            "Peak MiB": server.peak_mib(),
        }


async def by_tokens(tokens: int, command: list[str], seed: int) -> dict[str, float]:
    async with serving(command, seed) as server:
        trace = await server.ask(tokens, OUTPUT_TOKENS)
        return {
            "First token, s": first_token_s(trace),
            "Prefill, tokens/s": tokens / first_token_s(trace),
            "Decode, tokens/s": decode_rate(trace),
            "Peak MiB": server.peak_mib(),
        }


def print_tables(record: Record) -> None:
    tables: dict[tuple[str, str], dict[int, list[dict]]] = {}
    for each in record.rounds:
        tables.setdefault((each["model"], each["axis"]), {}).setdefault(each["size"], []).append(each)
    engines = dict.fromkeys([OURS, *(engine_of(name) for each in record.rounds for name in each["servers"])])
    print(f"{record.setup}. Each cell has the medians of {' / '.join(engines)}.")
    for (model, axis), points in tables.items():
        figures = list(next(iter(points.values()))[0]["servers"][OURS])
        print(f"\n{model}\n")
        print_row(TITLES[axis], *figures, "Rounds")
        print("|---" * (len(figures) + 2) + "|")
        for size, rounds in sorted(points.items()):
            cells = [best_medians(rounds, figure, figure.endswith("tokens/s")) for figure in figures]
            print_row(f"{size:,}", *(" / ".join(map(show, cell.values())) for cell in cells), len(rounds))


async def grow(arguments: argparse.Namespace) -> None:
    record = Record.open(arguments.out, "growth", arguments.threads)
    points = [("users", size, by_users, size, 128) for size in arguments.users]
    points += [("tokens", size, by_tokens, 1, size) for size in arguments.tokens]
    for model in arguments.models * arguments.rounds:
        for axis, size, trial, users, tokens_in in points:
            point = {"model": model.stem, "axis": axis, "size": size}
            number = sum(point.items() <= each.items() for each in record.rounds)
            print(f"{model.stem}, {size} {axis}, round {number + 1}", file=sys.stderr)
            cache_tokens = (users * (tokens_in + OUTPUT_TOKENS) // CACHE_GRAIN + 1) * CACHE_GRAIN
            servers = commands(peers_of(arguments), model, arguments.threads, users, cache_tokens)
            record.add(point | {"servers": await take_turns(servers, number, partial(trial, size, seed=number))})
    print_tables(record)


def main() -> None:
    def sizes(text: str) -> list[int]:
        return [int(size) for size in text.split(",") if size]

    parser = new_parser(__doc__, "growth.json", rounds=3)
    parser.add_argument("--users", type=sizes, default="1,4,16,64", help="default: %(default)s; '' for none")
    parser.add_argument("--tokens", type=sizes, default="512,2048,8000", help="default: %(default)s; '' for none")
    run(grow(parser.parse_args()))


if __name__ == "__main__":
    main()
