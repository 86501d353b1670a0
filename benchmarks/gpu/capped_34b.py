"""Holds `tokenmill plan` to a real run: Yi-34B's shape in Q3H, on a GPU that is capped at 24 GB.

python benchmarks/gpu/capped_34b.py

The weights are random, and all tensors are read from the same 1 GB of a temporary file. As many users as the plan
promises fill their whole contexts at once. The exit status is 1 if the run does not bear the plan out.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

import numpy as np
from random_llama import TINY, read_shape, write_overlapping_model

from tokenmill.cli.plan import parse_size
from tokenmill.config.gpus import find_gpus
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.llm.plan import plan
from tokenmill.types.request import Prompt
from tokenmill.types.sampling import SamplingParams


def fill_contexts(model, users):
    """The answers are long enough for the last prompt to be in before the first answer ends."""
    info, outputs, random = model.info, SimpleQueue(), np.random.default_rng(0)
    answer_tokens = info.max_context // 8
    params = SamplingParams(max_tokens=answer_tokens, ignore_eos=True)
    for _ in range(users):
        prompt = random.integers(info.vocab_size, size=info.max_context - answer_tokens).tolist()
        model.submit(model.new_generation(Prompt(prompt), params, outputs.put))
    for _ in range(users * answer_tokens):
        if error := outputs.get().error:
            raise error


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", type=parse_size, default="24GB", help="the cap")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, to try this script with TRITON_INTERPRET=1")
    arguments = parser.parse_args()
    gpu = find_gpus()[0]
    with tempfile.TemporaryDirectory() as folder:
        toy = TINY | {"max_position_embeddings": 16} if arguments.tiny else {}
        write_overlapping_model(Path(folder), read_shape("yi-34b") | toy)
        model = ModelSettings(
            source=folder,
            weights="Q3H",
            kv_cache="Q8",
            device_memory_gib=arguments.memory / 2**30,
            max_concurrent=2 if arguments.tiny else ModelSettings.max_concurrent,
        )
        settings = Settings(models=(model,), devices=str(gpu.index))
        (planned,) = plan(settings).models
        users = planned.kv_cache_tokens // planned.request_tokens
        with closing(ModelHost(settings)) as host:
            (served,) = host.models.values()
            fill_contexts(served, users)
            taken_bytes = gpu.free_bytes - find_gpus()[0].free_bytes  # PyTorch keeps what it needed at its peak
            info, preemptions = served.info, served.snapshot().preemptions_total

    checks = [
        ("Weights, bytes", planned.weight_bytes, info.weight_bytes, info.weight_bytes == planned.weight_bytes),
        (
            "KV cache, tokens",
            planned.kv_cache_tokens,
            info.kv_cache_tokens,
            info.kv_cache_tokens >= users * info.max_context > 0,
        ),
        (f"Preemptions with {users} full contexts", 0, preemptions, not preemptions),
    ]
    if not gpu.is_interpreted:
        checks.append(
            ("Taken from the card, bytes", arguments.memory, taken_bytes, 0 < taken_bytes <= arguments.memory)
        )
    print(f"{gpu.name}, {info.parameters:,} parameters\n\n| | Plan | Run | Holds |\n|---|---|---|---|")
    for name, promised, found, holds in checks:
        print(f"| {name} | {promised:,} | {found:,} | {'yes' if holds else 'NO'} |")
    sys.exit(not all(holds for *_, holds in checks))


if __name__ == "__main__":
    main()
