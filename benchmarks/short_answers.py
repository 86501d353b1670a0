"""What the cost benchmarks share: cases take turns in short answers, so that a drifting machine treats them alike."""

import argparse
import queue
import random
import statistics

from tokenmill.types.request import Prompt


def parse_arguments(description, rounds, tokens):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--tokens", type=int, default=tokens, help="in each answer")
    return parser.parse_args()


def token_gaps_s(model, prompt_ids, params, constraint=None):
    done = queue.SimpleQueue()  # woken only at the end, so that this thread takes no core from the engine
    generation = model.new_generation(
        Prompt(prompt_ids), params, lambda output: output.finish_reason and done.put(output), constraint=constraint
    )
    model.submit(generation)
    if error := done.get().error:
        raise error
    return generation.progress.timeline.gaps_s


def take_turns(cases, rounds, measure):
    """Each case's results, a round at a time and in a new order each round."""
    results, order = {name: [] for name in cases}, random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(cases), len(cases)):
            results[name].append(measure(cases[name]))
    return results


def speed_cells(gaps_s, plain_gaps_s):
    """Milliseconds per token, tokens per second, and the speed lost against the plain case of the same rounds."""
    gap_s = statistics.median(gaps_s)
    lost = statistics.median(1 - plain / own for plain, own in zip(plain_gaps_s, gaps_s, strict=True))
    return f"{1000 * gap_s:.2f} | {1 / gap_s:.1f} | {lost:.1%}"
