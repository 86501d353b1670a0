"""Llama-3-8B's shape through the whole engine on one GPU, beside transformers and the card's measured limits.

    python benchmarks/gpu/run.py
    python benchmarks/gpu/run.py --only Q4 --layers 4 --no-peer --by-op --tune product_stages=3
    TRITON_INTERPRET=1 python benchmarks/gpu/run.py --tiny

It needs no network, and writes 16 GB of random weights to --folder. Tokens are drawn at temperature 1 with top-k 40
and top-p 0.95, without speculation or prefix hits. A limit is the longer of reading what a step must read and of its
products' arithmetic, summed over the steps.
"""

import argparse
import gc
import math
import random
import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue

import torch
from peer import Transformers, measure_limits
from random_llama import TINY, layer_shapes, read_shape, write_model

from tokenmill.backends.cuda.kernels.tuning import TUNING
from tokenmill.config.gpus import find_gpus
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import TokenmillError
from tokenmill.llm.host import ModelHost
from tokenmill.types.request import Prompt
from tokenmill.types.sampling import SamplingParams


@dataclass(frozen=True)
class Case:
    name: str
    goal: str  # on an H100
    weights: str
    users: int  # at most; fewer if the KV pool cannot hold them
    counts: str = "decode"  # tokens once all are decoding; or "prefill"; or "output", over the whole time
    prompt: int = 128
    output: int = 128
    kv_cache: str = "F16"
    has_peer: bool = False


CASES = [
    Case("One user, BF16", "165", "BF16", 1, has_peer=True),
    Case("16 users, BF16", "", "BF16", 16),
    Case("64 users, BF16, 128 in and 128 out, decode", "8,000", "BF16", 64, has_peer=True),
    Case("Prefill of 2,048", "40,000", "BF16", 1, "prefill", 2048, 1, has_peer=True),
    Case("Saturated, 1,000 in and 1,000 out, output", "6,500", "BF16", 256, "output", 1000, 1000),
    Case("Saturated, with the Q8 cache", "8,000", "BF16", 384, "output", 1000, 1000, "Q8"),
    Case("One user, Q8", "250", "Q8", 1),
    Case("One user, Q4", "330", "Q4", 1),
    Case("16 users, Q4", "above 16 users, BF16", "Q4", 16),
]


def run_once(model, case):
    """Tokens per second. All requests arrive together."""
    params = SamplingParams(max_tokens=case.output, top_k=40, top_p=0.95, ignore_eos=True)
    ends = SimpleQueue()
    prompts = [Prompt(random.choices(range(model.info.vocab_size), k=case.prompt)) for _ in range(case.users)]
    generations = []
    start = time.perf_counter()
    for prompt in prompts:
        generations.append(
            model.new_generation(prompt, params, lambda output: output.finish_reason and ends.put(output))
        )
        model.submit(generations[-1])
    for _ in generations:
        if error := ends.get().error:
            raise error
    if case.counts != "decode":
        return case.users * (case.prompt if case.counts == "prefill" else case.output) / (time.perf_counter() - start)
    stamps = [generation.progress.timeline.tokens for generation in generations]
    first, last = max(each[0] for each in stamps), min(each[-1] for each in stamps)
    return sum(first < stamp <= last for each in stamps for stamp in each) / (last - first)


def limit_of(case, info, shape, bytes_per_s, operations_per_s):
    table = shape["vocab_size"] * shape["hidden_size"]
    layers = shape["num_hidden_layers"] * sum(map(math.prod, layer_shapes(shape).values()))
    weight_bytes = info.weight_bytes - table * (2 if case.weights == "BF16" else 34 / 32)  # all but the embedding
    kv_bytes = case.users * (case.prompt + case.output / 2) * info.kv_bytes_per_token
    step_s = max((weight_bytes + kv_bytes) / bytes_per_s, 2 * (layers + table) * case.users / operations_per_s)
    prefill_s = 2 * layers * case.users * case.prompt / operations_per_s
    if case.counts == "prefill":
        return case.prompt / prefill_s
    return case.users / (step_s + (prefill_s / case.output if case.counts == "output" else 0))


def op_seconds(model):
    phases = model.snapshot().op_seconds_total
    return Counter({f"{phase} {name}": spent for phase, ops in phases.items() for name, spent in ops.items()})


def measure(model, case, arguments):
    """The median rate, after a round that compiles what the case needs."""
    is_long = case.counts == "output"
    run_once(model, replace(case, output=min(case.output, 8)) if is_long else case)
    before = op_seconds(model)
    rate = statistics.median(run_once(model, case) for _ in range(1 if is_long else arguments.rounds))
    if arguments.by_op:
        spent = op_seconds(model) - before
        print(f"  {case.name}:", ", ".join(f"{name} {s / spent.total():.1%}" for name, s in spent.most_common(14)))
    return rate


def measure_ours(folder, cases, shape, limits, arguments):
    """Cases with the same data types share a load."""
    figures = {}
    for (weights, kv_cache), group in groupby(cases, lambda case: (case.weights, case.kv_cache)):
        group = list(group)
        users = max(case.users for case in group)
        settings = ModelSettings(source=str(folder), weights=weights, kv_cache=kv_cache, max_concurrent=users)
        settings = replace(settings, draft="none", max_context=4096, quant_threshold=0)
        with closing(ModelHost(Settings(models=(settings,), devices=str(arguments.device)))) as host:
            (model,) = host.models.values()
            info = model.info
            print(f"{weights}, {kv_cache} cache: loaded in {info.load_s:.1f} s, warm in {info.warm_up_s:.1f} s")
            for case in group:
                fitted = replace(case, users=min(case.users, info.kv_cache_tokens // (case.prompt + case.output + 16)))
                figures[case] = fitted.users, measure(model, fitted, arguments), limit_of(fitted, info, shape, *limits)
                print(f"  {case.name}: {figures[case][1]:,.1f} tokens/s", flush=True)
        del host, model
        release_memory()
    return figures


def measure_peer(folder, cases, device, compiled):
    peer, figures = Transformers(folder, device), {}
    for case in cases:
        figures[case] = f"{peer.rate(case):,.0f}"
        if compiled and case.users == 1 and case.counts == "decode":
            figures[case] += f"; {peer.rate(case, compiled=True):,.0f} compiled"
    return figures


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "tokenmill-random-llama")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", action="append", help="cases whose name holds this text; may be repeated")
    parser.add_argument("--layers", type=int, help="fewer than 32, for quick rounds of tuning")
    parser.add_argument("--tune", action="append", default=[], metavar="NAME=VALUE", help="see kernels/tuning.py")
    parser.add_argument("--by-op", action="store_true", help="print each op's share of the time")
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers")
    parser.add_argument("--compiled", action="store_true", help="also transformers compiled, which takes minutes")
    parser.add_argument("--tiny", action="store_true", help="a shape that Triton's interpreter can run")
    arguments = parser.parse_args()
    for name, _, value in (setting.partition("=") for setting in arguments.tune):
        if name not in vars(TUNING) or not value.isdigit():
            parser.error(f"--tune takes NAME=NUMBER, with one of {', '.join(vars(TUNING))}")
        setattr(TUNING, name, int(value))
    return arguments


def main():
    arguments = parse_arguments()
    gpu = next((gpu for gpu in find_gpus() if gpu.index == arguments.device), None)
    if gpu is None or (gpu.is_interpreted and not arguments.tiny):
        raise SystemExit(f"There is no GPU {arguments.device}. In Triton's interpreter, only --tiny can run.")
    device = torch.device("cpu") if gpu.is_interpreted else torch.device("cuda", gpu.index)
    shape = read_shape("llama-3-8b") | (TINY if arguments.tiny else {})
    cases = [case for case in CASES if any(text in case.name for text in arguments.only or [""])]
    if arguments.tiny:
        cases = [replace(c, users=min(c.users, 2), prompt=3, output=min(c.output, 3)) for c in cases]
    shape = shape | {"num_hidden_layers": arguments.layers or shape["num_hidden_layers"]}

    folder, limits = write_model(arguments.folder, shape, device), measure_limits(device, 2 * shape["hidden_size"])
    release_memory()
    ours = measure_ours(folder, cases, shape, limits, arguments)
    raced = [case for case in cases if case.has_peer and not arguments.no_peer]
    theirs = measure_peer(folder, raced, device, arguments.compiled) if raced else {}

    print(f"\n{gpu.name}, {shape['num_hidden_layers']} layers of width {shape['hidden_size']}: ", end="")
    print(f"reads {limits[0] / 1e9:,.0f} GB/s, multiplies at {limits[1] / 1e12:,.0f} TFLOP/s in BF16\n")
    print(
        "| Tokens/s | Users | Tokenmill | Limit | Of the limit | transformers | Goal on an H100 |\n" + "|---" * 7 + "|"
    )
    for case, (users, rate, limit) in ours.items():
        cells = (
            case.name,
            users,
            f"{rate:,.0f}",
            f"{limit:,.0f}",
            f"{rate / limit:.0%}",
            theirs.get(case, ""),
            case.goal,
        )
        print("| " + " | ".join(map(str, cells)) + " |")


if __name__ == "__main__":
    try:
        main()
    except TokenmillError as error:
        raise SystemExit(str(error)) from error
