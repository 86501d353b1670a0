"""What --cache-dir saves and costs.

    python benchmarks/disk_cache.py --rounds 3

Restoring: one process computes a prompt and is killed, and a fresh one answers it from the files. The files are
dropped from the page cache first, so they really come from the disk.

Writing: two models, one of them with a folder, take turns at new prompts. A pair is noisy on a shared machine, so the
script also gives the processor time that the writing threads took.

Decoding: the same two models take turns at short answers, one from mapped weights and one from its own memory.
"""

import argparse
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tokenmill import LLM

SETTLE_S = 3  # The last blocks reach the disk within this time.


def prompt_ids(seed, tokens):
    return random.Random(seed).choices(range(1000, 30_000), k=tokens)


def load(arguments, folder):
    context = arguments.tokens + 256
    return LLM(arguments.model, max_context=context, kv_cache_tokens=context, draft="none", cache_dir=folder)


def answer_and_die(arguments, folder, seed, results):
    llm = load(arguments, folder)
    start = time.perf_counter()
    answer = llm.generate(prompt_ids(seed, arguments.tokens + 1), max_tokens=1, temperature=0, top_logprobs=5)
    results.send((time.perf_counter() - start, answer.cached_tokens, answer.top_logprobs))
    time.sleep(SETTLE_S)
    os.kill(os.getpid(), signal.SIGKILL)


def in_fresh_process(*arguments):
    results, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=answer_and_die, args=(*arguments, sender))
    process.start()
    sender.close()
    process.join()
    return results.recv()


def drop_from_page_cache(folder):
    os.sync()
    for path in Path(folder).rglob("*.block"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_restoring(arguments):
    print("| Round | Computing, s | Restoring, s | Ratio |\n|---|---|---|---|")
    for seed in range(arguments.rounds):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            cold_s, _, cold_logprobs = in_fresh_process(arguments, folder, seed)
            drop_from_page_cache(folder)
            warm_s, cached, warm_logprobs = in_fresh_process(arguments, folder, seed)
        if cached != arguments.tokens or warm_logprobs != cold_logprobs:
            raise SystemExit(f"{cached} tokens were restored, and gave {warm_logprobs} instead of {cold_logprobs}.")
        print(f"| {seed + 1} | {cold_s:.1f} | {warm_s:.2f} | {cold_s / warm_s:.0f} |", flush=True)


def cache_thread_seconds():
    ours = {each.native_id for each in threading.enumerate() if each.name.startswith("tokenmill-cache")}
    return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in ours)


def take_turns(arguments, tokens_in, tokens_out):
    """Gives the share of speed that the folder loses in each pair, and the share of a core that its threads take."""
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        load(arguments, None) as plain,
        load(arguments, folder) as writing,
    ):
        os.sync()  # Otherwise the new copy of the weights would go to the disk during the turns.
        seconds = {plain: [], writing: []}
        for seed in range(arguments.pairs):
            for llm in (plain, writing) if seed % 2 else (writing, plain):
                start = time.perf_counter()
                llm.generate(prompt_ids(seed, tokens_in), max_tokens=tokens_out, temperature=0, ignore_eos=True)
                seconds[llm].append(time.perf_counter() - start)
        share = cache_thread_seconds() / sum(seconds[writing])
    return [1 - without / with_disk for without, with_disk in zip(*seconds.values(), strict=True)], share


def time_costs(arguments):
    for what, tokens_in, tokens_out in (("Writing", 128, 16), ("Decoding", 1, 32)):
        lost, share = take_turns(arguments, tokens_in, tokens_out)
        print(f"\n{what} loses {statistics.median(lost):.1%} of throughput ({min(lost):.1%} to {max(lost):.1%}).")
        print(f"The cache's threads take {share:.1%} of one core.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=4096, help="a multiple of 16")
    parser.add_argument("--rounds", type=int, default=3, help="of restoring")
    parser.add_argument("--pairs", type=int, default=20, help="of writing and of decoding")
    parser.add_argument("--folder", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    if arguments.rounds:
        time_restoring(arguments)
    if arguments.pairs:
        time_costs(arguments)


if __name__ == "__main__":
    main()
