"""What a grammar costs in decode speed, against the same prompt without one.

    python benchmarks/structured_output_cost.py

The plain case runs twice: the difference between its two rows is the noise. Speculation is off, so every token is one
step. An answer's figure is its mean gap, since a median would hide the few tokens whose masks are slow.
"""

import statistics
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

from short_answers import parse_arguments, speed_cells, take_turns, token_gaps_s

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.conversation import Conversation, constraint_maker
from tokenmill.llm.host import ModelHost
from tokenmill.text.structure.output_constraints import ANY_OBJECT, json_constraint, regex_constraint
from tokenmill.text.structure.tools import parse_tools
from tokenmill.types.sampling import SamplingParams

MESSAGES = [{"role": "user", "content": "Describe Paris in JSON, with its name, a summary and a list of sights."}]
CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "summary": {"type": "string"},
        "sights": {"type": "array", "items": {"type": "string"}, "minItems": 8},
    },
    "required": ["name", "summary", "sights"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": f"save_city_{number}", "parameters": CITY}} for number in range(4)]
CASES = {
    "plain": {},
    "plain, again": {},
    "json_object": {"output_constraint": json_constraint(ANY_OBJECT, "json_object")},
    "json_schema": {"output_constraint": json_constraint(CITY, "json_schema")},
    "regex": {"output_constraint": regex_constraint(r"([A-Z][a-z]+( [A-Za-z]+,?){3,20}\. ){8}", "regex")},
    "tools, auto": {"tools": parse_tools(TOOLS)},
    "tools, required": {"tools": parse_tools(TOOLS, "required")},
}


def measure(model, params, case):
    """Seconds to compile the grammar, and seconds per token."""
    prompt, free = Conversation(MESSAGES).encode(model)  # one prompt for all, so that only the grammar differs
    start = time.perf_counter()
    constraint = constraint_maker(model, prompt, replace(free, **case), params)()
    return time.perf_counter() - start, statistics.mean(token_gaps_s(model, prompt.ids, params, constraint))


def main():
    arguments = parse_arguments(__doc__, rounds=15, tokens=24)
    params = SamplingParams(max_tokens=arguments.tokens, temperature=0)
    with closing(ModelHost(Settings(models=(ModelSettings(source=arguments.model, draft="none"),)))) as host:
        (model,) = host.models.values()
        first_s, _ = measure(model, params, CASES["json_object"])
        results = take_turns(CASES, arguments.rounds, partial(measure, model, params))

    info = model.info
    print(f"{info.name}, {info.weights}, {info.threads} threads of {info.hardware}")
    print(f"The first grammar, which indexes the vocabulary, took {first_s:.2f} s\n")
    print("| Grammar | Compile, ms | ms per token | Tokens/s | Speed lost |\n|---|---|---|---|---|")
    plain_gaps_s = [gap_s for _, gap_s in results["plain"]]
    for name, rounds in results.items():
        compiles_s, gaps_s = zip(*rounds, strict=True)
        print(f"| {name} | {1000 * statistics.median(compiles_s):.1f} | {speed_cells(gaps_s, plain_gaps_s)} |")


if __name__ == "__main__":
    main()
