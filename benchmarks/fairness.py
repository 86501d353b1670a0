"""How quickly a chat starts beside a batch key that saturates the server, and what that costs in throughput.

    python benchmarks/fairness.py --rounds 3

Each round sends chats to the idle server, then floods it with the batch key, and then sends chats beside that flood.
Last it sends the same flood with an interactive key, whose steps are not kept short, to show what short steps cost.
Throughput counts the prompt and output tokens that the engine computed. Each row is printed as its round ends.
"""

import argparse
import asyncio
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
from alternating import WORDS

from tokenmill.config.keys import hash_of
from tokenmill.config.machine import processor_name, usable_cores

KEYS = {"chat": "interactive", "nightly": "batch", "greedy": "interactive"}  # Each key's secret is its name.
FLOOD_CLIENTS = 32  # This is twice as many as the server runs at once.
_COMPUTED = re.compile(r"^(?:tokenmill_prefill_tokens_total|vllm:generation_tokens_total)\S* (\S+)$", re.MULTILINE)

chance = random.Random(0)


@contextmanager
def serving(model, threads):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenmill.toml")
        keys = (f'[keys.{k}]\nsha256 = "{hash_of(k.encode())}"\npriority = "{v}"\n' for k, v in KEYS.items())
        path.write_text(f"[models.mill]\nsource = '{model}'\ndraft = 'none'\n" + "".join(keys))
        command = [sys.executable, "-m", "tokenmill", "serve", path, "--port", "0", "--threads", str(threads)]
        command += ["--data-dir", folder, "--log-file", f"{folder}/log"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                ready = next(filter(None, (re.match(r"Ready at (\S+)", line) for line in process.stdout)), None)
                if not ready:
                    sys.exit(f"The server exited with status {process.wait()}.")
                yield ready[1]
            finally:
                process.terminate()


def as_key(name):
    return {"Authorization": f"Bearer {name}"}


async def chat(client, words):
    """Gives the seconds until the first token. Only the template's opening is in the prefix cache."""
    text = " ".join(chance.choices(WORDS.split(), k=chance.randint(words * 3 // 4, words * 5 // 4)))
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4, "ignore_eos": True, "stream": True}
    start, first_s = time.perf_counter(), None
    async with client.stream("POST", "/v1/chat/completions", json=body, headers=as_key("chat")) as reply:
        reply.raise_for_status()
        async for line in reply.aiter_lines():
            if first_s is None and re.search(r'"content": ?"[^"]|"finish_reason": ?"', line):
                first_s = time.perf_counter() - start
    return first_s


async def chats(client, words, seconds, most_pause_s):
    """Gives the p95 of the times to the first token, and how many chats there were."""
    end, waits = time.perf_counter() + seconds, []
    while time.perf_counter() < end or len(waits) < 2:
        await asyncio.sleep(chance.uniform(0, most_pause_s))
        waits.append(await chat(client, words))
    return statistics.quantiles(waits, n=20, method="inclusive")[-1], len(waits)


@asynccontextmanager
async def flooding(client, key, ramp_s):
    async def keep_busy():
        while True:
            prompt = chance.choices(range(1000, 30_000), k=chance.randint(60, 260))
            body = {"prompt": prompt, "max_tokens": chance.randint(10, 60), "ignore_eos": True}
            (await client.post("/v1/completions", json=body, headers=as_key(key))).raise_for_status()

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(keep_busy()) for _ in range(FLOOD_CLIENTS)]
        await asyncio.sleep(ramp_s)
        yield
        for each in clients:
            each.cancel()
    await chat(client, 4)  # By its end the server has dropped the flood.


async def end_of_step(client):
    """Gives the tokens computed so far and the time, just as a step has ended."""

    async def computed():
        counts = _COMPUTED.findall((await client.get("/metrics", headers=as_key("chat"))).text)
        if len(counts) != 2:
            sys.exit("/metrics does not count the computed tokens.")
        return sum(map(float, counts))

    before = await computed()
    while (tokens := await computed()) == before:
        await asyncio.sleep(0.02)
    return tokens, time.perf_counter()


async def throughput_during(client, activity):
    first, start = await end_of_step(client)
    result = await activity
    last, end = await end_of_step(client)
    return (last - first) / (end - start), result


async def one_round(client, words, seconds):
    idle_s, idle_chats = await chats(client, words, seconds * 0.1, most_pause_s=0.02)
    async with flooding(client, "nightly", seconds * 0.1):
        before, _ = await throughput_during(client, asyncio.sleep(seconds * 0.1))
        together, (busy_s, busy_chats) = await throughput_during(client, chats(client, words, seconds * 0.35, 0.4))
        after, _ = await throughput_during(client, asyncio.sleep(seconds * 0.1))
    async with flooding(client, "greedy", seconds * 0.1):
        long_steps, _ = await throughput_during(client, asyncio.sleep(seconds * 0.15))
    alone = (before + after) / 2
    return (
        f"{idle_s * 1000:.0f} ({idle_chats}) | {busy_s * 1000:.0f} ({busy_chats}) | {busy_s / idle_s:.2f} | "
        f"{alone:.0f} | {together:.0f} | {together / alone:.0%} | {long_steps:.0f}"
    )


async def measure(url, arguments):
    print(
        "| Round | Idle p95, ms (chats) | Beside the batch, ms (chats) | Ratio | Batch alone, tokens/s | With chats "
        "| Kept | The flood as interactive |\n|---|---|---|---|---|---|---|---|"
    )
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False, verify=False) as client:
        await chat(client, arguments.words)
        for number in range(1, arguments.rounds + 1):
            print(f"| {number} | {await one_round(client, arguments.words, arguments.seconds)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=50, help="of one round")
    parser.add_argument("--words", type=int, default=40, help="of a chat's message, on average")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    print(f"{processor_name()}, {arguments.threads} threads, {arguments.model}, chats of {arguments.words} words\n")
    with serving(arguments.model, arguments.threads) as url:
        asyncio.run(measure(url, arguments))


if __name__ == "__main__":
    main()
