"""Prefix routing against plain balancing: cache hits and time to first token, in conversations on two replicas.

    python benchmarks/prefix_routing.py

Each user opens with a long message of their own, and after a pause goes on with shorter ones. Both policies get the
same messages and pauses. Opening messages cannot hit any cache, so only the later turns count.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
from alternating import WORDS
from replica_servers import MODEL, serving

from tokenmill.config.machine import processor_name, usable_cores
from tokenmill.stats import summarize


def ask(client, messages):
    """The answer, the seconds until it began, and its usage."""
    body = {"messages": messages, "max_tokens": 16, "ignore_eos": True, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, arrivals = time.perf_counter(), []
    with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                arrivals.append((time.perf_counter() - started, json.loads(line.removeprefix("data: "))))
    text = "".join(choice["delta"].get("content") or "" for _, event in arrivals for choice in event["choices"])
    return text, arrivals[0][0], arrivals[-1][1]["usage"]


def converse(client, arguments, user):
    chance, messages, turns = random.Random(user), [], []
    for words in [arguments.opening_words, *[20] * (arguments.turns - 1)]:
        time.sleep(chance.uniform(0, 2 * arguments.pause))
        messages.append({"role": "user", "content": " ".join(chance.choices(WORDS.split(), k=words))})
        text, ttft_s, usage = ask(client, messages)
        messages.append({"role": "assistant", "content": text})
        turns.append((ttft_s, usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]))
    return turns[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--users", type=int, default=4, help="at once")
    parser.add_argument("--conversations", type=int, default=12)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--opening-words", type=int, default=300)
    parser.add_argument("--pause", type=float, default=0.5, help="mean seconds before each message")
    arguments = parser.parse_args()
    print(f"{processor_name()}, {usable_cores()} cores, {arguments.model}\n")
    print("| `--routing` | Turns | Prompt tokens cached | TTFT mean, ms | p50 | p95 |\n|---|---|---|---|---|---|")
    for routing in ("prefix", "balanced"):
        with (
            serving(arguments.model, "--replicas", 2, "--routing", routing) as (url, _),
            httpx.Client(base_url=url, timeout=None, trust_env=False) as client,
            ThreadPoolExecutor(arguments.users) as pool,
        ):
            conversations = pool.map(partial(converse, client, arguments), range(arguments.conversations))
            waits, cached, prompted = zip(*(turn for turns in conversations for turn in turns), strict=True)
        ttft = summarize(wait * 1000 for wait in waits)
        times = f"{ttft.mean:.0f} | {ttft.p50:.0f} | {ttft.p95:.0f}"
        print(f"| {routing} | {ttft.count} | {sum(cached) / sum(prompted):.1%} | {times} |", flush=True)


if __name__ == "__main__":
    main()
