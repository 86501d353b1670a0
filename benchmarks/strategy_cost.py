"""What each decoding strategy costs in decode speed, against plainly taking the highest logit.

    python benchmarks/strategy_cost.py

The strategies take turns in short answers, so that a machine whose speed drifts treats them alike. The plain case runs
twice: the difference between its two rows is the noise.
"""

import argparse
import queue
import random
import statistics
from contextlib import closing

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.types.request import Request
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.strategy import STRATEGY_NAMES, Strategy

PROMPT = "The weather"


def token_gaps_s(model, strategy, tokens):
    params = SamplingParams(
        max_tokens=tokens + 1, temperature=0.7 if strategy else 0, seed=1, ignore_eos=True, strategy=strategy
    )
    done = queue.SimpleQueue()  # woken only at the end, so that this thread takes no core from the engine

    def on_output(output):
        if output.finish_reason:
            done.put(output)

    request = Request(model.tokenizer.encode(PROMPT), params, on_output)
    model.submit(request)
    if error := done.get().error:
        raise error
    return request.timeline.gaps_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=6, help="in each answer")
    arguments = parser.parse_args()

    cases = {"plain": None, "plain, again": None, **{name: Strategy(name) for name in STRATEGY_NAMES}}
    gaps_s = {name: [] for name in cases}
    order = random.Random(0)
    with closing(ModelHost(Settings(models=(ModelSettings(source=arguments.model),)))) as host:
        (model,) = host.models.values()
        for _ in range(arguments.rounds):
            for name in order.sample(list(cases), len(cases)):
                gaps_s[name].append(statistics.median(token_gaps_s(model, cases[name], arguments.tokens)))

    info = model.info
    print(f"{info.name}, {info.weights}, {info.threads} threads of {info.hardware}\n")
    print("| Strategy | Median ms per token | Tokens/s | Speed lost |\n|---|---|---|---|")
    for name, gaps in gaps_s.items():
        gap_s = statistics.median(gaps)
        lost = statistics.median(1 - plain / gap for plain, gap in zip(gaps_s["plain"], gaps, strict=True))
        print(f"| {name} | {1000 * gap_s:.2f} | {1 / gap_s:.1f} | {lost:.1%} |")


if __name__ == "__main__":
    main()
