"""Bits, perplexity and speed of every data type, beside plain min-max rounding and llama.cpp's nearest type.

    python benchmarks/data_types.py quality wiki.test.raw --llama-cpp BIN_FOLDER --gguf f16.gguf
    python benchmarks/data_types.py speed

`quality` takes no timings, and prints each row as it is done. `speed` needs a quiet machine.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
from safetensors.numpy import load_file, save_file

from tokenmill import LLM
from tokenmill.checkpoint.hub import HubModel
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.llm.perplexity import Method, measure_perplexity

TYPES = ("F16", "Q8", "Q6", "Q5", "Q4", "Q3H", "Q3", "Q2")
VARIANTS = [{"weights": dtype} for dtype in TYPES] + [
    {"weights": "F16", "kv_cache": "Q8"},
    {"weights": "Q3", "delta_ratio": 0.005},
]
# Inferflow's rules: weights in a block, steps across their range, and whether codes stand for the centres of bins.
MIN_MAX = {
    "Q6": (64, 62, False),
    "Q5": (64, 30, False),
    "Q4": (32, 15, False),
    "Q3H": (64, 10, False),
    "Q3": (32, 8, True),
    "Q2": (32, 4, True),
}
LLAMA_CPP_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")  # its narrower ones need rows that divide by 256


def min_max(matrix: np.ndarray, dtype: str) -> np.ndarray:
    size, steps, centred = MIN_MAX[dtype]
    blocks = matrix.astype(np.float32).reshape(-1, size)
    low = blocks.min(1, keepdims=True)
    step = (blocks.max(1, keepdims=True) - low) / steps
    position = (blocks - low) / np.maximum(step, 1e-5)
    codes = np.minimum(np.floor(position + 1e-4), steps - 1) if centred else np.floor(position + 0.5)
    base = low + step / 2 if centred else low
    return (codes * step.astype(np.float16) + base.astype(np.float16)).astype(np.float16).reshape(matrix.shape)


def write_min_max_model(model: str, dtype: str, folder: Path) -> None:
    """An F16 checkpoint whose attention and feed-forward matrices have been through the rounding."""
    source = HubModel(model, quantisation=None, weights=True).download()
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    tensors = load_file(source / "model.safetensors")
    rounded = {name: min_max(tensor, dtype) for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    save_file(tensors | rounded, folder / "model.safetensors")


def quality(args: argparse.Namespace) -> None:
    text = args.text.read_text(encoding="utf-8")
    method = Method(context=512, stride=512, max_windows=args.windows, last_half=True)

    def ours(label: str, source: object, **settings: object) -> None:
        model = ModelSettings(source=str(source), **settings)
        report = measure_perplexity(Settings(models=(model,), threads=args.threads), text, method, None, iter)
        print(f"{label}\t{report.bits_per_weight:.2f} bits\t{report.perplexity:.3f}", flush=True)

    for variant in VARIANTS if "ours" in args.rows else ():
        ours(f"tokenmill {variant}", args.model, **variant)
    with tempfile.TemporaryDirectory() as scratch:
        for dtype in MIN_MAX if "min-max" in args.rows else ():
            write_min_max_model(args.model, dtype, Path(scratch))
            ours(f"min-max {dtype}, held as F16", scratch, weights="F16")
        for dtype in args.llama_cpp_types if args.llama_cpp and "llama.cpp" in args.rows else ():
            file, threads = Path(scratch, "model.gguf"), str(args.threads)
            subprocess.run([args.llama_cpp / "llama-quantize", args.gguf, file, dtype], capture_output=True, check=True)
            options = ["-m", file, "-f", args.text, "-c", "512", "--chunks", str(args.windows), "-t", threads]
            log = subprocess.run([args.llama_cpp / "llama-perplexity", *options], capture_output=True, text=True)
            print(f"llama.cpp {dtype}\t\t{re.findall(r'PPL = ([0-9.]+)', log.stdout + log.stderr)[-1]}", flush=True)
            ours(f"tokenmill on that {dtype} file", file)


def speed(args: argparse.Namespace) -> None:
    """All types stay loaded and take turns, so that a slow minute of the machine hits them alike."""
    models, load_s = [], []
    for variant in VARIANTS:
        start = time.perf_counter()
        models.append(LLM(args.model, threads=args.threads, kv_cache_tokens=1024, **variant))
        load_s.append(time.perf_counter() - start)
    rates = np.empty((args.rounds, len(models), 2))
    for index, column in np.ndindex(rates.shape[:2]):
        prompt = np.random.default_rng(index).integers(1000, 30000, 128).tolist()
        timings = models[column].generate(prompt, max_tokens=33, ignore_eos=True).timings
        rates[index, column] = 128 / timings["prefill"], 32 / timings["decode"]
    ratios = rates / rates[:, [TYPES.index("Q8")]]
    for column, variant in enumerate(VARIANTS):
        prefill, decode = (statistics.median(ratios[:, column, phase]) for phase in range(2))
        print(f"{variant}\tprefill {prefill:.2f} x Q8\tdecode {decode:.2f} x Q8\tload {load_s[column]:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    commands = parser.add_subparsers(required=True)
    scoring = commands.add_parser("quality")
    scoring.add_argument("text", type=Path)
    scoring.add_argument("--windows", type=int, default=20)
    scoring.add_argument("--rows", nargs="+", default=["ours", "min-max", "llama.cpp"])
    scoring.add_argument("--llama-cpp", type=Path, help="the folder with llama-quantize and llama-perplexity")
    scoring.add_argument("--llama-cpp-types", nargs="+", default=LLAMA_CPP_TYPES)
    scoring.add_argument("--gguf", type=Path, help="the same model as an F16 GGUF file")
    scoring.set_defaults(run=quality)
    timing = commands.add_parser("speed")
    timing.add_argument("--rounds", type=int, default=7)
    timing.set_defaults(run=speed)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
