"""Races Tokenmill against its peers to the first token after one image, on the same GGUF and mmproj files.

    python benchmarks/image_race.py model.gguf --mmproj mmproj.gguf --peer llama.cpp=path/to/llama-server

Every round starts each server afresh, and they take turns at going first. Each server gets an image to warm up, and
then the same new JPEG files as the others, so no cache helps. The time is the client's, and includes decoding the file.
The race ends if the servers make different numbers of tokens of an image. Rounds are saved as they finish: the same
--out adds to them, and --rounds 0 only prints the table.
"""

import argparse
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

from race_rounds import Record, best_medians, new_parser, peers_of, print_row, run, show, take_turns
from race_servers import OURS, PATIENCE_S, RaceError, commands, serving

from tokenmill.bench.client.protocols import Chat
from tokenmill.bench.client.session import Session
from tokenmill.bench.settings import parse_image_size
from tokenmill.bench.workload.images import random_jpeg
from tokenmill.bench.workload.prompt import Prompt

QUESTION = "Describe this image."
CACHE_TOKENS = 8192
MARKER_TOKENS = 4  # Servers differ by about so many in the line breaks and marks that they put around an image.


async def _measure(command: list[str], size: tuple[int, int], requests: int, seed: int) -> dict[str, float]:
    async with serving(command, seed) as server:
        with closing(Session(server.session.target, Chat(), PATIENCE_S)) as session:
            session.model, session.fields = server.session.model, {"temperature": 0}

            async def ask(*images: str) -> tuple[float, int]:
                """An answer of one token ends with that token, even if it has no text."""
                record = await session.send(Prompt(QUESTION, 1, images=images))
                if record.error:
                    raise RaceError(record.error_message)
                return record.ended_s - record.sent_s, record.input_tokens

            chance = Random(seed)
            _, text_tokens = await ask()
            first_s, _ = await ask(random_jpeg(size, chance))
            timed = [await ask(random_jpeg(size, chance)) for _ in range(requests)]
            return {
                "ttft": median(seconds for seconds, _ in timed),
                "first": first_s,
                "tokens": timed[0][1] - text_tokens,
                "memory": server.peak_mib(),
            }


def _with_best_settings(peers: dict[str, str]) -> dict[str, str]:
    """Flash attention also changes how llama.cpp runs a tower, and not always for the better."""
    if "llama.cpp --no-repack" not in peers or "llama.cpp" not in peers:
        return peers
    others = {name: command for name, command in peers.items() if name != "llama.cpp --no-repack"}
    return others | {"llama.cpp -fa off": peers["llama.cpp"].replace("-fa on", "-fa off")}


def _print_table(record: Record) -> None:
    print(f"{record.setup}\n")
    print_row("Model", "Image", "Tokens", "Rounds", "Tokenmill, s", "Peer", "Peer, s", "Ratio (range)")
    print_row(*["---"] * 8)
    for case in dict.fromkeys((result["model"], result["size"]) for result in record.rounds):
        rounds = [result for result in record.rounds if (result["model"], result["size"]) == case]
        seconds, tokens = best_medians(rounds, "ttft", False), best_medians(rounds, "tokens", False)
        by_round = [best_medians([result], "ttft", False) for result in rounds]
        for peer in [name for name in seconds if name != OURS]:
            ratios = [each[peer] / each[OURS] for each in by_round if peer in each]
            ratio = f"{seconds[peer] / seconds[OURS]:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            counts = f"{tokens[OURS]:.0f} and {tokens[peer]:.0f}"
            print_row(*case, counts, len(rounds), show(seconds[OURS]), peer, show(seconds[peer]), ratio)


async def _race(arguments: argparse.Namespace) -> None:
    record = Record.open(arguments.out, "image_race.py", arguments.threads)
    peers, size = _with_best_settings(peers_of(arguments)), parse_image_size(arguments.size)
    for _ in range(arguments.rounds):
        for model, mmproj in zip(arguments.models, arguments.mmproj, strict=True):
            servers = commands(peers, model, arguments.threads, 1, CACHE_TOKENS)
            servers = {name: [*command, "--mmproj", str(mmproj)] for name, command in servers.items()}
            if arguments.max_image_tokens:
                servers[OURS] += ["--max-image-tokens", str(arguments.max_image_tokens)]
            case = {"model": f"{model.name} with {mmproj.name}", "size": arguments.size}
            number = sum(result.items() >= case.items() for result in record.rounds)
            print(f"{case['model']}, round {number + 1}", file=sys.stderr)
            measure = partial(_measure, size=size, requests=arguments.requests, seed=number)
            results = await take_turns(servers, number, measure)
            tokens = {name: figures["tokens"] for name, figures in results.items()}
            if max(tokens.values()) - min(tokens.values()) > MARKER_TOKENS:
                raise RaceError(f"The image made different numbers of tokens: {tokens}. Try another --size.")
            record.add(case | {"servers": results})
    _print_table(record)


if __name__ == "__main__":
    parser = new_parser(__doc__, "image_race.json", 3)
    parser.add_argument("--mmproj", type=Path, action="append", required=True, help="one for each model, in order")
    parser.add_argument("--size", default="1024x768", help="of the image (default: %(default)s)")
    parser.add_argument("--requests", type=int, default=1, help="timed for each server and round (default: 1)")
    parser.add_argument("--max-image-tokens", type=int, help="for Tokenmill, to match a peer that makes fewer")
    run(_race(parser.parse_args()))
