"""Races Tokenmill against its peers to the first token after one image, on the same GGUF and mmproj files.

    python benchmarks/image_race.py model.gguf --mmproj mmproj.gguf --peer llama.cpp=path/to/llama-server

Each server warms up on one image, and of a peer's settings only those that were fastest on it stay in the race. In each
round, the servers take turns at one new JPEG file, so no cache helps. The time is the client's, and includes decoding
the file. The race ends if the servers make different numbers of tokens of an image. Rounds are saved as they finish:
the same --out adds to them, and --rounds 0 only prints the table.
"""

import argparse
import sys
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from random import Random

from race_rounds import Record, best_medians, new_parser, peers_of, print_row, run, show, take_turns
from race_servers import OURS, PATIENCE_S, RaceError, commands, engine_of, serving

from tokenmill.bench.client.protocols import Chat
from tokenmill.bench.client.session import Session
from tokenmill.bench.settings import parse_image_size
from tokenmill.bench.workload.images import random_jpeg
from tokenmill.bench.workload.prompt import Prompt

QUESTION = "Describe this image."
CACHE_TOKENS = 8192
WARM_UP_SIZE = (1024, 256)  # A model that tiles images makes few tiles of a strip.
MARKER_TOKENS = 4  # Servers differ by about so many in the line breaks and marks that they put around an image.


async def _ask(session: Session, *images: str) -> tuple[float, int]:
    """Gives the seconds and the prompt's tokens. An answer of one token ends with it, even if that has no text."""
    record = await session.send(Prompt(QUESTION, 1, images=images))
    if record.error:
        raise RaceError(record.error_message)
    return record.ended_s - record.sent_s, record.input_tokens


async def _measure(session: Session, image: str) -> dict[str, float]:
    _, text_tokens = await _ask(session)
    seconds, tokens = await _ask(session, image)
    return {"ttft": seconds, "tokens": tokens - text_tokens}


async def _warm_sessions(stack: AsyncExitStack, servers: dict[str, list[str]]) -> dict[str, Session]:
    """Gives each engine with its fastest settings. An idle server takes no processor time from the others."""
    sessions, seconds = {}, {}
    for name, command in servers.items():
        server = await stack.enter_async_context(serving(command, 0, warm=False))
        sessions[name] = session = stack.enter_context(closing(Session(server.session.target, Chat(), PATIENCE_S)))
        session.model, session.fields = server.session.model, {"temperature": 0}
        figures = await _measure(session, random_jpeg(WARM_UP_SIZE, Random("warm-up")))
        seconds[name] = figures["ttft"]
        print(f"  {name}: warmed up in {show(seconds[name])} s, on {figures['tokens']} tokens", file=sys.stderr)
    fastest = {engine_of(name): name for name in sorted(seconds, key=seconds.get, reverse=True)}
    return {name: sessions[name] for name in servers if name in fastest.values()}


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
    for model, mmproj in zip(arguments.models, arguments.mmproj, strict=True) if arguments.rounds else ():
        servers = commands(peers, model, arguments.threads, 1, CACHE_TOKENS)
        servers = {name: [*command, "--mmproj", str(mmproj)] for name, command in servers.items()}
        if arguments.max_image_tokens:
            servers[OURS] += ["--max-image-tokens", str(arguments.max_image_tokens)]
        case = {"model": f"{model.name} with {mmproj.name}", "size": arguments.size}
        earlier = sum(result.items() >= case.items() for result in record.rounds)
        async with AsyncExitStack() as stack:
            sessions = await _warm_sessions(stack, servers)
            for number in range(earlier, earlier + arguments.rounds):
                print(f"{case['model']}, round {number + 1}", file=sys.stderr)
                results = await take_turns(sessions, number, partial(_measure, image=random_jpeg(size, Random(number))))
                tokens = {name: figures["tokens"] for name, figures in results.items()}
                if max(tokens.values()) - min(tokens.values()) > MARKER_TOKENS:
                    raise RaceError(f"The image made different numbers of tokens: {tokens}. Try another --size.")
                record.add(case | {"servers": results})
    _print_table(record)


if __name__ == "__main__":
    parser = new_parser(__doc__, "image_race.json", 3)
    parser.add_argument("--mmproj", type=Path, action="append", required=True, help="one for each model, in order")
    parser.add_argument("--size", default="1024x768", help="of the image (default: %(default)s)")
    parser.add_argument("--max-image-tokens", type=int, help="for Tokenmill, to match a peer that makes fewer")
    run(_race(parser.parse_args()))
