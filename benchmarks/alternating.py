"""What the races against other engines share: seeded texts, and rounds in which the engines take turns."""

import argparse
import random
import statistics
import time

from tokenmill.config.machine import processor_name, usable_cores

WORDS = (
    "the river carries silt from distant mountains to a wide delta where farmers grow rice and children walk to school "
    "along narrow roads while engineers measure how quickly water rises after heavy rain in spring"
)
_SETTLE_S = 0.2  # an engine's idle threads spin for a while, on the cores that the other needs


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    print(f"{processor_name()}, {arguments.threads} threads, medians of {arguments.rounds} rounds\n")
    return arguments


def texts(count, least_words, most_words):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS.split(), k=chance.randint(least_words, most_words))) for _ in range(count)]


def print_head(peer, unit):
    print(f"| Precision | Workload | Tokenmill, {unit} | {peer}, {unit} | Ratio (range) |\n|---|---|---|---|---|")


def race(precision, workload, amount, ours, theirs, rounds):
    """Prints one row. Each call of `ours` or `theirs` does `amount` of work; the first calls are not counted."""
    rates = {ours: [], theirs: []}
    for number in range(rounds + 1):
        for run in (ours, theirs) if number % 2 else (theirs, ours):
            time.sleep(_SETTLE_S)
            start = time.perf_counter()
            run()
            if number:
                rates[run].append(amount / (time.perf_counter() - start))
    ratios = [a / b for a, b in zip(*rates.values(), strict=True)]
    medians = " | ".join(f"{statistics.median(each):.1f}" for each in rates.values())
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {precision} | {workload} | {medians} | {spread} |", flush=True)
