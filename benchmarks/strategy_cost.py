"""What each decoding strategy costs in decode speed, against plainly taking the highest logit.

    python benchmarks/strategy_cost.py

The plain case runs twice: the difference between its two rows is the noise.
"""

import statistics
from contextlib import closing
from functools import partial

from short_answers import parse_arguments, speed_cells, take_turns, token_gaps_s

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.strategy import STRATEGY_NAMES, Strategy

PROMPT = "The weather"
CASES = {"plain": None, "plain, again": None, **{name: Strategy(name) for name in STRATEGY_NAMES}}


def median_gap_s(model, tokens, strategy):
    params = SamplingParams(
        max_tokens=tokens + 1, temperature=0.7 if strategy else 0, seed=1, ignore_eos=True, strategy=strategy
    )
    return statistics.median(token_gaps_s(model, model.tokenizer.encode(PROMPT), params))


def main():
    arguments = parse_arguments(__doc__, rounds=40, tokens=6)
    with closing(ModelHost(Settings(models=(ModelSettings(source=arguments.model),)))) as host:
        (model,) = host.models.values()
        gaps_s = take_turns(CASES, arguments.rounds, partial(median_gap_s, model, arguments.tokens))

    info = model.info
    print(f"{info.name}, {info.weights}, {info.threads} threads of {info.hardware}\n")
    print("| Strategy | Median ms per token | Tokens/s | Speed lost |\n|---|---|---|---|")
    for name, own in gaps_s.items():
        print(f"| {name} | {speed_cells(own, gaps_s['plain'])} |")


if __name__ == "__main__":
    main()
