"""What a grammar costs in decode speed, against the same prompt without one.

    python benchmarks/structured_output_cost.py

The cases take turns in short answers, so that a machine whose speed drifts treats them alike. The plain case runs
twice: the difference between its two rows is the noise. Speculation is off, so every token is one step. An answer's
figure is its mean gap, since a median would hide the few tokens whose masks are slow.
"""

import argparse
import queue
import random
import statistics
import time
from contextlib import closing
from dataclasses import replace

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.conversation import Conversation, constraint_maker
from tokenmill.llm.host import ModelHost
from tokenmill.text.structure.forms import ANY_OBJECT, json_form, regex_form
from tokenmill.text.structure.tools import parse_tools
from tokenmill.types.request import Request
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
    "json_object": {"form": json_form(ANY_OBJECT, "json_object")},
    "json_schema": {"form": json_form(CITY, "json_schema")},
    "regex": {"form": regex_form(r"([A-Z][a-z]+( [A-Za-z]+,?){3,20}\. ){8}", "regex")},
    "tools, auto": {"tools": parse_tools(TOOLS)},
    "tools, required": {"tools": parse_tools(TOOLS, "required")},
}


def measure(model, prompt, layout, params):
    """Seconds to compile the grammar, and seconds per token."""
    done = queue.SimpleQueue()  # woken only at the end, so that this thread takes no core from the engine
    start = time.perf_counter()
    constraint = constraint_maker(model, prompt, layout, params)()
    compile_s = time.perf_counter() - start
    request = Request(
        prompt.ids, params, lambda output: output.finish_reason and done.put(output), constraint=constraint
    )
    model.submit(request)
    if error := done.get().error:
        raise error
    return compile_s, statistics.mean(request.timeline.gaps_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=24, help="in each answer")
    arguments = parser.parse_args()

    params = SamplingParams(max_tokens=arguments.tokens, temperature=0)
    results = {name: [] for name in CASES}
    order = random.Random(0)
    with closing(ModelHost(Settings(models=(ModelSettings(source=arguments.model, draft="none"),)))) as host:
        (model,) = host.models.values()
        prompt, free = Conversation(MESSAGES).encode(model)  # one prompt for all, so that only the grammar differs
        first_s, _ = measure(model, prompt, replace(free, **CASES["json_object"]), params)
        for _ in range(arguments.rounds):
            for name in order.sample(list(CASES), len(CASES)):
                results[name].append(measure(model, prompt, replace(free, **CASES[name]), params))

    info = model.info
    print(f"{info.name}, {info.weights}, {info.threads} threads of {info.hardware}")
    print(f"The first grammar, which indexes the vocabulary, took {first_s:.2f} s\n")
    print("| Grammar | Compile, ms | ms per token | Tokens/s | Speed lost |\n|---|---|---|---|---|")
    for name, rounds in results.items():
        compile_s, gap_s = map(statistics.median, zip(*rounds, strict=True))
        lost = statistics.median(1 - plain[1] / own[1] for plain, own in zip(results["plain"], rounds, strict=True))
        print(f"| {name} | {1000 * compile_s:.1f} | {1000 * gap_s:.2f} | {1 / gap_s:.1f} | {lost:.1%} |")


if __name__ == "__main__":
    main()
