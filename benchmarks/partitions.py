"""Two one-core workers, by layer and by tensor, against one core: output tokens per second with 16 users.

python benchmarks/partitions.py SmolLM2-1.7B-Instruct-Q4_K_M.gguf
python benchmarks/partitions.py SmolLM2-1.7B-Instruct-Q4_K_M.gguf --memory
"""

import argparse
import random
import statistics
import time
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import psutil

from tokenmill.config.machine import processor_name
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.runner.blueprint import make_blueprint
from tokenmill.runner.hardware import Hardware
from tokenmill.types.request import Prompt
from tokenmill.types.sampling import SamplingParams

PARTITIONS = {"By layer": "cpu:0;cpu:1", "By tensor": "cpu:0&cpu:1"}


def throughput(model, users, prompt_tokens, output_tokens, chance):
    """From the first submission to the last token, prompts included."""
    outputs, params = SimpleQueue(), SamplingParams(max_tokens=output_tokens, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    for _ in range(users):
        prompt = Prompt(chance.sample(range(model.info.vocab_size), prompt_tokens))
        model.submit(model.new_generation(prompt, params, outputs.put))
    for _ in range(users * output_tokens):
        if error := outputs.get().error:
            raise error
    return users * output_tokens / (time.perf_counter() - start)


def exchange_share(model):
    """Of the workers' time in decode steps."""
    by_op = model.snapshot().op_seconds_total["decode"]
    return by_op.get("exchange", 0) / sum(by_op.values())


def print_speeds(model, arguments):
    with (
        closing(ModelHost(Settings(models=(model,), devices="cpu", threads=1))) as alone,
        closing(ModelHost(Settings(models=(), devices="cpu", threads=2))) as pair,
    ):
        served = {"One core": next(iter(alone.models.values()))}
        layouts = {"Two threads, undivided": "cpu", **PARTITIONS}  # the first shows what a second core can give
        served |= {name: pair.add(replace(model, devices=devices)) for name, devices in layouts.items()}
        rates, chance = {name: [] for name in served}, random.Random(0)
        for each in served.values():
            throughput(each, arguments.users, 1, 1, chance)
        for number in range(arguments.rounds):
            for name in sorted(served, reverse=number % 2):
                rates[name].append(
                    throughput(served[name], arguments.users, arguments.prompt, arguments.tokens, chance)
                )
    print(f"{processor_name()}, {arguments.users} users, medians of {arguments.rounds} rounds\n")
    print("| Devices | Output tokens/s | Times one core (range) | Waiting for or sending rows |\n|---|---|---|---|")
    for name, own in rates.items():
        ratios = [rate / base for rate, base in zip(own, rates["One core"], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(own):.1f} | {spread} | {exchange_share(served[name]):.0%} |")


def print_memory(model):
    whole = make_blueprint(model)
    print(
        f"One device: {whole.weight_bytes / 2**20:,.0f} MiB of weights, {whole.kv_bytes_per_token:,} KV bytes a token\n"
    )
    print("| Partition | Worker | Weights, MiB | KV bytes per token | Resident, MiB |\n|---|---|---|---|---|")
    for name, devices in PARTITIONS.items():
        with closing(Hardware(threads=2)) as hardware:
            (loaded,) = hardware.load([blueprint := make_blueprint(model, devices)])
            workers = sorted(psutil.Process().children(), key=lambda worker: worker.pid)
            for share, sizes, facts, worker in zip(
                blueprint.shards, blueprint.footprints, loaded.facts(), workers, strict=True
            ):
                weights = f"{facts.weight_bytes / 2**20:,.0f} ({facts.weight_bytes / whole.weight_bytes:.1%})"
                cache = f"{sizes.kv_bytes_per_token:,} ({sizes.kv_bytes_per_token / whole.kv_bytes_per_token:.1%})"
                print(f"| {name} | {share.device} | {weights} | {cache} | {worker.memory_info().rss / 2**20:,.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=2, help="tokens for each user")
    parser.add_argument("--tokens", type=int, default=24, help="output tokens for each user")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="show what each worker holds, and time nothing")
    arguments = parser.parse_args()
    model = ModelSettings(
        source=arguments.model,
        weights=arguments.weights,
        max_concurrent=arguments.users,
        max_context=arguments.prompt + arguments.tokens,
        draft="none",
    )
    if arguments.memory:
        print_memory(model)
    else:
        print_speeds(model, arguments)


if __name__ == "__main__":
    main()
